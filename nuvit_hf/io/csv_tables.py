"""Tables of results as CSV."""

from pathlib import Path

import pandas as pd
import pyarrow
from pyarrow import csv

from nuvit_hf.io.spreadsheet import as_text


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Write a table of any length. Users' names belong in categorical columns, which a spreadsheet will not run."""
    names = {name: column.map(as_text).astype(str) for name, column in table.select_dtypes("category").items()}
    csv.write_csv(pyarrow.Table.from_pandas(table.assign(**names), preserve_index=False), path)
