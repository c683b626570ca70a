"""Cryo-EM particles as a `Source`, read with their poses or as images alone."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, fields
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from nuvit_hf.cryoem.pose_checks import require_same_frame
from nuvit_hf.cryoem.stream import ParticleStream, centred_spectra, read_spectra
from nuvit_hf.io.errors import InputError
from nuvit_hf.io.particles.table import REQUIRED_FIELDS, Need, Particles
from nuvit_hf.models.particle_batch import half_disc, to_images
from nuvit_hf.models.particle_images import Calibration
from nuvit_hf.models.transform import fourier_resize, standardised
from nuvit_hf.train.examples import FieldOfView, Source, Survey, content_key, normalisation, short_names
from nuvit_hf.train.rows import Rows, sample_rows

if TYPE_CHECKING:
    from nuvit_hf.models.image_processing_nuvit import NUViTImageProcessor
    from nuvit_hf.models.modeling_nuvit import NUViTModel

logger = logging.getLogger(__name__)

_SAMPLE = 1000
_CHUNK_VALUES = 2**21


class ParticleSource:
    """Particles whose stacks have been found and checked."""

    def __init__(self, particles: Particles) -> None:
        particles.check_stacks()
        self.particles = particles
        self._stack_keys: dict[int, int] = {}
        self._streams: dict[tuple[str, int, torch.device], ParticleStream] = {}

    def __len__(self) -> int:
        return len(self.particles)

    def names(self, rows: Iterable[int]) -> list[str]:
        particles = self.particles
        return [f"{particles.image_index[row] + 1}@{particles.image_path[row]}" for row in rows]

    def references(self, rows: Rows, are_grouped: bool) -> list[str]:
        return short_names(self.names(rows))

    def keys(self, rows: Rows) -> NDArray[np.uint64]:
        """A stack is known by its first image, and a particle by its place in its stack."""
        stacks, numbers = np.unique(self.particles.stack_ids[rows], return_inverse=True)
        for stack in set(stacks.tolist()) - self._stack_keys.keys():
            _, first_image = next(self.particles.source.stacks.read_blocks(stack, np.array([0])))
            self._stack_keys[stack] = content_key(first_image.tobytes())
        keys = np.array([self._stack_keys[stack] for stack in stacks.tolist()], np.uint64)
        return keys[numbers] + self.particles.image_index[rows].astype(np.uint64)

    def metadata(self, rows: Rows) -> Iterator[NDArray[Any]]:
        particles = self.particles
        # Stored fingerprints do not cover the shifts of a cryoSPARC 2D classification.
        are_2d = (
            particles.rotations is None
            and "alignments3D/shift" not in particles.columns
            and "alignments2D/shift" in particles.columns
        )
        columns = (
            getattr(particles, field.name) for field in fields(particles) if not (are_2d and field.name == "shifts")
        )
        return (values[rows] for values in columns if isinstance(values, np.ndarray))

    def survey(self, rows: Rows) -> Survey:
        particles = self.particles
        kind, side = "posed_particles" if particles.has_poses else "particles", particles.common_box_size
        has_shifts = particles.shifts is not None and bool(particles.shifts[rows].any())
        has_ctf = all(getattr(particles, name) is not None for name in REQUIRED_FIELDS["ctf"])
        return Survey(kind, side, 1, "as_stored", False, has_shifts=has_shifts, has_ctf=has_ctf)

    def _box_size(self, processor: NUViTImageProcessor) -> int:
        """Check that the particles have what the processor needs, and return the box to read them at."""
        size = processor.size["height"]
        if not processor.tokens.needs_poses:
            self._require_corrections(processor)
            return min(size + size % 2, self.particles.common_box_size)
        try:
            self.particles.require("poses", "ctf")
        except InputError as error:
            raise InputError(
                f"Slice tokens need each particle's pose and CTF, but {error} A model with model.token_kind: spokes "
                "needs the images alone."
            ) from error
        return size

    def _require_corrections(self, processor: NUViTImageProcessor) -> None:
        for need, setting in (("shifts", "centre_by_shifts"), ("ctf", "flip_phases")):
            try:
                if getattr(processor, setting):
                    self.particles.require(cast("Need", need))
            except InputError as error:
                raise InputError(
                    f"The model's data.{setting} is true, but {error} Or train with data.{setting}: false in a recipe."
                ) from error

    def _warn_of_unusable_corrections(self) -> None:
        """Name what is missing from a file that has only a part of what centring or phase flipping needs."""
        particles = self.particles
        begun: dict[Need, object] = {"shifts": particles.source.shifts_angstrom, "ctf": particles.defocus_u}
        for need, outcome in zip(begun, ("centred by their shifts", "phase-flipped"), strict=True):
            try:
                if begun[need] is not None:
                    particles.require(need)
            except InputError as error:
                logger.warning("Warning: the particles are not %s, since %s", outcome, error)

    def calibrate(self, rows: Rows, processor: NUViTImageProcessor, device: torch.device) -> dict[str, Any]:
        stream = ParticleStream.calibrated(self.particles, rows, self._box_size(processor), device)
        settings = {"particle_calibration": asdict(stream.calibration)}
        self._streams[self._stream_key(calibrated := processor.with_settings(**settings), device)] = stream
        if processor.tokens.needs_poses:
            stream.announced()
            return settings
        if processor.tokens.turns_with_image:
            self._warn_of_unusable_corrections()
        images = self._images([sample_rows(rows, _SAMPLE)], calibrated, device)
        return settings | normalisation(images, processor, str(self.particles.path))

    def _stream_key(self, processor: NUViTImageProcessor, device: torch.device) -> tuple[str, int, torch.device]:
        return repr(processor.particle_calibration), self._box_size(processor), device

    def stream(self, processor: NUViTImageProcessor, device: torch.device) -> ParticleStream:
        """Return the particles on the scale of the processor's training data."""
        if processor.particle_calibration is None:
            raise InputError(f"{self.particles.path} holds particles, but the model was trained on image files.")
        if (key := self._stream_key(processor, device)) not in self._streams:
            calibration = Calibration(**processor.particle_calibration)
            self._streams[key] = ParticleStream.like(self.particles, calibration, self._box_size(processor), device)
            if processor.tokens.needs_poses:
                self._streams[key].announced()
        return self._streams[key]

    def check_fits(self, model: NUViTModel, processor: NUViTImageProcessor) -> None:
        if processor.tokens.needs_poses:
            require_same_frame(self.stream(processor, model.device), model.volumes)

    def chunk_size(self, processor: NUViTImageProcessor) -> int:
        return max(16, min(1024, _CHUNK_VALUES // processor.size["height"] ** 2))

    def _images(
        self, chunks: Sequence[Rows], processor: NUViTImageProcessor, device: torch.device
    ) -> Iterator[torch.Tensor]:
        """Yield `(B, C, size, size)` images, Fourier-cropped, and with the sign and scale of the training files."""
        stream, box_size, size = self.stream(processor, device), self._box_size(processor), processor.size["height"]
        stored_box = stream.particles.common_box_size
        gain = stream.calibration.gain * (processor.particle_calibration or {})["gain"] / stored_box

        def as_images(rows: Rows, spectra: torch.Tensor) -> list[torch.Tensor]:
            if processor.centre_by_shifts or processor.flip_phases:
                values = stream.corrected(rows, spectra, processor.centre_by_shifts, processor.flip_phases)
                images = to_images(values * (gain * box_size), box_size, between_pixels=True)
            else:
                if box_size < stored_box:
                    spectra[:, box_size // 2] = spectra[:, :, -1] = 0  # as `fourier_resize` does
                images = torch.fft.fftshift(torch.fft.irfft2(spectra * gain, norm="forward"), (1, 2))
            images = fourier_resize(images, size, 2)
            return [standardised(images[:, None])[:, 0] if processor.value_scale == "standardised" else images]

        for (images,) in read_spectra(stream.particles, chunks, box_size, device, as_images):
            yield images[:, None].expand(-1, processor.num_channels, -1, -1)

    def inputs(
        self, chunks: Sequence[Rows], processor: NUViTImageProcessor, device: torch.device
    ) -> Iterator[dict[str, torch.Tensor]]:
        if processor.tokens.needs_poses:
            return (x._asdict() for x in self.stream(processor, device).batches(chunks, self._box_size(processor)))
        return ({"pixel_values": processor.normalize_images(x)} for x in self._images(chunks, processor, device))

    def field_of_view(self, row: int, processor: NUViTImageProcessor) -> FieldOfView:
        side = (processor.particle_calibration or {}).get("field_of_view_angstrom")
        box = self.particles.common_box_size
        return FieldOfView(side, side, "Å") if side else FieldOfView(box, box)

    def pictures(self, rows: Rows, processor: NUViTImageProcessor | None = None) -> NDArray[np.float32]:
        """Return centred images with the sign that they are stored in, blurred so that the particles show."""
        box_size, host = min(64, self.particles.common_box_size), torch.device("cpu")
        blur = (-half_disc(box_size, host).square().sum(1) / 2 / 10**2).exp()
        return to_images(centred_spectra(self.particles, rows, box_size, host) * blur, box_size)[:, None].numpy()


def as_particles(source: Source, otherwise: str) -> ParticleSource:
    """Return a source that has to hold particles, or raise this message."""
    if not isinstance(source, ParticleSource):
        raise InputError(otherwise)
    return source
