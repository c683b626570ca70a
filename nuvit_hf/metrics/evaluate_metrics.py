"""The scores as `evaluate.Metric`s, for users' own loops. No command imports this: `evaluate` takes seconds to load."""

from collections.abc import Sequence
from typing import Any

import datasets
import evaluate
import numpy as np

from nuvit_hf.metrics.classification import score_rankings


class ClassificationScores(evaluate.Metric):
    """Takes `predictions`, each example's classes from best to worst, and `references`, its true class.

    With `classes`, the names of ordered grades, it adds the quadratic weighted kappa.
    """

    def __init__(self) -> None:
        super().__init__(keep_in_memory=True)

    def _info(self) -> evaluate.MetricInfo:
        number = datasets.Value("int64")
        return evaluate.MetricInfo(
            description="Top-1 and top-5 accuracy, balanced accuracy, macro F1 and Cohen's kappa.",
            citation="",
            inputs_description="predictions: each example's classes, best first. references: its true class.",
            features=datasets.Features(predictions=datasets.List(number), references=number),
        )

    def _compute(self, predictions: Any, references: Any, classes: Sequence[str] = ()) -> dict[str, float]:
        return score_rankings(np.array(predictions[:]), np.array(references[:]), classes)
