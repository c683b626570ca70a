"""A model's answers on labelled examples: their scores, what guessing would score, and their calibration."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from nuvit_hf.classify.inference import Keep, scores_of
from nuvit_hf.metrics.classification import RANKED, ranking_scores
from nuvit_hf.metrics.resampling import (
    FEWEST_GROUPS,
    Scorer,
    bootstrap,
    multi_label_scorer,
    ranking_scorer,
    regression_scorer,
)
from nuvit_hf.models.configuration_nuvit import NUViTConfig
from nuvit_hf.models.modeling_nuvit import NUViTForImageClassification
from nuvit_hf.train.examples import Examples

# `(N,)` records: the "ranked" best classes, the best one's "confidence", and the "scores" of all classes. Those are
# probabilities, or a regression's value. If there would be too many, a classifier's are left out.
Outputs = NDArray[np.void]
MOST_SCORES = 5 * 10**6
_MOST_RESAMPLED = 2 * 10**6
_TEMPERATURES = (0.05, 20.0)


def outputs_of(config: NUViTConfig, count: int) -> Keep:
    """Keep the `Outputs` of `count` examples."""
    is_exclusive = config.problem_type in (None, "single_label_classification")
    width = 0 if is_exclusive and count * config.num_labels > MOST_SCORES else config.num_labels

    def keep(logits: torch.Tensor) -> Outputs:
        scores, best = scores_of(logits, config).numpy(force=True), logits.topk(min(RANKED, logits.shape[1])).indices
        fields = [("ranked", np.int64, best.shape[1:]), ("confidence", np.float32), ("scores", np.float32, (width,))]
        outputs = np.empty(len(best), fields)
        outputs["ranked"], outputs["confidence"], outputs["scores"] = (
            best.numpy(force=True),
            scores.max(1),
            scores[:, :width],
        )
        return outputs

    return keep


def presence(examples: Examples) -> NDArray[np.bool_]:
    """Return the `(N, classes)` truth of examples with one class or several."""
    if examples.targets is None:
        return examples.labels[:, None] == np.arange(len(examples.classes))
    return examples.targets > 0


def _scorer(examples: Examples, outputs: Outputs, most_scores: int = MOST_SCORES) -> Scorer:
    scores = outputs["scores"]
    if examples.task == "regression":
        return regression_scorer(scores[:, 0], np.asarray(examples.targets)[:, 0])
    if examples.task == "multi_label":
        parts = [multi_label_scorer(scores > 0.5, presence(examples))]
    else:
        parts = [ranking_scores(outputs["ranked"], examples.labels, examples.grade_names)]
    if 0 < scores.size <= most_scores:  # of two classes, the second counts as the positive one
        own = slice(int(examples.task == "classification" and scores.shape[1] == 2), None)
        parts.append(ranking_scorer(scores[:, own], presence(examples)[:, own]))
    return lambda weights: {name: value for part in parts for name, value in part(weights).items()}


def score(examples: Examples, outputs: Outputs) -> dict[str, float]:
    """Return the scores of the examples' task."""
    return _scorer(examples, outputs)(np.ones(len(examples)))


def intervals(examples: Examples, outputs: Outputs) -> dict[str, Any]:
    """Return the "scores"' 95% intervals. The "groups" are resampled if there are enough, or else the examples."""
    count = None if examples.groups is None else len(np.unique(examples.groups))
    groups = np.arange(len(examples)) if examples.groups is None or (count or 0) < FEWEST_GROUPS else examples.groups
    ends = bootstrap(_scorer(examples, outputs, _MOST_RESAMPLED), groups, len(examples.classes))
    if ends.get("accuracy") == [1, 1]:  # resampling sees no doubt in a flawless score; Clopper and Pearson's bound does
        ends["accuracy"] = [0.025 ** (1 / len(np.unique(groups))), 1.0]
    return {"groups": count, "scores": {name: x for name, x in ends.items() if x != [1, 1]}}


def over_folds(scores: Sequence[dict[str, float]]) -> tuple[dict[str, float], dict[str, list[float]]]:
    """Return the mean of each score that all the folds have, and Student's 95% interval of that mean."""
    from scipy.stats import t

    columns = {name: np.array([x[name] for x in scores]) for name in scores[0] if all(name in x for x in scores)}
    reach = float(t.ppf(0.975, len(scores) - 1)) / math.sqrt(len(scores)) * np.array([-1, 1])
    bounds = {"mae": (0, None), "rmse": (0, None), "r2": (None, 1), "kappa": (-1, 1), "quadratic_kappa": (-1, 1)}
    ends = {name: (x.mean() + reach * x.std(ddof=1)).clip(*bounds.get(name, (0, 1))) for name, x in columns.items()}
    return {name: float(x.mean()) for name, x in columns.items()}, {name: x.tolist() for name, x in ends.items()}


def baseline(train: Examples, examples: Examples) -> dict[str, float]:
    """Return the main score of always giving the training split's usual answer."""
    if train.targets is None or examples.targets is None:
        return {"accuracy": float((examples.labels == np.bincount(train.labels).argmax()).mean())}
    if train.task == "regression":
        return {"mae": float(np.abs(examples.targets - np.median(train.targets)).mean())}
    lists, counts = np.unique(train.targets, axis=0, return_counts=True)
    return {"accuracy": float((examples.targets == lists[counts.argmax()]).all(1).mean())}


class Readout(NamedTuple):
    """From the outputs that a model was trained to give, to those that its users get: `scale · output + offset`."""

    scale: float = 1.0
    offset: float = 0.0

    @classmethod
    def of_quantities(cls, examples: Examples) -> "Readout":
        """Return the spread and mean of a regression's targets, which it learns in standard deviations."""
        if examples.task != "regression" or examples.targets is None:
            return cls()
        return cls(float(examples.targets.std()), float(examples.targets.mean()))

    @classmethod
    def calibrating(cls, logits: NDArray[np.float32], examples: Examples) -> "Readout":
        """Return the temperature scaling that suits the `(N, classes)` logits of unseen examples best.

        As in Platt's method, each label is doubted by 1 / (N + 2), so that a flawless split gives no certainty.
        """
        values, doubt = torch.tensor(logits), 1 / (len(logits) + 2)

        def loss(log_temperature: float) -> float:
            scaled = values / math.exp(log_temperature)
            if examples.targets is None:
                return float(cross_entropy(scaled, torch.tensor(examples.labels), label_smoothing=2 * doubt))
            return float(
                binary_cross_entropy_with_logits(scaled, torch.tensor(examples.targets).clamp(doubt, 1 - doubt))
            )

        best = minimize_scalar(loss, bounds=np.log(_TEMPERATURES), method="bounded", options={"xatol": 1e-3})
        return cls(math.exp(-round(best.x, 2)))

    @contextmanager
    def applied(self, model: NUViTForImageClassification) -> Iterator[None]:
        """Put it into the model's last layer for a while, so that any program that loads the weights has it."""
        head = model.classifier
        trained = {name: values.clone() for name, values in head.state_dict().items()}
        head.load_state_dict(
            {"weight": self.scale * trained["weight"], "bias": self.scale * trained["bias"] + self.offset}
        )
        try:
            yield
        finally:
            head.load_state_dict(trained)
