"""Reading the tables that `zerobit confirm` takes."""

import pytest

from zerobit import InvalidInput
from zerobit.io.label_sheets import read_label_sheet
from zerobit.io.result_files import write_results


def read_sheet(tmp_path, content, class_names=("lost card", "fee")):
    (tmp_path / "sheet.csv").write_text(content)
    return read_label_sheet(tmp_path / "sheet.csv", class_names)


def test_sheet_is_read_as_people_type_it(tmp_path):
    content = "Audit of May\n\nText;Label;ID\nx;Lost_Card ;007\n;;\ny;;8\nz;None;9\nz;(none);9\n"
    assert read_sheet(tmp_path, content) == ({"007": ["lost card"], "9": []}, 1)


def test_class_named_none_takes_precedence(tmp_path):
    assert read_sheet(tmp_path, "id,class\n1,none\n2,(none)\n", ["none"])[0] == {"1": ["none"], "2": []}


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".parquet"])
def test_written_sheet_round_trips(tmp_path, suffix):
    ids, names = ["-1", "=a", "'b", "01"], ["+fee", "fee", "fee", "fee"]
    write_results(tmp_path / f"sheet{suffix}", [{"id": ids, "class": names}])
    assert read_label_sheet(tmp_path / f"sheet{suffix}", names)[0] == {
        item_id: [name] for item_id, name in zip(ids, names, strict=True)
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,text\n1,a\n", "needs the columns 'id' and 'class'"),
        ("id,class\n1,fee\n2,fees\n", "row 3.*no class named 'fees'"),
        ("id,class\n1,fee\n1,lost card\n", "another class"),
        ('id,class\n1,"[""fee"", ""lost card""]"\n', "not multi-label"),
        ("id,class\n,fee\n", "the cell is empty"),
    ],
)
def test_invalid_sheet_names_the_cause(tmp_path, content, message):
    with pytest.raises(InvalidInput, match=message):
        read_sheet(tmp_path, content)
