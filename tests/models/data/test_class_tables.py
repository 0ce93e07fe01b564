"""Reading class tables from CSV, workbooks and the published benchmark files."""

import numpy as np
import openpyxl
import pytest

from zerobit import InvalidInput
from zerobit.data.class_tables import read_class_table

CANONICAL_CSV = "class,size,flies,colour\nrobin,0.25,yes,red\npolar bear,1200.5,no,white\nzebra,,no,black|white\n"


def write_file(directory, content, name="table.csv"):
    path = directory / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def assert_canonical_table(table):
    assert table.names == ("robin", "polar bear", "zebra")
    assert table.attribute_names == ("size", "flies", "colour: black", "colour: red", "colour: white")
    np.testing.assert_equal(table.attributes, [[0.25, 1, 0, 1, 0], [1200.5, 0, 0, 0, 1], [np.nan, 0, 1, 0, 1]])


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(CANONICAL_CSV, id="clean"),
        pytest.param(CANONICAL_CSV.replace(",", "\t"), id="tabs"),
        pytest.param(CANONICAL_CSV.replace(",", ";").replace(".", ","), id="semicolons and decimal commas"),
        pytest.param(CANONICAL_CSV.replace("1200.5", '"1,200.5"'), id="thousands"),
        pytest.param("\ufeff" + CANONICAL_CSV.replace("\n", "\r\n"), id="byte-order mark"),
        pytest.param("Animals, May\n,,,\n" + CANONICAL_CSV, id="title"),
        pytest.param(CANONICAL_CSV.replace("\n", "\n\n,,,\n"), id="empty rows"),
        pytest.param(CANONICAL_CSV.replace(",", " , ").replace("polar", "polar "), id="spaces"),
        pytest.param(
            CANONICAL_CSV.replace("yes", "TRUE").replace("class", "Class").replace("|white", "|White"), id="case"
        ),
        pytest.param(CANONICAL_CSV.replace("zebra,", "zebra,N/A").replace("0.25", "25%"), id="n/a and percent"),
        pytest.param(CANONICAL_CSV.replace("red", "colour: red"), id="category with its column name"),
        pytest.param(
            "".join(f"{index or ''},{line}\n" for index, line in enumerate(CANONICAL_CSV.splitlines())),
            id="pandas index",
        ),
    ],
)
def test_formatting_variants_parse_to_same_table(tmp_path, text):
    assert_canonical_table(read_class_table(write_file(tmp_path, text)))


def test_workbook_cover_sheet_and_margin_are_skipped(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Field guide"])
    sheet = workbook.create_sheet()
    for row in (
        ["Animals"],
        [],
        ["class", "size", "flies", "colour"],
        ["robin", 0.25, True, "red"],
        ["polar bear", 1200.5, False, "white"],
        ["zebra", None, "no", "black, white"],
    ):
        sheet.append([None, *row])
    workbook.save(tmp_path / "table.xlsx")
    assert_canonical_table(read_class_table(tmp_path / "table.xlsx"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CANONICAL_CSV.replace("zebra,", "zebra,1O"), "row 4, column 'size': got '1O' where other rows have numbers"),
        (CANONICAL_CSV.replace("zebra,,no", "zebra,,nope"), "row 4, column 'flies': got 'nope'"),
        ('class,size\na,"1,250"\nb,3\n', "row 2, column 'size': '1,250' could have a decimal mark or a thousands"),
        ("class,flies,swims\na,#REF!,no\nb,,yes\n", "row 2, column 'flies': expected a number, yes, no"),
        ("class;a;b\nx;1.250;0,5\ny;2;1\n", "row 2, column 'a': '1.250' could have a decimal mark or a thousands"),
        ("lost card,my card is lost or stolen\nfees,what does it cost\n", "expected a header"),
        (CANONICAL_CSV + "Robin,1,no,red\n", "row 5, column 'class': 'Robin' is already in row 2"),
        (CANONICAL_CSV + ",1,no,red\n", "row 5, column 'class': the class has no name"),
        (CANONICAL_CSV + "Total,1200.75\n", "row 5 seems to hold totals"),
        (CANONICAL_CSV + "dodo\n", "row 5, column 'class': 'dodo' has no attribute"),
        (CANONICAL_CSV.replace("0.25", "0,25"), "row 2 has more cells"),
        (CANONICAL_CSV.replace("flies", "Size"), "row 1, column 'Size': the column name is repeated"),
        (CANONICAL_CSV.replace("red", '"red'), "line 2 has a quotation mark that is never closed"),
        (CANONICAL_CSV.replace("0.25", "1e999"), "row 2, column 'size': '1e999' is too large"),
        (CANONICAL_CSV.replace("0.25", "inf"), "row 2, column 'size': got 'inf'"),
        ("class,size,flies\na,-Inf,no\nb,,yes\n", "row 2, column 'size': expected a number"),
        ("a,1,2\nb,3,4\n", "expected a header"),
        (CANONICAL_CSV.encode("utf-16"), "not UTF-8"),
        ("\n", "is empty"),
    ],
)
def test_invalid_table_error_gives_location_and_cause(tmp_path, text, message):
    with pytest.raises(InvalidInput, match=message):
        read_class_table(write_file(tmp_path, text))


def test_label_and_free_text_columns_are_not_attributes(tmp_path, caplog):
    rows = "".join(f"bird {row},{row},{row % 3},avis {'abcdefghij'[row]}\n" for row in range(10))
    assert read_class_table(write_file(tmp_path, f"class,label,size,latin\n{rows}")).attribute_names == ("size",)
    assert "Left out column 'latin'" in caplog.text


def test_awa_text_and_matlab_files_have_same_attributes(data_dir):
    text_table = read_class_table(data_dir / "awa-text")
    mat_table = read_class_table(data_dir / "xlsa17/AWA2/att_splits.mat")
    assert text_table.attribute_names[:2] == ("black", "white")
    assert np.isnan(text_table.attributes).sum() == 4
    np.testing.assert_allclose(
        text_table.attributes[[text_table.names.index(name) for name in mat_table.names]], mat_table.attributes
    )


def test_infinite_value_in_awa_matrix_is_rejected(tmp_path):
    write_file(tmp_path, "1 ox\n2 yak\n", "classes.txt")
    write_file(tmp_path, "1 horns\n", "predicates.txt")
    with pytest.raises(InvalidInput, match="attribute 1 of class 2 is infinite"):
        read_class_table(write_file(tmp_path, "1\ninf\n", "predicate-matrix-continuous.txt"))
