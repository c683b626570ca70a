"""What the user may state about files that do not say it themselves."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypedDict

from nuvit_hf.io.errors import InputError

MIN_MATRIX, MAX_MATRIX = 8, 4096


class KSpaceOptions(TypedDict, total=False):
    """How to read a set of files. An option that none of them has a use for is refused.

    Attributes:
        trajectory: A .npy, .cfl or .mat file, or the name of a variable in the data's own file.
        trajectory_unit: `cycles_per_pixel`, `radians_per_pixel` or `cycles_per_fov`.
        variable: The MATLAB or HDF5 variable that holds the data, or the ISMRMRD group.
        axes: The names of the array's axes, such as "coil,y,x" or "sample,spoke,coil".
        matrix: The image's side in pixels, for non-Cartesian data.
        kspace_centre: Where k = 0 is stored: "middle", "corner", its index on an axis that is cut short, or a
            circular shift from the middle such as "+7". One value, or one for each of y,x or z,y,x.
        image_centre: Where the inverse transform puts the object's centre: "middle" or "corner", in the same way.
        complex_as: Whether complex arrays are "kspace" or "images".
        significant_bits: For pictures in 16-bit files, how many of the bits they use.
    """

    trajectory: str | Path | None
    trajectory_unit: str | None
    variable: str | None
    axes: str | None
    matrix: int | str | None
    kspace_centre: str | None
    image_centre: str | None
    complex_as: str | None
    significant_bits: int | str | None


Stated = dict[str, str]
"""The options that are given, each in one spelling."""

_CENTRE = r"(middle|corner|[+-]?\d+)"
_FORMS = {
    "kspace_centre": (rf"{_CENTRE}(,{_CENTRE}){{0,2}}", "middle, corner or an index, once or for each axis"),
    "image_centre": (r"(middle|corner)(,(middle|corner)){0,2}", "middle or corner, once or for each axis"),
    "complex_as": ("kspace|images", "kspace or images"),
    "significant_bits": ("[89]|1[0-6]", "a whole number from 8 to 16"),
}
_SPELLINGS = {"center": "middle", "centre": "middle", "k-space": "kspace", "image": "images"}


def flag(name: str) -> str:
    """Return an option's name on the command line."""
    return "--" + name.replace("_", "-")


def stated_options(path: str | Path, options: Mapping[str, Any]) -> Stated:
    """Check the options that are given for `path`."""
    stated = {name: str(value) for name, value in options.items() if value is not None and value != ""}
    for name, text in stated.items():
        if name not in KSpaceOptions.__annotations__:
            raise TypeError(f"{name} is not an option. These are: {', '.join(KSpaceOptions.__annotations__)}.")
        if name in _FORMS:
            stated[name] = ",".join(_SPELLINGS.get(word, word) for word in re.findall(r"[^,\s]+", text.lower()))
            if not re.fullmatch(_FORMS[name][0], stated[name]):
                raise InputError(f"{path}: {flag(name)} is {text}. Give {_FORMS[name][1]}.")
        elif name == "trajectory_unit":
            stated[name] = re.sub(r"[- ]", "_", text.lower())
        elif name == "matrix" and not (text.isdecimal() and MIN_MATRIX <= int(text) <= MAX_MATRIX):
            raise InputError(f"{path}: the matrix is {text}. Give a whole number from {MIN_MATRIX} to {MAX_MATRIX}.")
    return stated


def refuse_unused(data: str | Path, options: Mapping[str, Any], used: Collection[str] = ()) -> None:
    """Stop at an option that makes no difference to how `data` is read."""
    for name, value in options.items():
        if value is not None and value != "" and name not in used:
            raise InputError(f"{data} has no use for {flag(name)} {value}. Drop that option, or the table's column.")
