"""Change the size of images or volumes by cropping or padding their spectra."""

import torch


def fourier_resize(values: torch.Tensor, size: int, dims: int) -> torch.Tensor:
    """Bring the last `dims` axes of a real array to `size`, keeping the mean, the field of view and the centre.

    Only frequencies below both sizes' Nyquist are kept. The centre is index `n // 2`.
    """
    for axis in range(-dims, 0):
        if values.shape[axis] != size:
            spectrum = torch.fft.rfft(torch.fft.ifftshift(values, axis), dim=axis, norm="forward")
            spectrum = spectrum.narrow(axis, 0, (min(size, values.shape[axis]) + 1) // 2)
            values = torch.fft.fftshift(torch.fft.irfft(spectrum, size, axis, norm="forward"), axis)
    return values


def crop_volume(volumes: torch.Tensor, size: int) -> torch.Tensor:
    """Bring `(..., D, D, D)` volumes to another box and keep their spectra's values, so that slices still fit."""
    return fourier_resize(volumes, size, 3) * (volumes.shape[-1] / size) ** 3
