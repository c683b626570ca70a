"""What a column of labels asks for: one class, several at once, or a quantity."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NoReturn

import numpy as np

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.files import natural_order
from nuvit_hf.io.tables import canonical_number
from nuvit_hf.train.examples import Examples, TaskName
from nuvit_hf.train.splits import Splits

NO_LABELS = "[]"
_MOST_GRADES, _MOST_NUMBERED = 10, 20  # so many fractions, or whole numbers, are still classes
_MOSTLY = 0.9
_STRATA = 4
_SEPARATORS = r"\s*[;|,]\s*"
_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_GROUPED = re.compile(r"[-+]?\d{1,3}([ ,.'])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")  # with marks between its thousands
_ONE_COMMA = re.compile(r"[-+]?\d{1,3},\d{3}")
_CLASS_WORDS = {"class", "category", "fine", "coarse", "id", "code", "species", "diagnosis"}


def _number(cell: str) -> float:
    if _PLAIN.fullmatch(cell):
        return float(cell)
    grouped = _GROUPED.fullmatch(cell)
    return float(cell.replace(grouped[1], "").replace(",", ".")) if grouped else np.nan


def _numbers(cells: Sequence[str], is_guess: bool = False) -> np.ndarray:
    """Return `(n,)` values, less a unit that all have. Other text is NaN, as is "1,000" unless this `is_guess`."""
    parts = [re.fullmatch(r"(.*\d) ?(%|°|[^\W\d]+)", cell) for cell in cells]
    if len({part and part[2] for part in parts}) == 1:
        cells = [canonical_number(part[1]) if part else cell for part, cell in zip(parts, cells, strict=True)]
    return np.array([np.nan if _ONE_COMMA.fullmatch(cell) and not is_guess else _number(cell) for cell in cells])


def _items(cells: Collection[str], insisted: bool = False) -> list[list[str]]:
    """Split each cell into its labels, spelled as they most often are. If `insisted`, spaces may part them too."""
    bare = [cell.strip().strip("[]{}") for cell in cells]
    separators = _SEPARATORS if not insisted or any(re.search(_SEPARATORS, cell) for cell in bare) else r"\s+"
    if all(re.fullmatch(r"[\d.,; ]*", cell) for cell in bare) and (insisted or any(x.count(",") > 1 for x in bare)):
        separators = r"[.,; ]+"  # 1,2 has been respelled as a decimal number
    lists = [[name for x in re.split(separators, cell) if (name := x.strip("'\" "))] for cell in bare]
    spellings = {name.casefold(): name for name, _ in reversed(Counter(x for own in lists for x in own).most_common())}
    return [[spellings[name.casefold()] for name in own] for own in lists]


def are_lists(cells: Collection[str]) -> bool:
    """Tell whether distinct cells are plainly lists. "tench, Tinca tinca" is one name, whose parts do not recur."""
    filled = [cell for cell in cells if cell]
    if filled and all(re.fullmatch(r"\[.*\]|\{.*\}", cell) for cell in filled):
        return True
    if np.isfinite(_numbers(filled, is_guess=True)).all():
        return False
    lists = _items(filled)
    counts, listed = Counter(x for own in lists for x in own), {x for own in lists if len(own) > 1 for x in own}
    return len({len(own) for own in lists}) > 1 and sum(counts[x] > 1 for x in listed) > len(listed) / 2


def plain_task(examples: Examples) -> TaskName:
    """Return the task that the labels plainly ask for. Folders' names and a `ClassLabel` are always classes."""
    if not examples.label_column:
        return "classification"
    counts = np.bincount(examples.labels, minlength=len(examples.classes))
    cells, counts = np.array(examples.classes)[counts > 0].tolist(), counts[counts > 0]
    if are_lists(cells):
        return "multi_label"
    values = _numbers(cells, is_guess=True)
    if counts[np.isfinite(values)].sum() < _MOSTLY * counts.sum():
        return "classification"
    values, words = values[np.isfinite(values)], set(re.findall("[a-z]+", examples.label_column.lower()))
    is_whole, is_even = not (values % 1).any(), counts.min() >= max(5, counts.max() / 2)
    if len(values) <= (_MOST_NUMBERED if is_whole else _MOST_GRADES) or words & _CLASS_WORDS:
        return "classification"
    if not words & {"label", "labels", "target"}:
        return "regression"
    is_numbering = is_whole and values.min() in (0, 1) and np.ptp(values) < len(values) and np.median(counts) >= 3
    return "classification" if is_numbering or (is_whole and is_even) else "regression"


def with_task(splits: Splits, task: TaskName | None, data: object) -> Splits:
    """Give the examples the targets of a task. By default, the first split's labels decide on it."""
    first = splits.get("train") or next(iter(splits.values()))
    task = task or plain_task(first)
    if task == "classification":
        return splits
    if task == "regression":
        return {name: _as_quantities(examples, data) for name, examples in splits.items()}
    cells = sorted({x.classes[label] for x in splits.values() for label in np.unique(x.labels)})
    lists = dict(zip(cells, _items(cells, insisted=not are_lists(cells)), strict=True))
    names = tuple(sorted({name for own in lists.values() for name in own}, key=natural_order))
    if not names:
        raise InputError(f"{data}: every list of labels is empty. Name another column with --label-column.")
    return {split: _as_lists(examples, lists, names) for split, examples in splits.items()}


def _as_quantities(examples: Examples, data: object) -> Examples:
    name, values = examples.label_column or "value", _numbers(examples.classes)[examples.labels]
    if (wrong := ~(np.abs(values) < 1e18)).any():
        _refuse(examples, int(wrong.argmax()), name, data)
    edges = np.unique(np.quantile(values, np.arange(1, _STRATA) / _STRATA))
    strata = np.unique(np.searchsorted(edges, values), return_inverse=True)[1]
    return replace(examples, labels=strata, classes=(name,), task="regression", targets=values[:, None])


def _refuse(examples: Examples, place: int, name: str, data: object) -> NoReturn:
    row, cell = examples.source.references(examples.rows[[place]], True)[0], examples.classes[examples.labels[place]]
    raise InputError(
        f"{data}, {row}: {name} is {cell!r}, which is not a plain number such as 1250 or 1.25. Correct it, "
        "drop the row, or give --task classification."
    )


def _as_lists(examples: Examples, lists: dict[str, list[str]], names: tuple[str, ...]) -> Examples:
    places, table = {name: n for n, name in enumerate(names)}, np.zeros((len(examples.classes), len(names)), np.float32)
    for row, cell in zip(table, examples.classes, strict=True):
        row[[places[name] for name in lists.get(cell, [])]] = 1
    targets = table[examples.labels]
    rarest = (targets / targets.sum(0).clip(1)).argmax(1)
    return replace(examples, labels=rarest, classes=names, task="multi_label", targets=targets)
