import os
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nuvit_hf.io import InputError
from nuvit_hf.io.indices import read_indices

ROWS = [0, 3, 1200]
MASK = np.isin(np.arange(2000), ROWS)


@pytest.mark.parametrize(
    "text",
    [
        "1200\n0\n3\n3",
        "\ufeff0\r\n3\r\n1200\r\n\r\n",
        "0, 3, 1200\n",
        "[   0    3\n 1200]",
        '# chosen\nCluster 2 of 10;;\n"index";;\n"0";;\n;;\n3;; # the best\n1200;;\n',
        'index,note\n0,"7, or so"\n3,\n1200,good\n',
        "0.000000000000000000e+00\n3.0\n1.2e+03\n",
        '"","x"\n"1",0\n"2",3\n"3",1200\n',
        "[np.int64(0), np.int64(3), np.int64(1200)]",
        "\n".join(map(str, MASK)),
        "\n".join(map(str, MASK.astype(int))),
    ],
    ids=range(11),
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_text_as_people_write_it(tmp_path, text, encoding):
    text = text if encoding == "utf-8" else "\ufeff" + text.removeprefix("\ufeff")
    (tmp_path / "rows.txt").write_bytes(text.encode(encoding))
    assert read_indices(tmp_path / "rows.txt", 2000).tolist() == ROWS


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
@pytest.mark.parametrize(
    ("saved", "with_index"),
    [
        (pd.Series(ROWS), True),
        (pd.Series(ROWS), False),
        (pd.Series(MASK), True),
        (pd.Series(MASK), False),
        (pd.Series(ROWS, name="particle"), False),
        (pd.DataFrame({"score": 0.5, "Index": ROWS}), True),
    ],
)
def test_what_pandas_writes(tmp_path, saved, with_index, suffix):
    (saved.to_csv if suffix == "csv" else saved.to_excel)(tmp_path / f"rows.{suffix}", index=with_index)
    assert read_indices(tmp_path / f"rows.{suffix}", 2000).tolist() == ROWS


@pytest.mark.parametrize("content", [np.array(ROWS), ROWS, set(ROWS), list(np.array(ROWS)), np.where(MASK), MASK])
@pytest.mark.parametrize("protocol", [4, 5])
def test_pickles(tmp_path, content, protocol):
    (tmp_path / "ind.pkl").write_bytes(pickle.dumps(content, protocol))
    assert read_indices(tmp_path / "ind.pkl", 2000).tolist() == ROWS


@pytest.mark.parametrize("content", [np.array(ROWS, ">u2"), np.array(ROWS, float), np.argwhere(MASK), MASK])
def test_npy_files(tmp_path, content):
    np.save(tmp_path / "rows.npy", content)
    found = read_indices(str(tmp_path / "rows.npy"), 2000)
    assert found.tolist() == ROWS and found.dtype == np.int64


@given(st.lists(st.integers(0, 99), min_size=1, max_size=20))
def test_any_list_comes_back_sorted_and_distinct(rows):
    assert read_indices(rows, 100).tolist() == sorted(set(rows))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([1, 100], "count from 1, subtract 1"),
        ([0, 250], "index 250.*0 to 99"),
        ([-1], "holds -1"),
        ([1.5], "holds 1.5"),
        ([np.nan], "holds nan"),
        ([], "no particles"),
        (np.zeros(100, bool), "no particles"),
        (np.ones(99, bool), "mask of 99 rows"),
        (np.arange(100) % 5 + 1, "looks like labels"),
        (np.zeros((4, 2)), r"shape \(4, 2\)"),
        ("missing.txt", "no such file"),
    ],
)
def test_bad_indices(source, message):
    with pytest.raises(InputError, match=message):
        read_indices(source, 100)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("table.csv", b"a,b\n0,5\n1,7\n", "row 2: '0,5' has 2 values"),
        ("pandas.csv", b"0\n3\n7\n9\n", "row 1 is ambiguous"),
        ("gap.csv", b"index,note\n3,good\n,bad\n", "row 3: a cell is empty"),
        ("quoted.csv", b'index,note\n"1,200",good\n', "row 2: '1,200' is not a number"),
        ("grouped.txt", b"7\n1,200\n", "row 2.*thousands"),
        ("range.txt", b"1-5\n7\n", "row 1: '1-5' is not a number"),
        ("empty.txt", b"", "no particles"),
        ("text.npy", b"1\n2\n3\n4\n5\n", "cannot be read as a NumPy array"),
        ("poses.pkl", pickle.dumps((np.eye(3), np.eye(3))), "other than one array"),
        ("code.pkl", pickle.dumps(os.getcwd), "could run code"),
    ],
)
def test_bad_files_are_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_indices(tmp_path / name, 2000)
