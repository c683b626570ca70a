"""`nuvit reconstruct`, `analyze`, `volumes`, `fsc`, `backproject`, `select` and `mask`."""

import json
import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from nuvit_hf import workflows
from nuvit_hf.cli.options import (
    BARE_STACK,
    PARTICLE_FILE,
    SELECTION,
    Accumulation,
    AsJson,
    Device,
    Model,
    Recipe,
    Run,
    Seed,
    Settings,
    file_options,
)

Particles = Annotated[
    Path, Argument(help="A .star or .cs file, or an .mrcs stack or .txt list of stacks with cryoDRGN's pickles.")
]

OriginalParticles = Annotated[
    Path, Argument(help="The original .star or .cs file, or a stack with cryoDRGN's pickles.")
]
Symmetry = Annotated[str | None, Option(help="A point group in RELION's axes: Cn, Dn, T, O or I.")]


@file_options(PARTICLE_FILE, BARE_STACK)
def reconstruct(
    particles: Particles,
    out: Run,
    indices: Annotated[Path | None, Option(help="Use only these rows, from 0: .npy, text or cryoDRGN's .pkl.")] = None,
    mask: Annotated[Path | None, Option(help="A mask around the whole molecule. Automatic by default.")] = None,
    focus_mask: Annotated[Path | None, Option(help="A mask outside which the molecule is held rigid.")] = None,
    symmetry: Symmetry = None,
    recipe: Recipe = None,
    settings: Settings = None,
    seed: Seed = None,
    analysis: Annotated[bool, Option(help="Go on to `analyze` with its defaults.")] = True,
    gradient_accumulation_steps: Accumulation = None,
    device: Device = None,
    **files: Any,
) -> None:
    """Find the states of a molecule in particles with poses, and map them."""
    results = workflows.reconstruct(
        particles,
        out,
        recipe,
        indices=indices,
        mask=mask,
        focus_mask=focus_mask,
        symmetry=symmetry,
        settings=settings or (),
        seed=seed,
        analysis=analysis,
        gradient_accumulation_steps=gradient_accumulation_steps,
        device=device,
        **files,
    )
    if not results:  # not the main process
        return
    from nuvit_hf.cryoem.analysis.wording import summary_lines
    from nuvit_hf.cryoem.reconstruction.saved import finished_record, first_analysis

    print(*summary_lines(results, finished_record(out)["data"]["count"]), f"Latents: {out / 'z.npy'}", sep="\n")
    if analysis:
        folder = first_analysis(out)
        _print_analysis(finished_record(folder), folder, out)


@file_options(PARTICLE_FILE, BARE_STACK)
def analyze(
    run: Annotated[Path, Argument(help="A run folder of `reconstruct`.")],
    out: Annotated[Path | None, Option(help="A new folder. By default RUN/analysis, or RUN/analysis_2 and on.")] = None,
    particles: Annotated[Path | None, Option(help="The run's particle file, to give each cluster half maps.")] = None,
    clusters: Annotated[int | None, Option(help="How many clusters to make.", show_default="from the data")] = None,
    frames: Annotated[int, Option(help="Maps in each trajectory.")] = 12,
    through: Annotated[
        list[int] | None, Option(help="A cluster for the main trajectory to visit. Repeat it, in order.")
    ] = None,
    flip_hand: Annotated[bool, Option("--flip-hand", help="Mirror the maps.")] = False,
    b_factor: Annotated[float, Option(help="In Å². A negative one sharpens the maps.")] = 0.0,
    box_size: Annotated[int | None, Option(help="Fourier-crop the maps to this box.")] = None,
    force: Annotated[bool, Option("--force", help="Show the latents of a run that found no variability.")] = False,
    device: Device = None,
    **files: Any,
) -> None:
    """Find a run's clusters, trajectories and junk, and write their maps, plots and report."""
    found = workflows.analyze(
        run,
        out,
        particles=particles,
        clusters=clusters,
        frames=frames,
        through=through or (),
        flip=flip_hand,
        b_factor=b_factor,
        box_size=box_size,
        force=force,
        device=device,
        **files,
    )
    if found["untested"]:
        print("No variability was found in this run, so these latents and clusters are untested, and may be noise.")
    elif not found["results"]["variability_found"]:
        print("No variability was found in this run, so it has no clusters or trajectories. --force shows its latents.")
    _print_analysis(found, found["folder"], found["folder"])


def _print_analysis(found: dict[str, Any], folder: Path, report_folder: Path) -> None:
    if found["results"]["variability_found"] or found.get("untested"):
        print("Clusters:", "; ".join(f"{n}: {size:,}" for n, size in enumerate(found["cluster_sizes"], 1)))
    if resolutions := [x for x in found.get("cluster_resolutions_angstrom", []) if x]:
        span = " to ".join(dict.fromkeys(f"{x:.1f}" for x in (min(resolutions), max(resolutions))))
        print(
            f"Their own maps, in {folder / 'backprojected'}, reach {span} Å. "
            f"The halves are independent only beyond {found['results']['band_resolution_angstrom']:.0f} Å."
        )
    print(f"Analysis: {folder}\nChimeraX: {folder / 'view.cxc'}\nReport: {report_folder / 'report.html'}")


def volumes(
    model: Model,
    z: Annotated[Path, Option(help="An .npy or text file with a latent in each row.")],
    out: Annotated[Path, Option(help="A new folder.")],
    device: Device = None,
) -> None:
    """Write the map of each latent."""
    print(f"Wrote {len(workflows.volumes(model, z, out, device=device)):,} maps to {out}")


def fsc(
    first: Path,
    second: Path,
    mask: Annotated[Path | None, Option(help="Multiply both maps by this mask.")] = None,
    cryodrgn_shells: Annotated[bool, Option(help="Bin the shells as cryoDRGN does, to compare with it.")] = False,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Correlate two maps shell by shell. --json adds the curve."""
    result = workflows.fsc(first, second, mask=mask, cryodrgn_shells=cryodrgn_shells, device=device)
    from nuvit_hf.cryoem.resolution import resolution_text

    lines = [
        f"Resolution: {resolution_text(result[f'resolution_{x}'], result[f'reaches_nyquist_{x}'], x, result['unit'])}"
        for x in (0.5, 0.143)
    ]
    print(json.dumps(result) if as_json else "\n".join([*lines, f"Area under the curve: {result['auc']:.4f}"]))


@file_options(SELECTION, PARTICLE_FILE, BARE_STACK)
def backproject(
    particles: OriginalParticles,
    out: Annotated[Path, Option(help="A new folder.")],
    mask: Annotated[Path | None, Option(help="A soft mask for the FSC. Automatic by default.")] = None,
    symmetry: Symmetry = None,
    box_size: Annotated[int | None, Option(help="Fourier-crop to this box. By default, the images' own.")] = None,
    flip_hand: Annotated[bool, Option("--flip-hand", help="Mirror the maps.")] = False,
    b_factor: Annotated[float, Option(help="In Å², for the filtered map. A negative one sharpens.")] = 0.0,
    check_poses: Annotated[bool, Option(help="Stop at a proven mix-up of poses, shifts, CTFs or symmetry.")] = True,
    device: Device = None,
    as_json: AsJson = False,
    **files: Any,
) -> None:
    """Map any subset of particles without the network, with half maps and their FSC."""
    results = workflows.backproject(
        particles,
        out,
        mask=mask,
        symmetry=symmetry,
        box_size=box_size,
        flip=flip_hand,
        b_factor=b_factor,
        check_poses=check_poses,
        device=device,
        **files,
    )
    from nuvit_hf.cryoem.resolution import resolution_text

    found = resolution_text(results["resolution_angstrom"], results["limited_by_box"])
    lines = [
        "Particles: {:,}, in halves of {:,} and {:,}".format(results["particles"], *results["half_sizes"]),
        f"Resolution: {found} (masked and corrected)",
        "By direction: {:.3g} to {:.3g} Å".format(*results["directional_resolution_angstrom"]),
        *(["By place: {:.3g} to {:.3g} Å".format(*local)] if (local := results["local_resolution_angstrom"]) else []),
        f"B-factor of the sharpened map: {results['automatic_b_factor']:.0f} Å²",
        results["independence"],
        f"Maps: {out / 'map.mrc'} and {out / 'map_sharpened.mrc'}\nFSC: {out / 'fsc.png'}",
    ]
    print(json.dumps(results) if as_json else "\n".join(lines))


@file_options(SELECTION, PARTICLE_FILE, BARE_STACK)
def select(
    particles: OriginalParticles,
    out: Annotated[Path, Option(help="A new file of the same format, or an .npy file for the indices alone.")],
    each_cluster: Annotated[bool, Option("--each-cluster", help="Make --out a folder, with a file for each.")] = False,
    **files: Any,
) -> None:
    """Write a subset for RELION or cryoSPARC, with every kept row unchanged."""
    result = workflows.select(particles, out, each_cluster=each_cluster, **files)
    print(f"Kept {result['kept']:,} of {result['total']:,} particles.")
    for role, path in result["files"].items():
        print(f"{role.capitalize()}: {path}")
    if folder := result["data_dir"]:
        print(
            f"The paths to the stacks are unchanged, and start from {folder}. Run RELION from there; "
            f"give NUViT --data-dir {shlex.quote(str(folder))}"
        )


def mask(
    source: Annotated[Path, Argument(help="A map, which gives the grid; or a run, which stands for its variance.")],
    out: Annotated[Path, Option(help="A new MRC file.")],
    threshold: Annotated[float | None, Option(help="Keep what is above it.", show_default="1/4 of the peak")] = None,
    sphere: Annotated[str | None, Option(help="X,Y,Z,RADIUS in Å, in the map's coordinates.")] = None,
    model: Annotated[Path | None, Option(help="A PDB or mmCIF file that is fitted to the map.")] = None,
    chains: Annotated[str | None, Option(help="Of the model, such as A,B:1-230.", show_default="all")] = None,
    extend: Annotated[float | None, Option(help="Widen it by so many Å.", show_default="3, or 1 pixel")] = None,
    soft_edge: Annotated[float | None, Option(help="The edge's width in Å.", show_default="6, or 3 pixels")] = None,
) -> None:
    """Make a soft mask. With several of --threshold, --sphere and --model, it holds what they share."""
    shapes: dict[str, Any] = {"threshold": threshold, "sphere": sphere, "model": model, "chains": chains}
    found = workflows.mask(source, out, extend=extend, soft_edge=soft_edge, **shapes)
    level = "" if found["threshold"] is None else f", at a threshold of {found['threshold']:.4g}"
    print(f"Wrote {out}. It takes {found['share']:.1%} of the box{level}.")


COMMANDS = (reconstruct, analyze, volumes, fsc, backproject, select, mask)
