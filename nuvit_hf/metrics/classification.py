"""Scores of a classifier."""

from typing import Any

import datasets
import evaluate
import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import cohen_kappa_score, f1_score, recall_score


def top_classes(scores: NDArray[np.floating], count: int = 5) -> NDArray[np.int64]:
    """Return the `(N, count)` best classes, best first, from `(N, classes)` logits or probabilities."""
    return np.argsort(-scores, axis=1, kind="stable")[:, :count]


class ClassificationScores(evaluate.Metric):
    """Takes `predictions`, each example's classes from best to worst, and `references`, its true class."""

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

    def _compute(self, predictions: Any, references: Any) -> dict[str, float]:
        ranked, truth = np.array(predictions[:]), np.array(references[:])
        best, present = ranked[:, 0], np.unique(truth)
        return {
            "accuracy": float((best == truth).mean()),
            "top5_accuracy": float((ranked[:, :5] == truth[:, None]).any(1).mean()),
            "balanced_accuracy": float(recall_score(truth, best, labels=present, average="macro")),
            "macro_f1": float(f1_score(truth, best, labels=present, average="macro")),
            # With one class in the truth, no agreement is above chance.
            "kappa": float(cohen_kappa_score(truth, best)) if len(present) > 1 else 0.0,
        }


def score_logits(logits: NDArray[np.floating], labels: NDArray[np.integer]) -> dict[str, float]:
    """Score `(N, classes)` logits against `(N,)` class numbers."""
    return ClassificationScores().compute(predictions=top_classes(logits), references=labels)
