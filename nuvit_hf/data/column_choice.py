"""Which of a table's columns hold the labels and the groups."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nuvit_hf.data.examples import abbreviate
from nuvit_hf.io.columns import column_key
from nuvit_hf.io.errors import InputError

_GROUP_COLUMNS = ("subject", "patient", "fold")


class ColumnChoice(NamedTuple):
    """`label` and `group` must exist if given. The `usual_` ones, a run's own, are tried before the common names.

    A group column of "none" means that the rows are independent.
    """

    label: str | None = None
    group: str | None = None
    usual_label: str | None = None
    usual_group: str | None = None

    def find(self, available: Sequence[str], common_labels: Iterable[str], origin: str) -> tuple[str, str | None]:
        """Return the label column and any group column, as the table spells them. Letter case does not matter."""
        spellings = {column_key(name): name for name in available}

        def first(names: Iterable[str | None]) -> str | None:
            return next(filter(None, (spellings.get(column_key(name)) for name in names if name)), None)

        listing = f"Its columns are {abbreviate(available, 40)}."
        label = first([self.label] if self.label else [self.usual_label, *common_labels])
        if label is None:
            raise InputError(f"{origin} has no column {self.label or 'of labels'}. {listing} Use --label-column.")
        if (self.group or self.usual_group) == "none":
            return label, None
        group = first([self.group] if self.group else [self.usual_group, *_GROUP_COLUMNS])
        if self.group and group is None:
            raise InputError(f"{origin} has no column {self.group}. {listing} Name one of them with --group-by.")
        return label, None if group == label else group
