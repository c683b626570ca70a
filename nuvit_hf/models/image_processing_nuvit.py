"""The image processor: pictures or arrays in, sampled spectra out."""

from collections.abc import Sequence
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers.image_processing_utils import BaseImageProcessor, BatchFeature

from .configuration_nuvit import TOKENIZERS, NUViTConfig
from .detector_counts import gap_marks, log_counts
from .devices import Device
from .grids import Grid, check_grid
from .mri_coils import root_sum_of_squares, with_local_phase
from .mri_data import KSpace, Scan
from .mri_images import PLANES, in_unit_of, magnitude_scan, pick_slices, reconstructed_slices, with_bright_level
from .mri_sampling import acceleration_of, beyond_training, is_sparser
from .particle_images import Calibration
from .particle_processing import corrected_images, particle_inputs
from .pattern_data import Detector, Diffraction
from .pattern_views import Views, polar_views
from .pixel_arrays import VALUE_SCALES, channels_first, full_scale, gray_counts, refuse_clipped, stored_type
from .remote_code import class_reference, save_code
from .tokens import Tokenizer
from .tokens_particles import NEEDS_POSES
from .tokens_patterns import PatternTokens
from .transform import conform, sample_spectrum, standardised

_FROM_CONFIG = (
    "num_channels",
    "token_kind",
    "resampling",
    "grid_kind",
    "num_shells",
    "num_angles",
    "max_frequency",
    "full_turn",
    "diffraction",
)
_SMALL_PICTURE = 256**2
_PARTICLE_ARGUMENTS = ("rotations", "ctf", "pixel_size", "shifts", "gain")
_PER_CALL = (
    "size",
    "do_resize",
    "num_shells",
    "num_angles",
    "image_mean",
    "image_std",
    "do_rescale",
    "do_normalize",
    "value_scale",
    "significant_bits",
    "num_slices",
)


def _height_and_width(size: Any) -> dict[str, int]:
    """Take a size in any of the forms that transformers' processors do."""
    if isinstance(size, int | np.integer):
        size = (int(size), int(size))
    if isinstance(size, list | tuple):
        return dict(zip(("height", "width"), size, strict=True))
    return {name: value for name, value in dict(size).items() if value is not None}


def _tiled(image: torch.Tensor, count: int) -> torch.Tensor:
    """Cut a `(C, H, W)` image along its longer side into `count` equal pieces, which may overlap by a pixel."""
    axis = 1 if image.shape[1] > image.shape[2] else 2
    length = -(-image.shape[axis] // count)
    return torch.stack(
        [image.narrow(axis, round(x), length) for x in np.linspace(0, image.shape[axis] - length, count)]
    )


class NUViTImageProcessor(BaseImageProcessor):
    """Rescale, resize and normalise images, then sample their spectra. Build one with `from_config`.

    Args:
        size: The model's `image_size`, as an int or `{"height": n, "width": n}`. Other shapes are stretched to it.
        image_mean, image_std: One value, or one per channel, in the units that rescaling gives.
        value_scale: How stored values are rescaled; see `pixel_arrays.full_scale`.
        significant_bits: For pictures in 16-bit files, how many of the bits they use.
        reading: How the training set's complex arrays were read. The commands and the pipeline read files alike.
        do_rescale, do_normalize: Turn those steps off for images that have had them.
        do_resize: If false, square images keep their side, which must then be the model's.
        particle_calibration: For a model of cryo-EM particles, the field of view, sign and noise of its training data.
        centre_by_shifts, flip_phases: For particles without poses, whether the training data were centred by their
            shifts, and phase-flipped by their CTFs. A call must then give those.
        bright_level: What the brightest tissue of a `Scan` or `KSpace` is scaled to, in the units of `image_mean`.
        num_slices, slice_plane, field_of_view_mm: How a scan is sliced; see `mri_images.pick_slices`.
        local_phase: Read k-space and complex images as `mri_coils.with_local_phase` combines them.
        max_acceleration: The sparsest sampling of k-space in training. Sparser is refused, unless this is None.
        count_scale: For the value_scale "log_counts", the training pictures' median and spread.
        detector: For diffraction patterns, the fields of `pattern_data.Detector`.
        tiles: Cut each picture along its longer side into this many, which the model pools as it does a scan's slices.

    The other arguments are `NUViTConfig`'s.
    """

    model_input_names = ["pixel_values", "grid"]

    def __init__(
        self,
        size: int | dict[str, int] = 128,
        num_channels: int = 1,
        token_kind: str = "spectral",
        resampling: str = "bilinear",
        grid_kind: str = "polar",
        num_shells: int = 128,
        num_angles: int = 128,
        max_frequency: float = 1.0,
        full_turn: bool = False,
        nufft_backend: str = "auto",
        image_mean: float | Sequence[float] = 0.5,
        image_std: float | Sequence[float] = 0.5,
        value_scale: str = "by_type",
        do_rescale: bool = True,
        do_normalize: bool = True,
        particle_calibration: dict[str, Any] | None = None,
        bright_level: float = 1.0,
        num_slices: int = 16,
        slice_plane: str | None = None,
        field_of_view_mm: float | None = None,
        do_resize: bool = True,
        significant_bits: int | None = None,
        reading: dict[str, Any] | None = None,
        centre_by_shifts: bool = False,
        flip_phases: bool = False,
        local_phase: bool = False,
        max_acceleration: float | None = None,
        count_scale: Sequence[float] = (0.0, 4.0),
        diffraction: bool = False,
        detector: dict[str, Any] | None = None,
        tiles: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.size = _height_and_width(size)
        self.num_channels = num_channels
        self.token_kind = token_kind
        self.resampling = resampling
        self.grid_kind = grid_kind
        self.num_shells = num_shells
        self.num_angles = num_angles
        self.max_frequency = max_frequency
        self.full_turn = full_turn
        self.nufft_backend = nufft_backend
        self.image_mean = np.broadcast_to(np.asarray(image_mean, float), num_channels).tolist()
        self.image_std = np.broadcast_to(np.asarray(image_std, float), num_channels).tolist()
        self.value_scale = value_scale
        self.significant_bits = significant_bits
        self.reading = reading
        self.do_resize = do_resize
        self.do_rescale = do_rescale
        self.do_normalize = do_normalize
        self.particle_calibration = particle_calibration
        self.centre_by_shifts = centre_by_shifts
        self.flip_phases = flip_phases
        self.bright_level = bright_level
        self.num_slices = num_slices
        self.slice_plane = slice_plane
        self.field_of_view_mm = field_of_view_mm
        self.local_phase = local_phase
        self.max_acceleration = max_acceleration
        self.count_scale = list(count_scale)
        self.diffraction = diffraction
        self.detector = detector
        self.tiles = tiles
        self._check()

    @classmethod
    def from_config(cls, config: NUViTConfig, **kwargs: Any) -> "NUViTImageProcessor":
        """Build the processor that feeds a model with this config. `kwargs` set the rest, such as `image_mean`."""
        shared = {name: getattr(config, name) for name in _FROM_CONFIG}
        return cls(**{"size": config.image_size, "nufft_backend": config.nufft_backend, **shared, **kwargs})

    def for_config(self, config: NUViTConfig) -> "NUViTImageProcessor":
        """Return a processor with this one's scaling of values, and the size and grid of another config."""
        own = {name: value for name, value in self.to_dict().items() if name not in (*_FROM_CONFIG, "size")}
        return self.from_config(config, **own)

    def with_settings(self, **settings: Any) -> "NUViTImageProcessor":
        """Return a copy with these settings. Where the tokens need it, the grid's resolution follows a new `size`."""
        other, size = copy(self), _height_and_width(settings.get("size", self.size))
        factor = size.get("height", 0) / self.size["height"] or 1
        grid = self.tokens.scaled_grid(self.num_shells, self.num_angles, factor)
        other.__dict__.update(grid | settings | {"size": size})
        other._check()
        return other

    @property
    def tokens(self) -> type[Tokenizer]:
        """The class that makes tokens of `token_kind`, which also says what they need."""
        return PatternTokens if self.diffraction else TOKENIZERS[self.token_kind]

    @property
    def takes_complex_images(self) -> bool:
        """Whether a bare complex array is an image to it, and not k-space."""
        return self.full_turn and not (self.local_phase and self.value_scale == "bright_level")

    def save_pretrained(self, save_directory: str | Path, *args: Any, with_code: bool = True, **kwargs: Any) -> Any:
        """Save as any processor does and, unless `with_code` is false, add the code that `trust_remote_code` loads."""
        self.__dict__.pop("auto_map", None)
        if with_code and type(self) is NUViTImageProcessor:
            self.auto_map = {"AutoImageProcessor": [class_reference(NUViTImageProcessor), None]}
            save_code(self, save_directory)
        return super().save_pretrained(save_directory, *args, **kwargs)

    @property
    def grid(self) -> Grid:
        """Where this processor samples the spectrum."""
        size, in_disc = self.size["height"], self.tokens.turns_with_image
        return Grid(self.grid_kind, self.num_shells, self.num_angles, self.max_frequency, self.full_turn, size, in_disc)

    def _check(self) -> None:
        check_grid(self.num_shells, self.num_angles, self.max_frequency)
        if set(self.size) != {"height", "width"} or not 0 < self.size["height"] == self.size["width"]:
            raise ValueError(f"size is {self.size}, but must be one number, or an equal height and width.")
        if self.value_scale not in VALUE_SCALES:
            raise ValueError(f"value_scale is {self.value_scale!r}, but must be one of {', '.join(VALUE_SCALES)}.")
        if self.significant_bits is not None and self.significant_bits not in range(8, 17):
            raise ValueError(f"significant_bits is {self.significant_bits!r}, but must be from 8 to 16.")
        if self.significant_bits and self.value_scale not in ("8_bit", "by_type"):
            raise ValueError(f"significant_bits has no use under the value_scale {self.value_scale}. Drop it.")
        if self.slice_plane not in (None, *PLANES):
            raise ValueError(f"slice_plane is {self.slice_plane!r}, but must be one of {', '.join(PLANES)}.")
        if self.local_phase and not (self.full_turn and self.num_channels == 1):
            raise ValueError("local_phase makes one complex image, which needs full_turn and one channel.")
        for name in ("num_slices", "tiles"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} is {getattr(self, name)}, but must be at least 1.")

    def prepare_slices(
        self, item: Any, input_data_format: str | None = None, device: Device | None = None
    ) -> torch.Tensor:
        """Return an image, a `Scan` or `KSpace` as `(S, num_channels, size, size)`, rescaled but not yet normalised."""
        if self.tokens.needs_poses:
            raise ValueError(NEEDS_POSES)
        if self.centre_by_shifts or self.flip_phases:
            raise ValueError(self._needs_corrections())
        if self.diffraction:
            return self.pattern_views([item], device).values[:, None]
        if isinstance(item, Diffraction):
            raise ValueError("This model takes no diffraction patterns. Train one with --diffraction.")
        if isinstance(item, KSpace):
            slices = self._from_kspace(item, device)[:, None]
        elif isinstance(item, Scan):
            slices = pick_slices(item, self.slice_plane, self.num_slices, self.field_of_view_mm)[:, None]
        else:
            if self.value_scale in ("bright_level", "standardised"):
                refuse_clipped(item, self.value_scale == "bright_level")
            slices = self._rescaled(channels_first(item, self.num_channels, input_data_format))[None]
            slices = with_local_phase(slices[0])[None, None] if self.local_phase and slices.is_complex() else slices
        if self.local_phase and not slices.is_complex():
            raise ValueError(
                "This is a magnitude image, but the model reads the phase too. Give k-space, or train with "
                "`data: {local_phase: false}` in a recipe."
            )
        if self.tiles > 1 and not isinstance(item, Scan | KSpace):
            slices = _tiled(slices[0], self.tiles)
        height, width = slices.shape[2:]
        if not self.do_resize and height != width:
            raise ValueError(f"The image has {height} × {width} pixels, but without do_resize it must be square.")
        size = self.size["height"] if self.do_resize else height
        slices = conform(slices if device is None else slices.to(device), self.num_channels, size, self.resampling)
        if self.value_scale == "standardised" and self.do_rescale:
            return standardised(slices)
        is_mri = isinstance(item, Scan) or (isinstance(item, KSpace) and not self._keeps_stored_phase)
        if is_mri or ((self.value_scale == "bright_level" or self.local_phase) and self.do_rescale):
            return with_bright_level(slices, self.bright_level)
        return slices

    def is_small_picture(self, item: Any) -> bool:
        """Tell whether `prepare_pictures` takes the item's array: an 8-bit picture that only needs resizing."""
        is_plain = self.value_scale in ("8_bit", "by_type") and self.do_rescale and self.do_resize and self.tiles == 1
        has_steps = self.tokens.needs_poses or self.centre_by_shifts or self.flip_phases or self.full_turn
        is_picture = isinstance(item, Image.Image) and item.mode in ("L", "RGB") and "transparency" not in item.info
        return (
            is_plain
            and not has_steps
            and is_picture
            and item.width * item.height <= _SMALL_PICTURE
            and self.num_channels in (1, 3)
        )

    def prepare_pictures(self, pictures: Sequence[np.ndarray]) -> torch.Tensor:
        """Return `prepare_slices` of 8-bit `(H, W)` or `(H, W, 3)` pictures of one shape, in a fraction of the time."""
        stack = torch.from_numpy(np.stack(pictures))
        images = (stack[:, None] if stack.ndim == 3 else stack.permute(0, 3, 1, 2)).contiguous() / 255
        return conform(images, self.num_channels, self.size["height"], self.resampling)

    @property
    def _keeps_stored_phase(self) -> bool:
        return self.full_turn and not self.local_phase and self.value_scale in ("as_stored", "by_type")

    def _from_kspace(self, kspace: KSpace, device: Device | None) -> torch.Tensor:
        """Return the `(S, H, W)` slices: their magnitudes, or with the phase that the model was trained on."""
        if is_sparser(acceleration := acceleration_of(kspace), self.max_acceleration):
            raise ValueError(beyond_training(acceleration, self.max_acceleration or 1))
        if self._keeps_stored_phase:
            if kspace.values.shape[1] > 1:
                raise ValueError(
                    "This k-space has several coils, which hide the smooth phase that this model of complex images "
                    "reads. Combine the coils first, or train with `data: {local_phase: true}` in a recipe."
                )
            return in_unit_of(reconstructed_slices(kspace, self.num_slices, lambda x: x[0], device), self.bright_level)
        if acceleration == 1 and not self.local_phase:
            return pick_slices(magnitude_scan(kspace), None, self.num_slices, None)
        combine = with_local_phase if self.local_phase else root_sum_of_squares
        return reconstructed_slices(kspace, self.num_slices, combine, device)

    def pattern_views(self, items: Sequence[Any], device: Device | None = None) -> Views:
        """Sample each `Diffraction` on the grid. An array or a picture counts as one, with no mask or centre."""
        detector, patterns = Detector(**self.detector or {}), []
        for item in items:
            if not isinstance(item, Diffraction):
                refuse_clipped(item)
                item = Diffraction(gray_counts(item))
            patterns.append(detector.completed(item))
        return polar_views(patterns, self.grid, detector.reach, device)

    def _needs_corrections(self) -> str:
        wanted = ["`shifts`"] * self.centre_by_shifts + ["`ctf`"] * self.flip_phases
        return (
            f"This model was trained on particles that were corrected by their {' and '.join(wanted)}, which images "
            "alone do not give. Pass a .star or .cs file to nuvit, or those and `pixel_size` to the processor. For "
            "plain images, train with data.centre_by_shifts: false and data.flip_phases: false in a recipe."
        )

    def _rescaled(self, pixels: Any) -> torch.Tensor:
        kind, is_tensor = stored_type(pixels).kind, isinstance(pixels, torch.Tensor)
        if kind in "fc" and not (pixels.isfinite() if is_tensor else np.isfinite(pixels)).all():
            raise ValueError("The image has NaN or infinite pixels. Replace them, for example with numpy.nan_to_num.")
        scale = full_scale(pixels, self.value_scale, self.significant_bits) if self.do_rescale else 1
        if self.value_scale == "log_counts" and self.do_rescale:
            counts = pixels.numpy(force=True) if is_tensor else pixels
            counts = np.where(gap_marks(counts), self.count_scale[0], counts).astype(np.float32)
            return log_counts(torch.from_numpy(counts), self.count_scale).to(pixels.device if is_tensor else None)
        if is_tensor:
            return pixels.detach().to(torch.complex64 if kind == "c" else torch.float32) / scale
        values = pixels.astype(np.complex64 if kind == "c" else np.float32, order="C")
        values /= scale
        return torch.from_numpy(values)

    def normalize_images(self, images: torch.Tensor) -> torch.Tensor:
        """Normalise `(B, num_channels, H, W)` prepared images. The model takes the result as `pixel_values` too."""
        if not self.do_normalize:
            return images
        mean, std = (torch.tensor(x, device=images.device).reshape(-1, 1, 1) for x in (self.image_mean, self.image_std))
        return (images - mean) / std

    def preprocess(
        self,
        images: Any,
        return_tensors: str | None = None,
        input_data_format: str | None = None,
        device: Device | None = None,
        **options: Any,
    ) -> BatchFeature:
        """Process a PIL image, array or tensor, a list of them, or a batch of shape `(B, C, H, W)` or `(B, H, W, C)`.

        A `Scan` or `KSpace` counts as one image, and gives a row of `pixel_values` for each of its slices.

        Args:
            input_data_format: "channels_first" or "channels_last". By default it follows from the shape.
            device: Where the work is done and the result is left. By default, where the images are.
            options: Settings for this call alone. `num_shells` and `num_angles` choose another grid resolution.
                For cryo-EM particles instead `rotations`, `shifts`, `ctf`, `pixel_size` and `gain`; see
                `particle_inputs`, or `corrected_images` if the model takes no poses.

        Returns:
            `pixel_values` of shape `(B, C, shells, angles, 2)`, and `grid`, `(B, 4)`, which the model checks.
            For pixel tokens, `pixel_values` alone, of shape `(B, C, size, size)`.
            For a `Diffraction` likewise, of shape `(B, 1, shells, angles)`.
            With MRI data also `slice_counts`, `(B,)`, by which the model pools those rows.
            For particles with poses, the `spectra`, `ctf` and `rotations` of a `ParticleBatch`.
        """
        given = {name: value for name, value in options.items() if value is not None}
        has_poses = not given.keys().isdisjoint(_PARTICLE_ARGUMENTS)
        if unknown := sorted(set(given) - set(known := _PARTICLE_ARGUMENTS if has_poses else _PER_CALL)):
            raise ValueError(f"{', '.join(unknown)} cannot be set for one call. These can: {', '.join(known)}.")
        if input_data_format not in (None, "channels_first", "channels_last"):
            raise ValueError(
                f"input_data_format is {input_data_format!r}, but must be channels_first or channels_last."
            )
        if not has_poses:
            data = self.with_settings(**given)._image_inputs(images, input_data_format, device)
        elif self.particle_calibration is None:
            raise ValueError("This processor was not made by a run on cryo-EM particles, so it takes no poses or CTFs.")
        elif (self.centre_by_shifts or self.flip_phases) and "rotations" not in given:
            data = self._corrected_inputs(images, device, given)
        else:
            calibration = Calibration(**self.particle_calibration)
            data = particle_inputs(images, calibration, self.size["height"], device, **given)._asdict()
        return BatchFeature(data, tensor_type=return_tensors)

    def _corrected_inputs(self, images: Any, device: Device | None, given: dict[str, Any]) -> dict[str, torch.Tensor]:
        if ("shifts" in given, "ctf" in given) != (self.centre_by_shifts, self.flip_phases):
            raise ValueError(f"{self._needs_corrections()} It takes no others.")
        calibration, size = Calibration(**self.particle_calibration or {}), self.size["height"]
        box_size = min(size + size % 2, 2 * len(calibration.noise))  # the training data's own box may be smaller
        corrected = corrected_images(images, calibration, box_size, device, **given)
        plain = self.with_settings(centre_by_shifts=False, flip_phases=False)
        return plain._image_inputs(corrected[:, None], "channels_first", device)

    def _image_inputs(self, images: Any, layout: str | None, device: Device | None) -> dict[str, torch.Tensor]:
        if not isinstance(images, list | tuple) and getattr(images, "ndim", 0) != 4:
            images = [images]
        if self.diffraction:
            return {"pixel_values": self.normalize_images(self.pattern_views(images, device).values[:, None])}
        prepared = [self.prepare_slices(image, layout, device) for image in images]
        if len(sides := sorted({slices.shape[-1] for slices in prepared})) > 1:
            raise ValueError(f"The images have sides of {sides} pixels, but without do_resize they must be equal.")
        batch = self.normalize_images(torch.cat(prepared))
        data = {"pixel_values": batch}
        if self.tiles > 1 or any(isinstance(image, Scan | KSpace) for image in images):
            data["slice_counts"] = torch.tensor([len(slices) for slices in prepared], device=batch.device)
        if self.tokens.reads_spectrum:
            grid = self.grid._replace(image_size=sides[0])
            data["pixel_values"] = sample_spectrum(batch, grid, self.nufft_backend)
            data["grid"] = torch.tensor(grid.descriptor(), device=batch.device).repeat(len(prepared), 1)
        return data
