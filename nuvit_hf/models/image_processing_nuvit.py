"""The image processor: pictures or arrays in, sampled spectra out."""

from collections.abc import Sequence
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.image_processing_utils import BaseImageProcessor, BatchFeature

from .configuration_nuvit import NUViTConfig
from .grids import Grid, check_grid
from .mri_data import KSpace, Scan
from .mri_images import PLANES, bright_level, pick_slices, reconstruct
from .pixel_arrays import VALUE_SCALES, channels_first, full_scale
from .remote_code import class_reference, save_code
from .tokens_particles import NEEDS_POSES
from .transform import conform, sample_spectrum

_FROM_CONFIG = (
    "num_channels",
    "token_kind",
    "resampling",
    "grid_kind",
    "num_shells",
    "num_angles",
    "max_frequency",
    "full_turn",
)
_PER_CALL = (
    "num_shells",
    "num_angles",
    "image_mean",
    "image_std",
    "do_rescale",
    "do_normalize",
    "value_scale",
    "num_slices",
)


class NUViTImageProcessor(BaseImageProcessor):
    """Rescale, resize and normalise images, then sample their spectra. Build one with `from_config`.

    Args:
        size: The model's `image_size`, as an int or `{"height": n, "width": n}`. Other shapes are stretched to it.
        image_mean, image_std: One value, or one per channel, in the units that rescaling gives.
        value_scale: How stored values are rescaled; see `pixel_arrays.full_scale`.
        do_rescale, do_normalize: Turn those steps off for images that have had them.
        particle_calibration: For a model of cryo-EM particles, the field of view, sign and noise of its training data.
        bright_level: What the brightest tissue of a `Scan` or `KSpace` is scaled to, in the units of `image_mean`.
        num_slices, slice_plane, field_of_view_mm: How a scan is sliced; see `mri_images.pick_slices`.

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
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.size = {"height": size, "width": size} if isinstance(size, int) else dict(size)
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
        self.do_rescale = do_rescale
        self.do_normalize = do_normalize
        self.particle_calibration = particle_calibration
        self.bright_level = bright_level
        self.num_slices = num_slices
        self.slice_plane = slice_plane
        self.field_of_view_mm = field_of_view_mm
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
        size = self.size["height"]
        return Grid(self.grid_kind, self.num_shells, self.num_angles, self.max_frequency, self.full_turn, size)

    def _check(self) -> None:
        check_grid(self.num_shells, self.num_angles, self.max_frequency)
        if set(self.size) != {"height", "width"} or self.size["height"] != self.size["width"]:
            raise ValueError(f"size is {self.size}, but must be one number, or an equal height and width.")
        if self.value_scale not in VALUE_SCALES:
            raise ValueError(f"value_scale is {self.value_scale!r}, but must be one of {', '.join(VALUE_SCALES)}.")
        if self.slice_plane not in (None, *PLANES):
            raise ValueError(f"slice_plane is {self.slice_plane!r}, but must be one of {', '.join(PLANES)}.")
        if self.num_slices < 1:
            raise ValueError(f"num_slices is {self.num_slices}, but must be at least 1.")

    def prepare_slices(self, item: Any) -> torch.Tensor:
        """Return an image, a `Scan` or `KSpace` as `(S, num_channels, size, size)`, rescaled but not yet normalised."""
        if self.token_kind == "slices":
            raise ValueError(NEEDS_POSES)
        if isinstance(item, Scan | KSpace):
            scan = reconstruct(item) if isinstance(item, KSpace) else item
            slices = self._conform(pick_slices(scan, self.slice_plane, self.num_slices, self.field_of_view_mm)[:, None])
        else:
            slices = self._conform(self._rescaled(item)[None])
            if self.value_scale != "bright_level" or not self.do_rescale:
                return slices
        return slices * (self.bright_level / (bright_level(slices.abs().numpy()) or 1))

    def _conform(self, images: torch.Tensor) -> torch.Tensor:
        return conform(images, self.num_channels, self.size["height"], self.resampling)

    def _rescaled(self, image: Any) -> torch.Tensor:
        array = channels_first(image, self.num_channels)
        if array.dtype.kind in "fc" and not np.isfinite(array).all():
            raise ValueError("The image has NaN or infinite pixels. Replace them, for example with numpy.nan_to_num.")
        values = array.astype(np.complex64 if array.dtype.kind == "c" else np.float32, order="C")
        if self.do_rescale:
            values /= full_scale(array, self.value_scale)
        return torch.from_numpy(values)

    def normalize_images(self, images: torch.Tensor) -> torch.Tensor:
        """Normalise `(B, num_channels, H, W)` prepared images. The model takes the result as `pixel_values` too."""
        if not self.do_normalize:
            return images
        mean, std = (torch.tensor(values).reshape(-1, 1, 1) for values in (self.image_mean, self.image_std))
        return (images - mean) / std

    def preprocess(self, images: Any, return_tensors: str | None = None, **overrides: Any) -> BatchFeature:
        """Process a PIL image, array or tensor, a list of them, or a batch of shape `(B, C, H, W)` or `(B, H, W, C)`.

        A `Scan` or `KSpace` counts as one image, and gives a row of `pixel_values` for each of its slices.

        Args:
            overrides: Settings for this call alone. `num_shells` and `num_angles` choose another grid resolution.
        Returns:
            `pixel_values` of shape `(B, C, shells, angles, 2)`, and `grid`, `(B, 4)`, which the model checks.
            For pixel tokens, `pixel_values` alone, of shape `(B, C, size, size)`.
            With MRI data also `slice_counts`, `(B,)`, by which the model pools those rows.
        """
        if unknown := sorted(set(overrides) - set(_PER_CALL)):
            raise ValueError(f"{', '.join(unknown)} cannot be set for one call. These can: {', '.join(_PER_CALL)}.")
        processor = copy(self)
        processor.__dict__.update({name: value for name, value in overrides.items() if value is not None})
        processor._check()
        if not isinstance(images, list | tuple) and getattr(images, "ndim", 0) != 4:
            images = [images]
        prepared = [processor.prepare_slices(image) for image in images]
        batch = processor.normalize_images(torch.cat(prepared))
        data = {"pixel_values": batch}
        if any(isinstance(image, Scan | KSpace) for image in images):
            data["slice_counts"] = torch.tensor([len(slices) for slices in prepared])
        if self.token_kind != "pixels":
            data["pixel_values"] = sample_spectrum(batch, processor.grid, self.nufft_backend)
            data["grid"] = torch.tensor(processor.grid.descriptor()).repeat(len(prepared), 1)
        return BatchFeature(data, tensor_type=return_tensors)
