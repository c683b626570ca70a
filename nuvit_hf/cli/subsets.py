"""`nuvit backproject` and `select`."""

import json
import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from nuvit_hf import workflows
from nuvit_hf.cli.options import BARE_STACK, PARTICLE_FILE, SELECTION, AsJson, file_options

Particles = Annotated[Path, Argument(help="The original .star or .cs file, or a stack with cryoDRGN's pickles.")]


@file_options(SELECTION, PARTICLE_FILE, BARE_STACK)
def backproject(
    particles: Particles,
    out: Annotated[Path, Option(help="A new folder.")],
    mask: Annotated[Path | None, Option(help="A soft mask for the FSC. Automatic by default.")] = None,
    box_size: Annotated[int | None, Option(help="Fourier-crop to this box. By default, the images' own.")] = None,
    flip_hand: Annotated[bool, Option("--flip-hand", help="Mirror the maps.")] = False,
    b_factor: Annotated[float, Option(help="In Å², for the filtered map. A negative one sharpens.")] = 0.0,
    as_json: AsJson = False,
    **files: Any,
) -> None:
    """Map any subset of particles without the network, with half maps and their FSC."""
    results = workflows.backproject(
        particles, out, mask=mask, box_size=box_size, flip=flip_hand, b_factor=b_factor, **files
    )
    from nuvit_hf.report.backprojection import resolution_text

    lines = [
        "Particles: {:,}, in halves of {:,} and {:,}".format(results["particles"], *results["half_sizes"]),
        f"Resolution: {resolution_text(results)} (masked and corrected)",
        results["independence"],
        f"Maps: {out / 'map.mrc'} and {out / 'map_filtered.mrc'}\nFSC: {out / 'fsc.png'}",
    ]
    print(json.dumps(results) if as_json else "\n".join(lines))


@file_options(SELECTION, PARTICLE_FILE, BARE_STACK)
def select(
    particles: Particles,
    out: Annotated[Path, Option(help="A new file of the same format, or an .npy file for the indices alone.")],
    **files: Any,
) -> None:
    """Write a subset for RELION or cryoSPARC, with every kept row unchanged."""
    result = workflows.select(particles, out, **files)
    print(f"Kept {result['kept']:,} of {result['total']:,} particles.")
    for role, path in result["files"].items():
        print(f"{role.capitalize()}: {path}")
    if folder := result["data_dir"]:
        print(
            f"The paths to the stacks are unchanged, and start from {folder}. Run RELION from there; "
            f"give NUViT --data-dir {shlex.quote(str(folder))}"
        )


COMMANDS = (backproject, select)
