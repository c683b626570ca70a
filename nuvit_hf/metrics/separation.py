"""How well logits tell each pair of classes apart, and whether a change to the images or the model spoils that.

A pair's separation is the gap between its classes' means of the difference of their two logits, over that
difference's spread. A model that favours one class has the same separation as one that does not, and a model that has
only begun to learn already shows it.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_MOST_CLASSES, _FEWEST_EXAMPLES = 200, 3
_LEARNED = 2.0  # standard errors


class Separations(NamedTuple):
    """For the `(K, K)` pairs of the commonest classes.

    Attributes:
        margins: `(N, K)` each example's own logit less each class's, in units of that pair's spread.
        members: `(K, N)` weights that average over each class's examples.
    """

    margins: NDArray[np.float64]
    members: NDArray[np.float64]

    @classmethod
    def of(cls, logits: NDArray[np.float32], labels: NDArray[np.int64]) -> "Separations":
        """Measure `(N, classes)` logits against `(N,)` labels. Classes with next to no examples are left out."""
        counts = np.bincount(labels)
        classes = np.argsort(-counts, kind="stable")[: min(_MOST_CLASSES, (counts >= _FEWEST_EXAMPLES).sum())]
        rows = np.flatnonzero(np.isin(labels, classes))
        is_member = classes[:, None] == labels[rows]
        margins = (logits[rows, labels[rows]][:, None] - logits[rows][:, classes]).astype(np.float64)
        members = is_member / counts[classes, None]
        variances = members @ margins**2 - (members @ margins) ** 2
        spreads = np.sqrt(np.maximum(variances + variances.T, 1e-12))
        return cls(margins / (is_member.T @ spreads), members)

    def _over_pairs(self, values: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return each pair's sum of its two classes' means of `(N, K)` values, and that sum's standard error."""
        means, counts = self.members @ values, (self.members > 0).sum(1, keepdims=True)
        errors = np.maximum(self.members @ values**2 - means**2, 0) / (counts - 1)
        pairs = np.triu_indices(len(means), 1)
        return (means + means.T)[pairs], np.sqrt(errors + errors.T)[pairs]

    @property
    def values(self) -> NDArray[np.float64]:
        """Each pair's separation. At 1, a pair is ordered rightly about five times in six."""
        return self._over_pairs(self.margins)[0]

    @property
    def learned_share(self) -> float:
        """The share of the pairs that are told apart beyond chance."""
        values, errors = self._over_pairs(self.margins)
        return float(np.mean(values > _LEARNED * errors)) if len(values) else 0.0

    def spoiled_in(self, other: "Separations", kept: float, enough: float = math.inf) -> bool:
        """Tell whether, on the same examples, `other` surely keeps less than this share of some pair's separation.

        A separation of `enough` is never spoiled. The more pairs there are, the surer a loss must be.
        """
        losses, errors = self._over_pairs(self.margins - other.margins)
        sure = 1.5 + math.sqrt(2 * math.log(max(1, len(losses))))
        return bool(((other.values < np.minimum(kept * self.values, enough)) & (losses > sure * errors)).any())
