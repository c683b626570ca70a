"""A reconstruction's maps at full size: the consensus, plus changes weighted by smooth functions of the latent."""

import torch
from torch import nn

from .configuration_nuvit import NUViTConfig
from .transform import crop_volume


def kernel_weights(latents: torch.Tensor, anchors: torch.Tensor, width: torch.Tensor) -> torch.Tensor:
    """Share each of `(N, L)` latents among the `(A, L)` anchors near it, giving `(N, A)` rows that sum to 1."""
    return (-((torch.cdist(latents, anchors) / width) ** 2) / 2).softmax(1)


class StateMaps(nn.Module):
    """Made in closed form after training. `config.map_layout` gives the sizes, and maps hold masked voxels only.

    Attributes:
        centre, axes: Turn the encoder's means into the latents that users see: the principal axes that are in use.
        anchors, width, mixing: `kernel_weights(latents) @ mixing` weights the changes.
        consensus, consensus_support: Its values, and where they lie in the full box.
        changes, change_support: The same for the changes, whose box may be smaller.
    """

    centre: torch.Tensor
    axes: torch.Tensor
    anchors: torch.Tensor
    width: torch.Tensor
    mixing: torch.Tensor
    consensus: torch.Tensor
    consensus_support: torch.Tensor
    changes: torch.Tensor
    change_support: torch.Tensor

    def __init__(self, config: NUViTConfig) -> None:
        super().__init__()
        for name, shape in (config.map_layout or {}).items():
            self.register_buffer(name, torch.empty(shape, dtype=torch.bool if "support" in name else torch.float32))

    def forward(self, latents: torch.Tensor) -> torch.Tensor:
        """Return the `(N, D, D, D)` maps of `(N, L)` latents, indexed [z, y, x], on the scale of the images."""
        changes = latents.new_zeros((len(latents), *self.change_support.shape))
        changes[:, self.change_support] = kernel_weights(latents, self.anchors, self.width) @ self.mixing @ self.changes
        return crop_volume(changes, len(self.consensus_support)) * self.consensus_support + self.consensus_map()

    def on_axes(self, means: torch.Tensor) -> torch.Tensor:
        """Map `(N, latent_size)` to `(N, L)`."""
        return (means - self.centre) @ self.axes

    def consensus_map(self) -> torch.Tensor:
        """Return the `(D, D, D)` map of the mean state."""
        support = self.consensus_support
        return self.consensus.new_zeros(support.shape).masked_scatter(support, self.consensus)
