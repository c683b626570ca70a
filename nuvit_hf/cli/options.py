"""Arguments and options that several commands take."""

import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Model = Annotated[str, Argument(help="A run folder, a saved model's folder, a Hub name, or a checkpoint's name.")]
Run = Annotated[Path, Option(help="The run folder. The same command again resumes it.")]
Recipe = Annotated[Path | None, Option(help="A YAML file of settings that replace the defaults.")]
Settings = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting of a recipe. Repeat it for several.")
]
Seed = Annotated[int | None, Option(help="Seeds the weights, the split and the batches.")]
Device = Annotated[
    str | None, Option(help="cpu, cuda, cuda:N or mps.", show_default="a GPU other than Apple's, else cpu")
]
Accumulation = Annotated[int | None, Option(help="Take each batch in this many parts, to save memory.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
LabelColumn = Annotated[str | None, Option(help="The column that holds the classes.")]
GroupBy = Annotated[str | None, Option(help="A column whose groups each stay in one split, or 'none'.")]


def _option(panel: str, kind: Any, text: str, *flags: str) -> Any:
    return Annotated[kind | None, Option(*flags, help=text, rich_help_panel=panel)]


_particles, _kspace = partial(_option, "Particle files", Path), partial(_option, "k-space files")
_selection = partial(_option, "Which particles (all the conditions must hold)")
SELECTION = {
    "indices": _selection(Path, "Rows of the file, from 0: .npy, text or cryoDRGN's .pkl."),
    "run": _selection(Path, "A run on this file, or its analysis. Only its particles count."),
    "clusters": _selection(list[int], "A cluster of the run, from 1. Repeat it for several.", "--cluster"),
    "max_outlier_score": _selection(float, "The highest of the run's outlier scores to keep."),
    "no_junk": _selection(bool, "Leave out what the run found to be junk.", "--no-junk"),
    "complement": _selection(bool, "Take the other particles of the file, or of the run.", "--complement"),
}
PARTICLE_FILE = {
    "data_dir": _particles("Where to look first for the stacks."),
    "passthrough": _particles("A .cs file's passthrough file."),
}
BARE_STACK = {
    "poses": _particles("cryoDRGN's poses.pkl. It replaces any poses in the file."),
    "ctf": _particles("cryoDRGN's ctf.pkl. It replaces any CTFs in the file."),
}
KSPACE_FILE = {
    "trajectory": _kspace(str, "For non-Cartesian data: a file, or a variable of the same .mat file."),
    "trajectory_unit": _kspace(str, "cycles_per_pixel, radians_per_pixel or cycles_per_fov."),
    "variable": _kspace(str, "The variable of a .mat or HDF5 file that holds the data."),
    "axes": _kspace(str, "The array's axes, such as coil,y,x or sample,spoke,coil."),
    "matrix": _kspace(int, "The image's side in pixels, for non-Cartesian data."),
    "kspace_centre": _kspace(str, "Where k = 0 is stored: middle, corner or an index; once, or for each of y,x."),
    "image_centre": _kspace(str, "Where the transform puts the object: middle or corner; once, or for each of y,x."),
    "complex_as": _kspace(str, "What complex arrays hold: kspace or images."),
    "significant_bits": _option("Images", int, "How many bits of its 16 a picture uses, such as 12."),
}
_patterns = partial(_option, "Diffraction patterns")
PATTERN_FILE = {
    "diffraction": _patterns(bool, "The files are diffraction patterns. A model of them implies it.", "--diffraction"),
    "beam_centre": _patterns(str, "X,Y in pixels, column first. By default, or with auto, it is found for each frame."),
    "mask": _patterns(str, "A frame that is not zero where pixels are missing, such as behind the beam stop."),
}


def file_options(*groups: dict[str, Any]) -> Callable[[Any], Any]:
    """Give a command these options, which it receives as its `**files`."""

    def decorate(command: Any) -> Any:
        signature, kind = inspect.signature(command), inspect.Parameter
        added = [kind(name, kind.KEYWORD_ONLY, default=None, annotation=x[name]) for x in groups for name in x]
        command.__signature__ = signature.replace(parameters=[*list(signature.parameters.values())[:-1], *added])
        return command

    return decorate
