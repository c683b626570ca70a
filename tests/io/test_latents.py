import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nuvit_hf.io import InputError
from nuvit_hf.io.latents import read_latents

SPELLINGS = [(" ", "."), ("\t", "."), (",", "."), (", ", "."), (";", "."), (";", ","), ("\t", ","), (" ", ",")]


@given(
    shape=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    spelling=st.sampled_from(SPELLINGS),
    top=st.sampled_from(["", "a,b\n", "# 2 states\n", "Latents for figure 3\n\nz 1;z 2\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    newline=st.sampled_from(["\n", "\r\n"]),
)
def test_latents_as_people_save_them(tmp_path_factory, shape, spelling, top, encoding, newline):
    latents, path = np.random.default_rng(0).normal(size=shape).round(3), tmp_path_factory.mktemp("z") / "z.csv"
    rows = [spelling[0].join(f"{x:.3f}".replace(".", spelling[1]) for x in row) for row in latents]
    path.write_text(top + "\n".join(rows) + "\n\n", encoding, newline=newline)
    np.testing.assert_allclose(read_latents(path, shape[1]), latents, atol=1e-6)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1 2\n3\n", "row 2: '3' has 1 values"),
        ("z1,z2\n0.5,1\n,3\n", "row 3: a cell is empty"),
        ("z1,z2,z3\n0.5,1,2\n", "rows of 2"),
        ("1,2,3\n", "rows of 2"),
        ("1 x\n", "'x'"),
        ("n/a,0.5\n1,2\n", "n/a"),
        ("0,1\n0.5,2\n", "heading"),
        ("0 1\n0.5 2\n", "heading"),
        ("#REF!,0.5\n1,2\n", "REF"),
        ("nan 1\n", "row 1"),
        ("", "shape"),
    ],
)
def test_bad_latents_name_their_cause(tmp_path, text, cause):
    (tmp_path / "z.txt").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_latents(tmp_path / "z.txt", 2)


@pytest.mark.parametrize("text", ["cluster;z2;Z1\nbig;-1,5;0,25\n", "#0 1\n0.25 -1.5  # open\n"])
def test_a_heading_says_which_columns_to_read_and_is_no_latent(tmp_path, text):
    (tmp_path / "z.csv").write_text(text)
    assert read_latents(tmp_path / "z.csv", 2).tolist() == [[0.25, -1.5]]


def test_what_cryodrgn_and_pandas_write(tmp_path):
    latents = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
    (tmp_path / "z.pkl").write_bytes(pickle.dumps(latents))
    pd.DataFrame(latents).to_csv(tmp_path / "z.csv")
    pd.DataFrame(latents, columns=["z1", "z2", "z3"]).to_excel(tmp_path / "z.xlsx")
    for name in "z.pkl", "z.csv", "z.xlsx":
        np.testing.assert_allclose(read_latents(tmp_path / name, 3), latents, atol=1e-6)


def test_a_typeset_minus_sign_in_a_short_file(tmp_path):
    (tmp_path / "z.csv").write_text("z1,z2\n0.5,1.25\n−1.5,2.5\n3.25,0.75\n", "utf-8")
    assert read_latents(tmp_path / "z.csv", 2)[1, 0] == -1.5
