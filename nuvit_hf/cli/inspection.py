"""`nuvit inspect`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from nuvit_hf import workflows
from nuvit_hf.cli.options import BARE_STACK, KSPACE_FILE, PARTICLE_FILE, PATTERN_FILE, Device, file_options


@file_options(PARTICLE_FILE, BARE_STACK, KSPACE_FILE, PATTERN_FILE)
def inspect(
    file: Annotated[Path, Argument(help="A particle file, a map, an image, a scan, k-space or a pattern.")],
    out: Annotated[Path | None, Option(help="The picture. By default, NAME-inspect.png here.")] = None,
    frame: Annotated[int | None, Option(help="With --diffraction, a stack's frame, from 0.", show_default="0")] = None,
    device: Device = None,
    **files: Any,
) -> None:
    """Say what a file holds and what is wrong with it, and draw it. Exits with 1 if something is wrong."""
    findings, picture = workflows.inspect(file, out, frame=frame, device=device, **files)
    lines = [*findings.facts.items(), ("Picture", picture), *(("Note", note) for note in findings.notes)]
    lines += [("Problem", problem) for problem in findings.problems or ["none found"]]
    print("\n".join(f"{name + ':':<15}{text}" for name, text in lines))
    if findings.problems:
        raise Exit(1)
