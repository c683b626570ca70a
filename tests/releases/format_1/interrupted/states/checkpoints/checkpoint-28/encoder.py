"""A standard pre-norm transformer layer. Module names follow ViT's, so that LoRA targets carry over."""

import torch
from torch import nn
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .configuration_nuvit import NUViTConfig

_FEW_TOKENS = 200  # below this, a CPU's SDPA is up to 12 times slower to train in bfloat16 than eager attention


def eager_attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    scaling: float,
    dropout: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Attend over `(B, heads, T, D)` inputs. Return `(B, T, heads, D)` outputs and `(B, heads, T, T)` weights."""
    weights = (query @ key.mT * scaling).softmax(-1, dtype=torch.float32).to(query.dtype)
    weights = nn.functional.dropout(weights, dropout, module.training)
    return (weights @ value).transpose(1, 2), weights


class NUViTAttention(nn.Module):
    is_causal = False  # transformers' SDPA wrapper assumes the opposite

    def __init__(self, config: NUViTConfig) -> None:
        super().__init__()
        self.config = config
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            nn.Linear(config.hidden_size, config.hidden_size) for _ in range(4)
        )

    def forward(self, tokens: torch.Tensor, output_attentions: bool) -> tuple[torch.Tensor, torch.Tensor | None]:
        query, key, value = (
            projection(tokens).unflatten(-1, (self.config.num_attention_heads, -1)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        is_faster = query.is_cpu and query.dtype == torch.bfloat16 and tokens.shape[1] < _FEW_TOKENS
        # Only eager attention has weights.
        implementation = "eager" if output_attentions or is_faster else self.config._attn_implementation
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(implementation, eager_attention)
        dropout = self.config.attention_probs_dropout_prob if self.training else 0.0
        mixed, weights = attend(self, query, key, value, None, scaling=query.shape[-1] ** -0.5, dropout=dropout)
        return self.o_proj(mixed.flatten(2)), weights


class NUViTMLP(nn.Module):
    def __init__(self, config: NUViTConfig) -> None:
        super().__init__()
        self.fc1 = nn.Linear(config.hidden_size, config.intermediate_size)
        self.activation = ACT2FN[config.hidden_act]
        self.fc2 = nn.Linear(config.intermediate_size, config.hidden_size)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.fc2(self.activation(self.fc1(tokens)))


class NUViTLayer(GradientCheckpointingLayer):
    def __init__(self, config: NUViTConfig) -> None:
        super().__init__()
        self.layernorm_before = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.attention = NUViTAttention(config)
        self.layernorm_after = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.mlp = NUViTMLP(config)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, tokens: torch.Tensor, output_attentions: bool) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Map `(B, T, hidden)` tokens to the same shape, with `(B, heads, T, T)` attention weights on request."""
        mixed, weights = self.attention(self.layernorm_before(tokens), output_attentions)
        tokens = tokens + self.dropout(mixed)
        return tokens + self.dropout(self.mlp(self.layernorm_after(tokens))), weights
