"""`nuvit simulate mri`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from nuvit_hf import workflows
from nuvit_hf.cli.options import GroupBy, LabelColumn


def mri(
    data: Annotated[str, Argument(help="Labelled images or scans, in any form that nuvit train takes.")],
    out: Annotated[Path, Option(help="A new folder for the k-space and its table.")],
    sampling: Literal["cartesian", "radial"] = "cartesian",
    acceleration: Annotated[float, Option(help="How many times fewer lines or spokes than a full scan.")] = 1,
    coils: int = 8,
    noise: Annotated[float, Option(help="Each coil's noise, as a fraction of the image's maximum.")] = 0.01,
    split: Annotated[str | None, Option(help="Only this split.")] = None,
    like: Annotated[str | None, Option(help="A model that says how scans are sliced.")] = None,
    size: Annotated[int | None, Option(help="The image's side in pixels.", show_default="the data's")] = None,
    seed: int = 0,
    label_column: LabelColumn = None,
    group_by: GroupBy = None,
) -> None:
    """Measure images as an MRI scanner would: with coils, phase, noise and undersampling."""
    settings = {"sampling": sampling, "acceleration": acceleration, "coils": coils, "noise": noise}
    table = workflows.simulate_mri(
        data,
        out,
        split=split,
        like=like,
        size=size,
        seed=seed,
        label_column=label_column,
        group_by=group_by,
        **settings,
    )
    print(f"Wrote simulated k-space, listed in {table}")
