import csv
import io
import logging

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mri_files import write_oasis

from nuvit_hf.io import InputError
from nuvit_hf.io.scans.oasis import holds_oasis, read_oasis
from nuvit_hf.io.tables import canonical_number, read_table

HEADER = ["File Name", "Label", "subject"]
ROWS = [["scans/müller 1.nii", "0,5", "007"], ['a;b, "c".nii', "NA", ""]]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]


def write_text(path, rows, separator=",", encoding="utf-8", end="\r\n", above=""):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=end).writerows(rows)
    path.write_bytes((above + text.getvalue()).encode(encoding))
    return path


def write_book(path, **sheets):
    book = openpyxl.Workbook(write_only=True)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(("separator", "end"), [(",", "\n"), (";", "\r\n"), ("\t", "\r")])
def test_text_as_excel_saves_it_gives_the_clean_table_with_the_editors_row_numbers(tmp_path, separator, end, encoding):
    rows = [["Scan"], [], ["", *HEADER, ""], ["", *ROWS[0], "a note"], [""] * 5, ["", *ROWS[1]]]
    table = read_table(write_text(tmp_path / "t.csv", rows, separator, encoding, end, above=f"sep={separator}{end}"))
    assert (list(table.columns), table.to_numpy().tolist(), list(table.index)) == (HEADER, ROWS, [5, 7])


CELLS = st.text('abZ019 ,;\t"\n/\\._-éüßñ', max_size=12).map(str.strip)


@given(st.lists(st.tuples(CELLS.filter(bool), CELLS), min_size=1), st.sampled_from(",;\t"), st.sampled_from(ENCODINGS))
def test_any_cells_survive(tmp_path_factory, rows, separator, encoding):
    path = write_text(tmp_path_factory.getbasetemp() / "any.csv", [("path", "label"), *rows], separator, encoding)
    assert list(read_table(path).itertuples(index=False, name=None)) == rows


def test_a_workbook_gives_its_first_sheet_with_a_table(tmp_path, caplog):
    rows = [["Study"], [], [None, "path", "label"], [None, " a.nii ", 1.0], [], [None, 17, 0.5], [None, "c", True]]
    table = read_table(write_book(tmp_path / "t.xlsx", Notes=[["Read me"]], Labels=rows, Old=[["path"], ["x"]]))
    assert table.to_dict("split") == {
        "index": [4, 6, 7],
        "columns": ["path", "label"],
        "data": [["a.nii", "1"], ["17", "0.5"], ["c", "TRUE"]],
    }
    assert "Labels, Old" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no header row"),
        (b"a.nii,1\n", "no header row with a column named path"),
        (b"path,label\n\n", "no rows"),
        (b"path,label\na,1\nb,0,5\n", "row 3: there are 3 cells"),
        (b'path,label\na,"1\nb,0\n', "row 2: a quote opens"),
        (b"path,label,Label\na,1,2\n", "two columns are named Label"),
        (b"\xd0\xcf\x11\xe0\x81\x8d\x00\xd8\x90", "Save it as CSV"),
    ],
)
def test_bad_tables_name_the_cause(tmp_path, content, message):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(InputError, match=f"t.csv.*{message}"):
        read_table(tmp_path / "t.csv")


def test_numbers_have_one_spelling():
    spellings = {"0,5": "0.5", "0.50": "0.5", ".5": "0.5", "5.00E-01": "0.5", "1.0": "1", "100": "100", "-0.0": "0"}
    assert {text: canonical_number(text) for text in spellings} == spellings
    others = ["", "T1", "1,000", "1.2.3", "nan", "1e5", "1_0", "1234567890" * 4]
    assert [canonical_number(text) for text in others] == others


def test_oasis_gives_first_visits_with_blank_ratings_as_healthy(tmp_path):
    table = read_oasis(write_oasis(tmp_path / "oasis"))
    assert holds_oasis(tmp_path / "oasis")
    assert not holds_oasis(tmp_path)
    assert list(table.index) == [2, 4, 5, 6, 7, 8]
    assert list(table["label"]) == ["0", "0", "0.5", "1", "0", "2"]
    assert list(table["subject"]) == [f"OAS1_000{n}" for n in range(1, 7)]
    scans = tmp_path / "oasis/disc2/OAS1_0006_MR1/PROCESSED/MPRAGE/T88_111"
    assert table["path"][8] == str(scans / "OAS1_0006_MR1_mpr_n3_anon_111_t88_masked_gfc.img")


def test_one_oasis_disc_with_a_workbook_beside_it(tmp_path, caplog):
    text = write_oasis(tmp_path) / "oasis_cross-sectional.csv"
    write_book(tmp_path / "oasis_cross-sectional-reliability-1.xlsx", Sheet=[["ID", "CDR"]])
    write_book(tmp_path / "oasis_cross-sectional-x57.xlsx", Sheet=csv.reader(text.read_text().splitlines()))
    text.unlink()
    with caplog.at_level(logging.WARNING):
        assert list(read_oasis(tmp_path / "disc2")["label"]) == ["1", "0", "2"]
    assert "3 of the table's 6" in caplog.text


def test_damaged_oasis_downloads_name_the_cause(tmp_path):
    folder = write_oasis(tmp_path / "oasis", ratings=["0", "7"])
    with pytest.raises(InputError, match="row 4: CDR is '7'"):
        read_oasis(folder)
    next(folder.glob("disc1/*_MR1/PROCESSED/*/*/*.img")).unlink()
    with pytest.raises(InputError, match="OAS1_0001_MR1 has no scan"):
        read_oasis(folder)
    (folder / "oasis_cross-sectional.csv").unlink()
    with pytest.raises(InputError, match="not their labels"):
        read_oasis(folder)
