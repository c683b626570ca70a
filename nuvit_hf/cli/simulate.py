"""`nuvit simulate lattices`, `diffraction`, `mri` and `particles`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, echo

from nuvit_hf import workflows
from nuvit_hf.cli.options import GroupBy, LabelColumn
from nuvit_hf.simulate.particles.settings import FAB_ARM, FAB_HINGE, FAB_LINKER, FAB_STATES, Preset
from nuvit_hf.simulate.particles.settings import ParticleSettings as Defaults


def lattices(
    out: Annotated[Path, Option(help="A new folder for the images.")],
    train: Annotated[int, Option(help="Training images of each class.")] = 1000,
    test: Annotated[int, Option(help="Test images of each class.")] = 250,
    size: Annotated[int, Option(help="The images' side in pixels.")] = 64,
    disorder: Annotated[float, Option(help="How far points are moved, as a fraction of the spacing.")] = 0.3,
    seed: int = 0,
) -> None:
    """Draw square, rectangular, hexagonal and oblique crystal lattices."""
    workflows.simulate_lattices(out, train=train, test=test, size=size, disorder=disorder, seed=seed)
    print(f"Wrote simulated lattices to {out}")


def diffraction(
    out: Annotated[Path, Option(help="A new folder for the stacks, their table and the beam stop's mask.")],
    kind: Annotated[Literal["spots", "rings", "both"], Option(help="Four lattices, four powders, or all.")] = "both",
    train: Annotated[int, Option(help="Training frames of each class.")] = 250,
    test: Annotated[int, Option(help="Test frames of each class.")] = 100,
    size: Annotated[int, Option(help="The frames' side in pixels.")] = 256,
    seed: int = 0,
) -> None:
    """Draw raw spot and ring patterns, with a beam stop, gaps, dead pixels and a wandering centre."""
    workflows.simulate_diffraction(out, kind=kind, train=train, test=test, size=size, seed=seed)
    print(f"Wrote simulated diffraction patterns to {out}. Train on them with --diffraction.")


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


def particles(
    structures: Annotated[list[Path], Argument(help="PDB, mmCIF or MRC files, or folders of them.")],
    out: Annotated[Path, Option(help="A new folder for the project.")],
    preset: Annotated[
        Preset, Option(help="A class per file, a part swung about a hinge, or a part on a random linker.")
    ] = Defaults.preset,
    count: Annotated[int, Option(help="Number of particles, junk included.")] = Defaults.count,
    box_size: Annotated[int, Option(help="Image width in pixels; even.")] = Defaults.box_size,
    snr: Annotated[float, Option(help="Variance of the clean images over that of the noise.")] = Defaults.snr,
    seed: Annotated[int, Option(help="Another seed gives new particles of the same states.")] = Defaults.seed,
    pixel_size: Annotated[float | None, Option(help="In Å.", show_default="fits the structures")] = None,
    b_factor: Annotated[float | None, Option(help="Blur in Å².", show_default="200 for models, 0 for maps")] = None,
    max_shift: Annotated[float | None, Option(help="In Å, along each axis.", show_default="5/64 of the box")] = None,
    states: Annotated[int | None, Option(help="Hinge or linker states.", show_default=str(FAB_STATES))] = None,
    moving: Annotated[str | None, Option(help="Chains and residues that move.", show_default=FAB_ARM)] = None,
    hinge: Annotated[str | None, Option(help="Residues that they swing about.", show_default=FAB_HINGE)] = None,
    swing: Annotated[float | None, Option(help="Range of the swing in degrees.", show_default="360")] = None,
    linker: Annotated[str | None, Option(help="Residues of the flexible linker.", show_default=FAB_LINKER)] = None,
    noise_colour: Annotated[
        float, Option(help="Exponent with which the noise's power falls with frequency; 0 is white.")
    ] = Defaults.noise_colour,
    noise_box_size: Annotated[
        int | None, Option(help="Set --snr at this larger box, before cropping, as CryoBench does at 256.")
    ] = None,
    contrast: Annotated[tuple[float, float], Option(help="Lowest and highest contrast.")] = Defaults.contrast,
    pose_error: Annotated[float, Option(help="RMS error of the written poses, in degrees.")] = Defaults.pose_error,
    junk: Annotated[float, Option(help="Share of the particles that are junk.")] = Defaults.junk,
    junk_structure: Annotated[Path | None, Option(help="Another protein, for a third of the junk.")] = None,
    ice: Annotated[float, Option(help="How much the ice differs among micrographs; 1 is much.")] = Defaults.ice,
    align: Annotated[bool, Option("--align", help="Refine all poses against the mean map, junk's too.")] = False,
    share: Annotated[list[float] | None, Option(help="A state's share. Repeat it for each state, in order.")] = None,
) -> None:
    """Simulate cryo-EM particles, and write them as a RELION project with the true volumes."""
    star = workflows.simulate_particles(
        structures,
        out,
        preset=preset,
        count=count,
        box_size=box_size,
        snr=snr,
        seed=seed,
        pixel_size=pixel_size,
        b_factor=b_factor,
        max_shift=max_shift,
        states=states,
        moving=moving,
        hinge=hinge,
        swing=swing,
        linker=linker,
        noise_colour=noise_colour,
        noise_box_size=noise_box_size,
        contrast=contrast,
        pose_error=pose_error,
        junk=junk,
        junk_structure=junk_structure,
        ice=ice,
        align=align,
        shares=share,
    )
    echo(f"Wrote {count:,} simulated particles to {star}")
