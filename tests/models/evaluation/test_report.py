"""The HTML evaluation report."""

import dataclasses
import re

import numpy as np
import pytest

import zerobit
from tests.support.synthetic import make_synthetic_dataset
from zerobit.evaluation.report import render_report

SCRIPT_TAG = '<script src="//example.invalid/x.js"></script>'


@pytest.fixture(scope="module")
def model_and_dataset():
    dataset = make_synthetic_dataset()
    attributes = dataset.attributes.copy()
    attributes[-1] = attributes[-2]
    dataset = dataclasses.replace(dataset, class_names=(*dataset.class_names[:-1], SCRIPT_TAG), attributes=attributes)
    return zerobit.train(dataset, method="gaussian", hash="itq"), dataset


def render_sections(model, dataset):
    """Return the page, and each section's HTML by title."""
    page = render_report(model, dataset, zerobit.evaluate(model, dataset))
    return page, dict(re.findall(r"<h2>(.*?)</h2>(.*?)</section>", page))


def test_report_shows_metrics_and_is_self_contained(model_and_dataset):
    page, sections = render_sections(*model_and_dataset)
    figures = zerobit.evaluate(*model_and_dataset).figures
    assert f"{figures['zsl_from_code']:.1f}%" in sections["Real-valued against binary"]
    for key in ("class_map", "baseline_class_map", "baseline_zsl"):
        assert f"{figures[key]:.1f}%" in sections["Figures"]
        assert f"{figures[key]:.1f}%" in sections["What training added"]
    expected = model_and_dataset[0].expected
    assert (
        f"{expected['class_map_low']:.0f} to {expected['class_map_high']:.0f}%" in sections["Expected against measured"]
    )
    for title in ("Seen against unseen", "Precision against recall"):
        assert "<svg" in sections[title]
    assert sections["Accuracy per class"].count("<tr><td") == 30
    assert "<script" not in page
    assert not re.findall(r'(?:href|src)="', page)


def duplicate_last_class_features(model_and_dataset):
    """Give the last two classes, which have identical attributes, identical features too."""
    model, dataset = model_and_dataset
    features = dataset.features.copy()
    features[dataset.labels == 29] = features[dataset.labels == 28]
    return model, dataclasses.replace(dataset, features=features)


def test_most_confused_pair_is_listed_first_with_advice(model_and_dataset):
    sections = render_sections(*model_and_dataset)[1]
    first_row = sections["Descriptions to improve"].split("<tr>")[2]
    assert re.search(r"&lt;script.*\d+ of 20.*0 of \d+.*they differ most in.*Check how &lt;script", first_row)
    assert re.search(
        r"class28.*1.00; they differ most in nothing.*too similar",
        render_sections(*duplicate_last_class_features(model_and_dataset))[1]["Descriptions to improve"],
    )
    header, rows = sections["Confusion matrix"].split("<tbody>")
    assert all(name in header and name in rows for name in model_and_dataset[1].class_names[:-1])
    assert sum(map(int, re.findall(r's\d">(\d+)', rows))) == len(model_and_dataset[1].labels) - len(
        model_and_dataset[1].get_labeled_rows("train")
    )


def test_precision_at_10_is_relative_to_relevant_count(model_and_dataset):
    model, dataset = model_and_dataset
    rows = dataset.get_labeled_rows("test_unseen")[:80:5]
    figures = zerobit.evaluate(
        model,
        dataclasses.replace(
            dataset, features=dataset.features[rows], labels=dataset.labels[rows], split=dataset.split[rows]
        ),
    ).figures
    assert figures["precision_at_10"] == 100


def test_report_omits_unseen_charts_without_unseen_rows(model_and_dataset):
    model, dataset = model_and_dataset
    rows = dataset.get_labeled_rows("test_seen")
    seen_only_dataset = dataclasses.replace(
        dataset, features=dataset.features[rows], labels=dataset.labels[rows], split=np.full(len(rows), "test_seen")
    )
    sections = render_sections(model, seen_only_dataset)[1]
    assert not {"Seen against unseen", "Precision against recall", "What a collection adds"} & sections.keys()
    assert sections["Accuracy per class"].count("<tr><td") == 24
