"""Cryo-EM particles as a `Source`, read with their poses or as images alone."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import asdict, fields
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from nuvit_hf.cryoem.stream import Calibration, ParticleStream, centred_spectra, usable_box_size
from nuvit_hf.io.errors import InputError
from nuvit_hf.io.particles.table import Particles
from nuvit_hf.models.particle_batch import CPU, half_disc, to_images
from nuvit_hf.models.transform import fourier_resize
from nuvit_hf.train.examples import (
    Arrays,
    Rows,
    Survey,
    content_key,
    sample_rows,
    set_normalisation,
)

if TYPE_CHECKING:
    from nuvit_hf.models.image_processing_nuvit import NUViTImageProcessor

_SAMPLE = 1000


class ParticleSource:
    """Particles whose stacks have been found and checked."""

    def __init__(self, particles: Particles) -> None:
        particles.check_stacks()
        self.particles = particles
        self._stream: ParticleStream | None = None

    def __len__(self) -> int:
        return len(self.particles)

    def names(self, rows: Iterable[int]) -> list[str]:
        particles = self.particles
        return [f"{particles.image_index[row] + 1}@{particles.image_path[row]}" for row in rows]

    def keys(self, rows: Rows) -> NDArray[np.uint64]:
        """A stack is known by its first image, and a particle by its place in its stack."""
        stacks, numbers = np.unique(self.particles.stack_ids[rows], return_inverse=True)
        firsts = (next(self.particles.source.stacks.read_blocks(stack, np.array([0])))[1] for stack in stacks)
        keys = np.fromiter((content_key(image.tobytes()) for image in firsts), np.uint64)
        return keys[numbers] + self.particles.image_index[rows].astype(np.uint64)

    def metadata(self, rows: Rows) -> Iterator[NDArray[Any]]:
        columns = (getattr(self.particles, field.name) for field in fields(self.particles))
        return (values[rows] for values in columns if isinstance(values, np.ndarray))

    def survey(self, rows: Rows) -> Survey:
        if not self.particles.has_poses:
            return Survey("particles", self.particles.common_box_size, 1, "as_stored", False)
        return Survey("posed_particles", usable_box_size(self.particles), 1, "as_stored", False)

    def _box_size(self, processor: NUViTImageProcessor) -> int:
        """Check that the particles have what the processor needs, and return the box to read them at."""
        size = processor.size["height"]
        if processor.token_kind != "slices":
            return min(size + size % 2, self.particles.common_box_size)
        try:
            self.particles.require("poses", "ctf")
        except InputError as error:
            raise InputError(
                f"Slice tokens need each particle's pose and CTF, but {error} A model with model.token_kind: spectral "
                "needs the images alone."
            ) from error
        return size

    def calibrate(self, rows: Rows, processor: NUViTImageProcessor) -> None:
        self._stream = ParticleStream.calibrated(self.particles, rows, self._box_size(processor))
        processor.particle_calibration = asdict(self._stream.calibration)
        if processor.token_kind != "slices":
            set_normalisation(processor, self._images(sample_rows(rows, _SAMPLE), processor), str(self.particles.path))

    def stream(self, processor: NUViTImageProcessor) -> ParticleStream:
        """Return the particles on the scale of the processor's training data."""
        if self._stream is None:
            if processor.particle_calibration is None:
                raise InputError(f"{self.particles.path} holds particles, but the model was trained on image files.")
            calibration = Calibration(**processor.particle_calibration)
            self._stream = ParticleStream.like(self.particles, calibration, self._box_size(processor))
        return self._stream

    def _images(self, rows: Rows, processor: NUViTImageProcessor) -> Iterator[torch.Tensor]:
        """Yield `(B, C, size, size)` images, Fourier-cropped, and with the sign and scale of the training files."""
        stream, box_size, size = self.stream(processor), self._box_size(processor), processor.size["height"]
        gain = (
            stream.calibration.gain * (processor.particle_calibration or {})["gain"] / stream.particles.common_box_size
        )
        for chunk in stream.chunks(rows, box_size):
            spectra = torch.from_numpy(stream.particles.read_spectra(chunk, box_size)) * gain
            if box_size < stream.particles.common_box_size:
                spectra[:, box_size // 2] = spectra[:, :, -1] = 0  # as `fourier_resize` does
            images = torch.fft.fftshift(torch.fft.irfft2(spectra, norm="forward"), (1, 2))
            yield fourier_resize(images, size, 2)[:, None].expand(-1, processor.num_channels, -1, -1)

    def inputs(self, rows: Rows, processor: NUViTImageProcessor) -> Iterator[Arrays]:
        if processor.token_kind == "slices":
            for _, batch in self.stream(processor).batches(rows, self._box_size(processor)):
                yield batch.as_arrays()
        else:
            for images in self._images(rows, processor):
                yield {"pixel_values": processor.normalize_images(images).numpy()}

    def pictures(self, rows: Rows, processor: NUViTImageProcessor | None = None) -> NDArray[np.float32]:
        """Return centred images with the sign that they are stored in, blurred so that the particles show."""
        box_size = min(64, self.particles.common_box_size)
        blur = (-half_disc(box_size, CPU).square().sum(1) / 2 / 10**2).exp()
        return to_images(centred_spectra(self.particles, rows, box_size) * blur, box_size)[:, None].numpy()
