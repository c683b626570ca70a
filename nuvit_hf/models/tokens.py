"""The contract that every kind of token keeps. A new kind is one subclass, and its name in `TOKENIZERS`."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from torch import nn

if TYPE_CHECKING:
    from .configuration_nuvit import NUViTConfig


class Tokenizer(nn.Module):
    """Built from a config. It takes its `inputs` by name, and returns tokens and their positions.

    The tokens are `(B, T, hidden)`. The positions are `(T, 2)`, ordered (y, x), and lie within ±1.

    Attributes:
        inputs: The arguments of `NUViTModel.forward` that it takes. The model refuses the others.
        settings: The `NUViTConfig` settings that it uses, of those that some kinds do not. Recipes refuse the others.
        needs_poses: Whether it reads particles with poses and CTFs, in place of images.
        reads_spectrum: Whether images are sampled on the config's grid for it.
        reads_patterns: Whether it reads the polar views of diffraction patterns, in place of images.
        has_summary_token: Whether its first token describes the whole input, and so serves as the CLS token.
        turns_with_image: Whether its tokens form a ring that a turn of the image rolls. Images are then sampled within
            a disc, and attention sees differences of angle in place of positions.
    """

    inputs: ClassVar[tuple[str, ...]]
    settings: ClassVar[tuple[str, ...]]
    needs_poses: ClassVar[bool] = False
    reads_spectrum: ClassVar[bool] = False
    reads_patterns: ClassVar[bool] = False
    has_summary_token: ClassVar[bool] = False
    turns_with_image: ClassVar[bool] = False

    @classmethod
    def check(cls, config: NUViTConfig) -> None:
        """Raise a `ValueError` if these tokens cannot be made with the config's settings."""
        raise NotImplementedError

    @classmethod
    def unused_by_stem(cls, config: NUViTConfig) -> tuple[str, ...]:
        """Return those of its `settings` that make no difference with the config's stem."""
        return ()

    @classmethod
    def fits_other_sizes(cls, config: NUViTConfig) -> bool:
        """Tell whether trained weights can read images of another size."""
        return True

    @classmethod
    def scaled_grid(cls, num_shells: int, num_angles: int, factor: float) -> dict[str, int]:
        """Return the grid's settings that must change for trained weights to read images `factor` times as wide."""
        return {}


def require_divisible(config: NUViTConfig, whole: str, part: str) -> None:
    """Refuse a config whose setting `whole` is no multiple of its setting `part`."""
    if getattr(config, whole) % getattr(config, part):
        raise ValueError(
            f"{whole} is {getattr(config, whole)}, which is not divisible by {part}, {getattr(config, part)}. "
            "Change one of them."
        )
