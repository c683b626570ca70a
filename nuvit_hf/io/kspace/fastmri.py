"""fastMRI's HDF5 files."""

from pathlib import Path

import numpy as np

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.kspace.arrays import Variables, is_complex, load
from nuvit_hf.io.kspace.axes import CARTESIAN_AXES, axis_names, warn_of_series
from nuvit_hf.io.kspace.bare import BareArray, energy_profiles, is_peaked
from nuvit_hf.io.kspace.cartesian import (
    partitions_to_slices,
    refuse_other_axes,
    with_centred_image,
    with_centred_kspace,
)
from nuvit_hf.io.kspace.header import read_encoding
from nuvit_hf.io.kspace.options import Stated
from nuvit_hf.models.mri_data import KSpace

_TARGETS = ("reconstruction_rss", "reconstruction_esc")


def is_fastmri(variables: Variables) -> bool:
    """Tell by a complex `kspace` that has fastMRI's header or target beside it, or its attribute `acquisition`."""
    kspace = variables.get("kspace")
    if not hasattr(kspace, "file") or not is_complex(kspace) or "MATLAB_class" in variables["kspace"].attrs:
        return False
    marks = {*variables, *variables["kspace"].file.attrs} & {"ismrmrd_header", "acquisition", *_TARGETS}
    return bool(marks) and variables["kspace"].ndim in (3, 4)


def read_fastmri(path: Path, variables: Variables, stated: Stated) -> KSpace:
    """Read the k-space, with zeros in the columns that are padding or masked out, and the target's crop."""
    array = BareArray(path, load(path, variables["kspace"]), stated)
    usual = "slice,y,x" if array.stored.ndim == 3 else "slice,coil,y,x"
    names = axis_names(path, array.stored.shape, stated.get("axes", usual), CARTESIAN_AXES)
    first_plane = array.values[(0,) * (array.values.ndim - 2)]
    if "axes" not in stated and not all(map(is_peaked, energy_profiles(first_plane))):
        refuse_other_axes(array, names)
    warn_of_series(path, array.values.shape, names)
    values = with_centred_kspace(array, names, stated.get("kspace_centre", "middle"))
    values = with_centred_image(values, stated.get("image_centre", "middle"))
    values = np.ascontiguousarray(partitions_to_slices(values))
    height, width = values.shape[-2:]
    crop = None
    if "ismrmrd_header" in variables:
        encoding = read_encoding(path, variables["ismrmrd_header"])
        crop = encoding.recon[:2].tolist()
        if encoding.encoded[1] == width:
            left = width // 2 - encoding.centre[1]
            values[..., : max(left, 0)] = values[..., left + encoding.maximum[1] + 1 :] = 0
    if "mask" in variables:
        mask = load(path, variables["mask"]).squeeze()
        if mask.shape not in ((width,), (height, width)):
            raise InputError(f"{path} has a mask of shape {mask.shape} for {width} columns. Correct or remove it.")
        values *= mask != 0
    crop = next((variables[name].shape[-2:] for name in _TARGETS if name in variables), crop)
    if crop is None:
        return KSpace(values)
    rows, columns = crop if crop[1] <= width else (width, width)
    return KSpace(values, crop=(min(rows, height), columns))
