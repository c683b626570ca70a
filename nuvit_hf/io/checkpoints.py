"""The checkpoints that come with the package."""

from pathlib import Path

from nuvit_hf.io.errors import InputError

_PACKAGE = Path(__file__).parents[1]


def _folders() -> dict[str, Path]:
    """A wheel holds them inside the package, and a checkout beside it."""
    home = _PACKAGE / "model_cards" if (_PACKAGE / "model_cards").is_dir() else _PACKAGE.parent / "model_cards"
    return {config.parent.name: config.parent for config in sorted(home.glob("*/config.json"))}


def checkpoint(name: str) -> str:
    """Return the folder of a checkpoint such as "nuvit-cifar10", for `from_pretrained`."""
    if name not in (folders := _folders()):
        raise InputError(f"There is no checkpoint {name}. Choose one of {', '.join(folders)}.")
    return str(folders[name])


def located(model: str | Path) -> str | Path:
    """Return the folder of the checkpoint that `model` names, unless a file or folder here has that name."""
    return model if Path(model).exists() else _folders().get(str(model).lower(), model)
