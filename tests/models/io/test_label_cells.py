"""Parsing the cells that list several classes."""

import pytest

from zerobit.io.label_cells import format_label_cell, parse_label_cells


@pytest.mark.parametrize(
    "cell",
    ["a|b c", "a | b c", "a;b c", "a, b c", '["a", "b c"]', "['a', 'b c']", "['a' 'b c']", '{"choices": ["a", "b c"]}'],
)
def test_cell_with_several_names_makes_the_column_multi_label(cell):
    cells = [cell, "a", "b c", "", "[]", "(none)"]
    assert parse_label_cells(cells, (), None) == [["a", "b c"], ["a"], ["b c"], "", [], []]


@pytest.mark.parametrize(
    ("cells", "class_names", "multi_label", "expected"),
    [
        (["Fees, charges", "Fees"], (), None, ["Fees, charges", "Fees"]),
        (["Fees, charges", "Fees"], (), True, [["Fees", "charges"], ["Fees"]]),
        (["Fees, charges|Cards"], (), True, [["Fees, charges", "Cards"]]),
        (["R|D", "Sales"], ["r|d"], None, ["R|D", "Sales"]),
        (["R|D", "Sales"], (), False, ["R|D", "Sales"]),
        (['["a"]', "[]", "[draft]", "[3.0]"], (), None, ["a", "", "[draft]", "3"]),
    ],
)
def test_class_names_and_the_option_decide_ambiguous_cells(cells, class_names, multi_label, expected):
    assert parse_label_cells(cells, class_names, multi_label) == expected


@pytest.mark.parametrize("names", [[], ["a"], ["a", "b"], ["a, b"], ["a|b", "c"]])
def test_formatted_cell_round_trips(names):
    assert parse_label_cells([format_label_cell(names)], (), True) == [names]
