"""The scores as `evaluate.Metric`s, for users' own loops. No command imports this: `evaluate` takes seconds to load."""

from collections.abc import Sequence
from typing import Any

import datasets
import numpy as np
import torch

from nuvit_hf.io.errors import InputError, needs_extra
from nuvit_hf.metrics.classification import Integers, score_rankings, top_classes

with needs_extra("metrics"):
    import evaluate


def _rankings(predictions: Any) -> Integers:
    """Return `(N, k)` best classes from `(N,)` classes, `(N, k)` integer rankings or `(N, classes)` float scores."""
    values = predictions.detach().cpu() if torch.is_tensor(predictions) else torch.tensor(np.asarray(predictions))
    if values.ndim == 2 and values.shape[1] > 1 and values.is_floating_point() and not values.isnan().any():
        return top_classes(values.double().numpy())
    ranked = values[:, None] if values.ndim == 1 else values
    if ranked.ndim != 2 or (ranked != ranked.long()).any() or (ranked.long().sort().values.diff() == 0).any():
        raise InputError(
            f"The predictions, of shape {tuple(values.shape)} and type {values.dtype}, are not classes. For each "
            "example give one class number, distinct integer classes from best to worst, or a float for every class."
        )
    return ranked.long().numpy()


class ClassificationScores(evaluate.Metric):
    """Takes `predictions`, `references`, which are the true classes, and optionally `sample_weight`.

    A prediction is a class number, as for evaluate's accuracy; integer classes from best to worst; or a float for every
    class, such as logits. With `classes`, the names of ordered grades, it adds the quadratic weighted kappa.
    """

    def __init__(self) -> None:
        super().__init__(keep_in_memory=True)

    def _info(self) -> evaluate.MetricInfo:
        number = datasets.Value("int64")
        return evaluate.MetricInfo(
            description="Top-1 and top-5 accuracy, balanced accuracy, macro F1 and Cohen's kappa.",
            citation="",
            inputs_description="predictions: classes, rankings or logits. references: the true classes.",
            features=datasets.Features(predictions=datasets.List(number), references=number),
        )

    def add_batch(self, *, predictions: Any = None, references: Any = None) -> None:
        """Add several examples."""
        super().add_batch(predictions=_rankings(predictions).tolist(), references=references)

    def add(self, *, prediction: Any = None, reference: Any = None, **plurals: Any) -> None:
        """Add one example. As in evaluate, `predictions` and `references` name the same arguments."""
        prediction, reference = plurals.get("predictions", prediction), plurals.get("references", reference)
        batch = prediction[None] if torch.is_tensor(prediction) else [prediction]
        self.add_batch(predictions=batch, references=[int(reference)])

    def _compute(
        self, predictions: Any, references: Any, classes: Sequence[str] = (), sample_weight: Any = None
    ) -> dict[str, float]:
        ranked, labels = np.array(predictions[:]), np.array(references[:])
        lowest = min(ranked.min(), labels.min(), 0)  # classes may be -1 and 1
        weights = None if sample_weight is None else np.asarray(sample_weight, float)
        return score_rankings(ranked - lowest, labels - lowest, classes, weights)
