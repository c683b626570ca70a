"""Sample molecules on a cubic grid, and draw a mask around them.

Volumes are `(D, D, D)` float32, indexed [z, y, x], with the origin at D // 2. A voxel holds the integral of the
density over it, so a molecule has the same Fourier coefficients at every box size.
"""

import numpy as np
from scipy import fft
from scipy.ndimage import distance_transform_edt

from nuvit_hf.io.errors import needs_extra
from nuvit_hf.simulate.particles.conformations import Molecule, Voxels
from nuvit_hf.simulate.particles.structures import Atoms

OCCUPIED_LEVEL = 0.1  # of a volume's peak
MASK_PADDING = 12.0  # Å
MASK_EDGE = 18.0  # Å


def sample_volume(molecule: Molecule, box_size: int, field_of_view: float, b_factor: float) -> np.ndarray:
    """Return the molecule in a box `field_of_view` Å wide, blurred by exp(−B|s|²/4) with B in Å²."""
    frequencies = fft.fftfreq(box_size, field_of_view / box_size)
    envelope = np.exp(-b_factor * frequencies**2 / 4)
    envelope[box_size // 2] = 0  # The Nyquist frequency has no partner of the opposite sign.
    if isinstance(molecule, Atoms):
        return _from_atoms(molecule, field_of_view, envelope.astype(np.float32))
    return _from_map(molecule, field_of_view, frequencies, envelope)


def occupied(volume: np.ndarray) -> np.ndarray:
    """Mark the voxels that belong to the molecule."""
    return volume > OCCUPIED_LEVEL * volume.max()


def soft_mask(inside: np.ndarray, pixel_size: float) -> np.ndarray:
    """Pad a boolean volume and give it a raised-cosine edge."""
    distance = distance_transform_edt(~inside, sampling=pixel_size)
    return (0.5 + 0.5 * np.cos(np.pi * np.clip((distance - MASK_PADDING) / MASK_EDGE, 0, 1))).astype(np.float32)


def _from_atoms(atoms: Atoms, field_of_view: float, envelope: np.ndarray) -> np.ndarray:
    with needs_extra("cryoem"):
        import finufft

    size, half = len(envelope), len(envelope) // 2 + 1
    # Half a turn moves the origin from index 0 to D // 2.
    z, y, x = np.ascontiguousarray(2 * np.pi * atoms.positions.T[::-1] / field_of_view + np.pi, np.float32)
    strengths = atoms.scattering.astype(np.complex64)
    spectrum = finufft.nufft3d1(z, y, x, strengths, (size,) * 3, isign=-1, eps=1e-3, upsampfac=1.25, modeord=1)
    return fft.irfftn(spectrum[..., :half] * envelope[:, None, None] * envelope[:, None] * envelope[:half])


def _from_map(source: Voxels, field_of_view: float, frequencies: np.ndarray, envelope: np.ndarray) -> np.ndarray:
    """Resample each axis by one matrix: a Fourier transform at the new box's frequencies, and its inverse."""
    size = len(source.density)
    positions = (np.arange(size) - size // 2) * source.pixel_size
    in_band = np.abs(frequencies) * source.pixel_size < 0.5 - 1e-6
    in_view = np.abs(positions) <= field_of_view / 2 * (1 + 1e-6)
    transform = np.exp(-2j * np.pi * np.outer(frequencies, positions)) * np.outer(envelope * in_band, in_view)
    matrix = fft.fftshift(fft.ifft(transform, axis=0), axes=0).real.astype(np.float32)
    volume = source.density * np.float32(source.pixel_size**3)
    for _ in range(3):
        volume = np.tensordot(volume, matrix, axes=(0, 1))
    return volume
