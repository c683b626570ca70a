"""Scores of a classifier, and their uncertainty."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nuvit_hf.metrics.resampling import Scorer

Integers = NDArray[np.integer]
RANKED = 6  # classes to keep of a ranking: five for the top-5, and one to show that there are more
_GRADE_WORDS = (
    "none|no|non|normal|healthy|control|absent",
    "very ?mild|minimal|questionable",
    "mild|low|early",
    "moderate|medium|intermediate",
    "severe|high|late|advanced",
    "very ?severe|proliferative",
)
_ROMAN = ("0", "i", "ii", "iii", "iv", "v")
_MOST_GRADES = 10
_MOST_BARE_GRADES = 6  # more classes with only whole numbers for names are digits, or simply numbered


def grade_ranks(classes: Sequence[str]) -> Integers | None:
    """Return each class's place in their order, if they are 3 to 10 grades: numbers, or words such as "mild"."""

    def number(name: str) -> float | None:
        found = re.fullmatch(r"(?:(?:grade|stage|level|score|cdr|who) ?)*(-?\d+(?:\.\d+)?|[iv]+)(?: .*)?", name)
        if found is None or (found[1].isalpha() and found[1] not in _ROMAN):
            return None
        return _ROMAN.index(found[1]) if found[1].isalpha() else float(found[1])

    def word(name: str) -> float | None:
        return next((n for n, words in enumerate(_GRADE_WORDS) if re.match(rf"({words})( |$|dement)", name)), None)

    if len(classes) > _MOST_BARE_GRADES and all(name.isdecimal() for name in classes):
        return None
    names = [re.sub(r"[\s_]+|(?<=\w)-", " ", name.lower()) for name in classes]
    for grade in (number, word):
        values: list[Any] = [grade(name) for name in names]
        if 3 <= len(set(values)) == len(values) <= _MOST_GRADES and None not in values:
            return np.argsort(values).argsort()
    return None


def top_classes(scores: NDArray[np.floating], count: int = RANKED) -> NDArray[np.int64]:
    """Return the `(N, count)` best classes, best first, from `(N, classes)` logits or probabilities."""
    return np.argsort(-scores, axis=1, kind="stable")[:, :count].copy()


def _scored_places(ranked: Integers, labels: Integers, classes: Sequence[str]) -> Integers:
    """Keep each example's best five classes if a top-5 can be wrong, and otherwise its best one."""
    count = max(len(classes), ranked.max() + 1, labels.max() + 1)
    return ranked[:, : 5 if count > 5 and ranked.shape[1] >= 5 else 1]


def _scores(ranked: Integers, truth: Integers, ranks: Integers | None, weights: NDArray[Any]) -> dict[str, float]:
    """Score examples that each count `weights` times. scikit-learn would be too slow to repeat a thousand times."""
    best, weights = ranked[:, 0], weights / weights.sum()
    count = max(best.max(), truth.max()) + 1
    true, answered = np.bincount(truth, weights, count), np.bincount(best, weights, count)
    hits, present, chance = np.bincount(truth, weights * (best == truth), count), true > 0, true @ answered
    varied = present.sum() > 1  # with one class in the truth, no agreement is above chance
    scores = {
        "accuracy": hits.sum(),
        **({"top5_accuracy": weights @ (ranked == truth[:, None]).any(1)} if ranked.shape[1] == 5 else {}),
        "balanced_accuracy": (hits[present] / true[present]).mean(),
        "macro_f1": (2 * hits[present] / (true + answered)[present]).mean(),
        "kappa": (hits.sum() - chance) / (1 - chance) if varied else 0,
    }
    if ranks is not None:
        costs = (ranks[:count, None] - ranks[:count]) ** 2
        scores["quadratic_kappa"] = 1 - weights @ costs[truth, best] / (true @ costs @ answered) if varied else 0
    return {name: round(float(value), 12) for name, value in scores.items()}


def ranking_scores(ranked: Integers, labels: Integers, classes: Sequence[str]) -> Scorer:
    """Return `score_rankings` as a function of the weights."""
    return partial(_scores, _scored_places(ranked, labels, classes), labels, grade_ranks(classes))


def score_rankings(
    ranked: Integers, labels: Integers, classes: Sequence[str] = (), weights: NDArray[Any] | None = None
) -> dict[str, float]:
    """Score each example's `(N, k)` best classes, best first. Each example counts by any `(N,)` weights.

    More than five classes add the top-5 accuracy, and names of ordered grades the quadratic kappa.
    """
    return ranking_scores(ranked, labels, classes)(np.ones(len(labels)) if weights is None else weights)


def score_logits(logits: NDArray[np.floating], labels: Integers, classes: Sequence[str] = ()) -> dict[str, float]:
    """Score `(N, classes)` logits against `(N,)` class numbers."""
    return score_rankings(top_classes(logits), labels, classes)
