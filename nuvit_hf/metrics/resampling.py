"""Scores of quantities and of rankings, for examples with weights, and the intervals of any such score."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Scorer = Callable[[NDArray[np.floating]], dict[str, float]]  # from `(N,)` weights of the examples to scores
FEWEST_GROUPS = 5  # that are worth resampling
_RESAMPLES = 1000
_RESAMPLED_VALUES = 2 * 10**7  # past this in all, as few as a tenth of the resamples are drawn


def bootstrap(score: Scorer, groups: NDArray[Any], values_each: int = 1) -> dict[str, list[float]]:
    """Return each score's 95% percentile interval, by resampling the `(N,)` groups whole."""
    (names, members), rng = np.unique(groups, return_inverse=True), np.random.default_rng(0)
    count = int(np.clip(_RESAMPLED_VALUES / len(groups) / values_each, _RESAMPLES / 10, _RESAMPLES))
    drawn = (np.bincount(rng.integers(len(names), size=len(names)), minlength=len(names)) for _ in range(count))
    samples = [score(counts[members].astype(float)) for counts in drawn]
    scores = dict.fromkeys(name for sample in samples for name in sample)
    return {name: np.percentile([x[name] for x in samples if name in x], [2.5, 97.5]).tolist() for name in scores}


def regression_scorer(predicted: NDArray[np.floating], true: NDArray[np.floating]) -> Scorer:
    """Score `(N,)` values by "mae" and "rmse", in their own unit, and by "r2" unless the truth is constant."""
    errors = predicted - true

    def score(weights: NDArray[np.floating]) -> dict[str, float]:
        mae, square, mean = (float(np.average(x, weights=weights)) for x in (np.abs(errors), errors**2, true))
        has_spread = np.ptp(true[weights > 0]) > 0
        explained = {"r2": 1 - square / float(np.average((true - mean) ** 2, weights=weights))} if has_spread else {}
        return {"mae": mae, "rmse": square**0.5, **explained}

    return score


def ranking_scorer(scores: NDArray[np.floating], present: NDArray[np.bool_]) -> Scorer:
    """Score `(N, C)` scores by "roc_auc" and "average_precision": means over the classes that some examples lack.

    The values are scikit-learn's. Sorting only once makes them quick enough to resample.
    """
    order = np.argsort(-scores.T, 1)
    ranked, hits = np.take_along_axis(-scores.T, order, 1), np.take_along_axis(present.T, order, 1)
    classes, places = np.nonzero(hits)
    above, through = (
        np.concatenate([np.searchsorted(row, row[own], side) for row, own in zip(ranked, hits, strict=True)])
        for side in ("left", "right")
    )

    def score(weights: NDArray[np.floating]) -> dict[str, float]:
        sorted_weights = weights[order]
        seen, found = (np.pad(x.cumsum(1), ((0, 0), (1, 0))) for x in (sorted_weights, sorted_weights * hits))
        positives, negatives, own = found[:, -1], seen[:, -1] - found[:, -1], sorted_weights[classes, places]
        if not (usable := (positives > 0) & (negatives > 0)).any():
            return {}
        outranking = sum(seen[classes, x] - found[classes, x] for x in (above, through)) / 2
        precisions = found[classes, through] / seen[classes, through].clip(1e-12)
        lost, gained = (
            np.bincount(classes, own * x, len(order))[usable] / positives[usable] for x in (outranking, precisions)
        )
        return {"roc_auc": float(1 - (lost / negatives[usable]).mean()), "average_precision": float(gained.mean())}

    return score


def multi_label_scorer(answered: NDArray[np.bool_], present: NDArray[np.bool_]) -> Scorer:
    """Score `(N, C)` answers. "accuracy" is the share of examples whose whole list is right."""
    hits, either, is_right = 2.0 * (answered & present), 1.0 * answered + present, (answered == present).all(1)

    def score(weights: NDArray[np.floating]) -> dict[str, float]:
        found, possible = weights @ hits, weights @ either
        each = found[possible > 0] / possible[possible > 0]
        f1 = {"macro_f1": float(each.mean()), "micro_f1": float(found.sum() / possible.sum())} if len(each) else {}
        return {"accuracy": float(np.average(is_right, weights=weights)), **f1}

    return score
