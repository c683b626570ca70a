"""Muon (Jordan et al., 2024) for the weight matrices and AdamW for the rest, as the one optimiser `Trainer` takes."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn

from nuvit_hf.train.recipe import Schedule

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_MOMENTUM = 0.9
_ADAM_UPDATE_SIZE = 0.2  # the typical RMS of an Adam step, which lets both methods share a learning rate
# Batch norm undoes the growth of the weights before it, so they do best at this many times the rate of the others.
_NORMALISED_RATE = 5


def orthogonalise(matrices: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Push the singular values of `(N, rows, columns)` matrices close to 1, keeping their singular vectors."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT, dtype).mT
    a, b, c = _NEWTON_SCHULZ
    x = (matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-12)).to(dtype)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(matrices.dtype)


class Muon(torch.optim.AdamW):
    """AdamW, except that parameter groups marked `muon` take orthogonalised momentum steps.

    `torch.optim.Muon` takes only 2D weights, and always works in bfloat16, which is many times slower on most CPUs.
    """

    matrix_dtype = torch.float32

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in filter(lambda group: group.get("muon"), self.param_groups):
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
            for weights in by_shape.values():
                self._step_matrices(weights, group["lr"], group["weight_decay"])
        super().step()

    def _step_matrices(self, weights: list[torch.Tensor], learning_rate: float, weight_decay: float) -> None:
        gradients: list[Any] = [weight.grad for weight in weights]
        for weight in weights:
            weight.grad = None  # so that AdamW passes over it
            if not self.state[weight]:
                self.state[weight].update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
        momenta = [self.state[weight]["momentum"] for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)  # on a GPU, one launch for all the matrices
        updates = orthogonalise(
            torch.stack(torch._foreach_lerp(gradients, momenta, _MOMENTUM)).flatten(2), self.matrix_dtype
        )
        size = learning_rate * _ADAM_UPDATE_SIZE * max(updates.shape[1:]) ** 0.5
        torch._foreach_mul_(weights, 1 - learning_rate * weight_decay)
        torch._foreach_sub_(weights, updates.reshape(-1, *weights[0].shape).unbind(), alpha=size)


def make_optimizer(model: nn.Module, schedule: Schedule) -> torch.optim.Optimizer:
    """Group the parameters. Only the matrices inside the network decay, and only they can take Muon steps."""
    layers = [
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | nn.Conv2d) and not name.startswith("classifier")
    ]
    normalised = {
        module
        for parent in model.modules()
        if any(isinstance(child, nn.BatchNorm2d) for child in parent.children())
        for module in parent.modules()
    }
    matrices, known = (
        {"weight_decay": schedule.weight_decay, "muon": schedule.optimizer == "muon"},
        {id(x.weight) for x in layers},
    )
    groups = [
        {"params": [x.weight for x in layers if x not in normalised], **matrices},
        {"params": [x for x in model.parameters() if x.requires_grad and id(x) not in known], "weight_decay": 0.0},
    ]
    if faster := [x.weight for x in layers if x in normalised]:
        groups.append({"params": faster, "lr": _NORMALISED_RATE * schedule.learning_rate, **matrices})
    optimizer = Muon(groups, lr=schedule.learning_rate, betas=(0.9, 0.99), fused=True)
    optimizer.matrix_dtype = getattr(torch, schedule.precision)
    return optimizer


def make_scheduler(
    optimizer: torch.optim.Optimizer, schedule: Schedule, steps: int
) -> torch.optim.lr_scheduler.LRScheduler:
    """Rise linearly, hold, and fall linearly to zero at the end."""
    warmup, decay = (max(1.0, steps * fraction) for fraction in (schedule.warmup_fraction, schedule.decay_fraction))
    return torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warmup, 1, (steps - step) / decay)
    )
