"""fastMRI's HDF5 files."""

from pathlib import Path

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.kspace.arrays import Variables, is_complex, load
from nuvit_hf.io.kspace.header import read_encoding
from nuvit_hf.models.mri_data import KSpace

_TARGETS = ("reconstruction_rss", "reconstruction_esc")


def is_fastmri(variables: Variables) -> bool:
    """Tell by a complex `kspace` that has fastMRI's header or target beside it, or its attribute `acquisition`."""
    kspace = variables.get("kspace")
    if not hasattr(kspace, "file") or not is_complex(kspace) or "MATLAB_class" in variables["kspace"].attrs:
        return False
    marks = {*variables, *variables["kspace"].file.attrs} & {"ismrmrd_header", "acquisition", *_TARGETS}
    return bool(marks) and variables["kspace"].ndim in (3, 4)


def read_fastmri(path: Path, variables: Variables) -> KSpace:
    """Read the k-space, with zeros in the columns that are padding or masked out, and the target's crop."""
    values = load(path, variables["kspace"])
    values = values[:, None] if values.ndim == 3 else values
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
