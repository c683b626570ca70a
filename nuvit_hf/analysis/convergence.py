"""Whether a reconstruction's training has levelled off."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_FEWEST_STEPS = 100
_SHARE_OF_GAIN, _NEGLIGIBLE_NATS = 0.1, 0.1


def convergence(history: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    """Judge `Trainer`'s log by the second half of its validation loss, in nats per particle from the consensus's.

    A shorter stretch would always look level, because the learning rate falls to zero.

    Returns:
        "convergence": "converged", "improving", "overfitting" or "too_short"; and "late_gain_nats" and
        "late_gain_allowed_nats", how far the loss fell in the second half and how far it may move.
    """
    steps, losses = np.array([(x["step"], x["eval_loss"]) for x in history if "eval_loss" in x]).T
    halfway = float(np.interp(steps[-1] / 2, steps, losses))
    gain, allowed = halfway - float(losses[-1]), max(_SHARE_OF_GAIN * -float(losses[-1]), _NEGLIGIBLE_NATS)
    if steps[-1] < _FEWEST_STEPS:
        verdict = "too_short"
    elif losses[-1] - min(halfway, *losses[steps >= steps[-1] / 2]) > allowed:
        verdict = "overfitting"
    else:
        verdict = "improving" if gain > allowed else "converged"
    return {"convergence": verdict, "late_gain_nats": gain, "late_gain_allowed_nats": allowed}
