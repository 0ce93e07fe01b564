"""Reading the rows of delimited text files, workbooks and JSON, and reporting the rows that are left out."""

import csv
import logging

import openpyxl
import pytest

from zerobit import InvalidInput
from zerobit.io.column_values import read_text_column
from zerobit.io.formats import spreadsheets
from zerobit.io.table_files import open_table

QUOTED_TEXTS = ['"Sign in fails', "plain", 'The 27" monitor', '"Next day" means nothing', "last"]


def read_texts(path, content=None):
    if content is not None:
        path.write_text(content, encoding="utf-8")
    table = open_table(path, "items", ["text"])
    return read_text_column(table, table.find_column("text"))


def test_tsv_without_quoting_keeps_rows_and_quotation_marks(tmp_path, caplog):
    content = "id\ttext\n" + "".join(f"t{index}\t{text}\n" for index, text in enumerate(QUOTED_TEXTS))
    assert read_texts(tmp_path / "a.tsv", content) == QUOTED_TEXTS
    assert "All quotation marks are read as text" in caplog.text


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_quoted_tsv_is_unquoted(tmp_path, caplog, quoting):
    texts = [*QUOTED_TEXTS, "two\nlines", "a\ttab"]
    with (tmp_path / "a.tsv").open("w", newline="") as file:
        csv.writer(file, "excel-tab", quoting=quoting).writerows([("id", "text"), *enumerate(texts)])
    assert read_texts(tmp_path / "a.tsv") == texts
    assert not caplog.text


def test_tsv_rows_that_quotation_marks_join_are_reported(tmp_path, caplog):
    assert len(read_texts(tmp_path / "a.tsv", 'id\ttext\na\t"Hello\nb\tplain\nc\tIt is 27"\nd\tlast\n')) == 2
    assert "lines 2 to 4 look like rows" in caplog.text


def test_csv_with_stray_quotation_marks_is_refused(tmp_path):
    with pytest.raises(InvalidInput, match="line 3 has a quotation mark that is never closed"):
        read_texts(tmp_path / "a.csv", 'id,text\na,plain\nb,"Hello\nc,plain\nd,"Next day" means nothing\n')


def test_quoted_cell_may_follow_a_space(tmp_path):
    assert read_texts(tmp_path / "a.csv", 'id, text\na, "say ""no"""\nb, "yes" \n') == ['say "no"', "yes"]


@pytest.mark.parametrize("short_row_index", [0, 150, 299])
def test_short_row_in_any_block_loses_and_repeats_no_row(tmp_path, monkeypatch, short_row_index):
    monkeypatch.setattr(spreadsheets, "CSV_BLOCK_BYTES", 256)
    texts = [f"line\n{index}" for index in range(300)]
    lines = [f'"{text}"' if index == short_row_index else f'"{text}",web' for index, text in enumerate(texts)]
    assert read_texts(tmp_path / "a.csv", "\n\n".join(["text,channel", *lines])) == texts


def test_text_of_dashes_is_a_row(tmp_path):
    assert read_texts(tmp_path / "a.csv", "text,channel\none,web\n---,mail\n----,\n") == ["one", "---", "----"]


@pytest.mark.parametrize(
    ("content", "report"),
    [
        ("Tickets\n\nid,text\na,one\nid,text\nb,two\n", "Left out 2 rows"),
        ("```\n| id | text |\n|---|:---:|\n| a | one |\n| b | two |\n```\n", "Left out 3 rows"),
    ],
)
def test_titles_repeated_headers_and_markdown_are_counted(tmp_path, caplog, content, report):
    caplog.set_level(logging.INFO, "zerobit")
    assert read_texts(tmp_path / "a.csv", content) == ["one", "two"]
    assert report in caplog.text


def test_other_worksheets_are_reported_once(tmp_path, caplog):
    caplog.set_level(logging.INFO, "zerobit")
    workbook = openpyxl.Workbook()
    workbook.active.append(["text"])
    workbook.active.append(["one"])
    workbook.create_sheet("June").append(["two"])
    workbook.save(tmp_path / "a.xlsx")
    assert read_texts(tmp_path / "a.xlsx") == ["one"]
    assert caplog.text.count("Left out the worksheets 'June'") == 1


@pytest.mark.parametrize("content", ['[\n {"id": 1, "text": "one"},\n {"text": "two"}\n]', '\ufeff["one", "two"]'])
def test_json_array_is_a_table(tmp_path, content):
    assert read_texts(tmp_path / "a.json", content) == ["one", "two"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"text": {"0": "one", "1": "two"}}', "is not a JSON array"),
        ('{"text": "one"}\n{"text": "two"}\n', r"name it \.jsonl"),
        ("[[1, 2]]", "is not an array of objects"),
    ],
)
def test_other_json_is_refused(tmp_path, content, message):
    with pytest.raises(InvalidInput, match=message):
        read_texts(tmp_path / "a.json", content)


def test_lone_surrogate_becomes_a_replacement_character(tmp_path):
    content = "\n".join([r'{"text": "cut \ud83d"}', r'{"text": "\ud83d\ude00"}', r'{"text": "C:\\ud83d"}'])
    assert read_texts(tmp_path / "a.jsonl", content) == ["cut \ufffd", "\N{GRINNING FACE}", r"C:\ud83d"]
