"""Arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Model = Annotated[str, Argument(help="A run folder, a saved model's folder, or a Hub name.")]
Run = Annotated[Path, Option(help="The run folder. The same command again resumes it.")]
Recipe = Annotated[Path | None, Option(help="A YAML file of settings that replace the defaults.")]
Seed = Annotated[int | None, Option(help="Seeds the weights, the split and the batches.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]

_PANEL = "Particle files"
DataDir = Annotated[Path | None, Option(help="Where to look first for the stacks.", rich_help_panel=_PANEL)]
Passthrough = Annotated[Path | None, Option(help="A .cs file's passthrough file.", rich_help_panel=_PANEL)]
Poses = Annotated[Path | None, Option(help="cryoDRGN's poses.pkl, for a bare stack.", rich_help_panel=_PANEL)]
Ctf = Annotated[Path | None, Option(help="cryoDRGN's ctf.pkl, for a bare stack.", rich_help_panel=_PANEL)]
