"""Particle images to their spectra on a common, cropped grid."""

import math
import os
from functools import lru_cache

import numpy as np

MAX_WORKERS = 8
SAME_SPAN = 1e-5  # relative; covers pixel sizes that were rounded to float32 or to six decimals


def cropped_spectra(images: np.ndarray, box_size: int, span: float) -> np.ndarray:
    """Return F(k) = Σ f(x) exp(-2πi k·x / span) / span, with x counted from pixel D//2.

    Args:
        images: `(n, D, D)` float32.
        box_size: k runs over the whole numbers of an `rfft2` of this size, which is at most `span`.
        span: The common field of view, in these images' pixels. Pixels outside it are left out.
    Returns:
        `(n, box_size, box_size // 2 + 1)` complex64.
    """
    size = images.shape[-1]
    if not math.isclose(span, size, rel_tol=SAME_SPAN):
        along_y, along_x = _dft_matrices(size, box_size, span)
        rows = images.reshape(-1, size) @ along_x.view(np.float32)
        return along_y @ rows.view(np.complex64).reshape(len(images), size, -1)

    from scipy import fft

    threads = os.environ.get("OMP_NUM_THREADS", "")
    workers = max(1, int(threads)) if threads.isdecimal() else min(os.cpu_count() or 1, MAX_WORKERS)
    ky, kx = _frequencies(box_size)
    rows = fft.rfft(images, axis=2, workers=workers)[..., : len(kx)]
    spectra = fft.fft(rows, axis=1, workers=workers, overwrite_x=True)[:, ky]
    spectra *= _centring(size, box_size)
    return spectra


def _frequencies(box_size: int) -> tuple[np.ndarray, np.ndarray]:
    return np.fft.ifftshift(np.arange(box_size) - box_size // 2), np.arange(box_size // 2 + 1)


@lru_cache(maxsize=8)
def _centring(size: int, box_size: int) -> np.ndarray:
    ky, kx = _frequencies(box_size)
    return (np.exp(2j * np.pi * (ky[:, None] + kx) * (size // 2) / size) / size).astype(np.complex64)


@lru_cache(maxsize=64)
def _dft_matrices(size: int, box_size: int, span: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the `(box_size, size)` transform along y and the `(size, box_size // 2 + 1)` one along x."""
    x = (np.arange(size) - size // 2) / span
    inside = (x >= -0.5 - SAME_SPAN) & (x < 0.5 - SAME_SPAN)
    ky, kx = _frequencies(box_size)
    along_y = np.exp(-2j * np.pi * np.outer(ky, x)) * inside / span
    along_x = np.exp(-2j * np.pi * np.outer(x, kx)) * inside[:, None]
    return along_y.astype(np.complex64), along_x.astype(np.complex64)
