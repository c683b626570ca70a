"""`nuvit publish` and `export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from nuvit_hf import workflows
from nuvit_hf.cli.options import Model


def publish(
    model: Model,
    repo: Annotated[str | None, Option(help="A Hub repository, as owner/name.")] = None,
    to_dir: Annotated[Path | None, Option(help="A new folder, in place of the Hub.")] = None,
    about: Annotated[Path | None, Option(help="A YAML file with the card's licence, credit and limits.")] = None,
    public: Annotated[bool, Option("--public", help="Let anyone see the repository, also an existing one.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the repository's model.")] = False,
) -> None:
    """Share a model with its card and code, so that it loads without nuvit_hf."""
    place = workflows.publish(model, repo=repo, to_dir=to_dir, about=about, public=public, overwrite=overwrite)
    print(f"Published to {place}")


def export(model: Model, out: Annotated[Path, Option(help="A new .onnx file.")]) -> None:
    """Export an image classifier to ONNX, with its transform."""
    print(f"Wrote {out}. Its logits agree with torch's to {workflows.export(model, out):.0e}.")
