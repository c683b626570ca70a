"""`nuvit reconstruct`, `embed`, `volumes` and `fsc`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nuvit_hf import workflows
from nuvit_hf.cli.options import AsJson, Ctf, DataDir, Model, Passthrough, Poses, Recipe, Run, Seed

Particles = Annotated[Path, Argument(help="A .star or .cs file, or an .mrcs stack with cryoDRGN's pickles.")]


def reconstruct(
    particles: Particles,
    out: Run,
    mask: Annotated[Path | None, Option(help="A mask around the whole molecule. Automatic by default.")] = None,
    focus_mask: Annotated[Path | None, Option(help="A mask outside which the molecule is held rigid.")] = None,
    recipe: Recipe = None,
    seed: Seed = None,
    data_dir: DataDir = None,
    passthrough: Passthrough = None,
    poses: Poses = None,
    ctf: Ctf = None,
) -> None:
    """Find the states of a molecule in particles with poses, and map them."""
    results = workflows.reconstruct(
        particles,
        out,
        recipe,
        mask=mask,
        focus_mask=focus_mask,
        seed=seed,
        data_dir=data_dir,
        passthrough=passthrough,
        poses=poses,
        ctf=ctf,
    )
    from nuvit_hf.report.reconstruction import verdict_text

    print(verdict_text(results))
    print(f"Maps: {out / ('states' if results['variability_found'] else 'consensus.mrc')}")
    print(f"Latents: {out / 'z.npy'}\nReport: {out / 'report.html'}")


def embed(
    model: Model,
    particles: Particles,
    out: Annotated[Path, Option(help="A new .npy file, with a row for each particle.")],
    data_dir: DataDir = None,
    passthrough: Passthrough = None,
    poses: Poses = None,
    ctf: Ctf = None,
) -> None:
    """Give particles their latents, without training."""
    latents = workflows.embed(model, particles, out, data_dir=data_dir, passthrough=passthrough, poses=poses, ctf=ctf)
    print(f"Wrote {len(latents):,} latents of size {latents.shape[1]} to {out}")


def volumes(
    model: Model,
    z: Annotated[Path, Option(help="An .npy or text file with a latent in each row.")],
    out: Annotated[Path, Option(help="A new folder.")],
) -> None:
    """Write the map of each latent."""
    print(f"Wrote {len(workflows.volumes(model, z, out)):,} maps to {out}")


def fsc(
    first: Path,
    second: Path,
    mask: Annotated[Path | None, Option(help="Multiply both maps by this mask.")] = None,
    cryodrgn_shells: Annotated[bool, Option(help="Bin the shells as cryoDRGN does, to compare with it.")] = False,
    as_json: AsJson = False,
) -> None:
    """Correlate two maps shell by shell. --json adds the curve."""
    result = workflows.fsc(first, second, mask=mask, cryodrgn_shells=cryodrgn_shells)
    lines = [f"Resolution at FSC {x}: {result[f'resolution_{x}']:.2f} {result['unit']}" for x in (0.5, 0.143)]
    print(json.dumps(result) if as_json else "\n".join([*lines, f"Area under the curve: {result['auc']:.4f}"]))


COMMANDS = (reconstruct, embed, volumes, fsc)
