"""`nuvit simulate lattices`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from nuvit_hf import workflows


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
