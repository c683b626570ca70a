"""`nuvit fsc`: how well two maps agree."""

import math
from pathlib import Path
from typing import Any

import torch

from nuvit_hf.cryoem.resolution import reaches_nyquist
from nuvit_hf.io.errors import InputError
from nuvit_hf.io.maps import read_map, read_mask
from nuvit_hf.metrics import fsc as metric
from nuvit_hf.models.devices import Device
from nuvit_hf.train.hardware import choose_device, enough_memory

THRESHOLDS = (0.5, metric.HALF_MAP_THRESHOLD)


@enough_memory("Compare the maps at a smaller box.")
def fsc(
    first: str | Path,
    second: str | Path,
    *,
    mask: str | Path | None = None,
    cryodrgn_shells: bool = False,
    device: Device | None = None,
) -> dict[str, Any]:
    """Correlate two MRC maps shell by shell.

    Returns:
        "auc"; "resolution_0.5" and "resolution_0.143", in the "unit" Å or, with no pixel size, in pixels;
        "reaches_nyquist_0.5" and "reaches_nyquist_0.143", true if the curve never falls below that threshold; and the
        curve, as "frequency" in cycles per pixel and "fsc".
    """
    device, maps = choose_device(device), [read_map(path, cube=True) for path in (first, second)]
    for path, (density, _) in zip((first, second), maps, strict=True):
        if density.min() == density.max() or len(density) < 4:
            raise InputError(f"{path} is empty or constant, so it correlates with nothing. Check how it was made.")
    sizes, pixel_sizes = [len(x.density) for x in maps], [x.pixel_size for x in maps if x.pixel_size]
    if sizes[0] != sizes[1] or (pixel_sizes and not math.isclose(min(pixel_sizes), max(pixel_sizes), rel_tol=0.005)):
        first_grid, second_grid = (f"a box of {len(x.density)} at {x.pixel_size or math.nan:.4g} Å" for x in maps)
        raise InputError(f"{first} has {first_grid}, but {second} has {second_grid}. Bring them to the same grid.")
    size, pixel_size = sizes[0], pixel_sizes[0] if pixel_sizes else None
    weights = 1 if mask is None else read_mask(mask, size, pixel_size)
    curve = metric.fsc(
        *(torch.from_numpy(x.density * weights).to(device) for x in maps), cryodrgn_shells=cryodrgn_shells
    )
    width = size * (pixel_size or 1)
    return {
        "auc": float(metric.fsc_auc(curve)),
        **{f"resolution_{x}": metric.resolution(curve, width, x) for x in THRESHOLDS},
        **{f"reaches_nyquist_{x}": reaches_nyquist(curve, x) for x in THRESHOLDS},
        "unit": "Å" if pixel_size else "pixels",
        "frequency": [shell / size for shell in range(len(curve))],
        "fsc": curve.tolist(),
    }
