"""Parsing descriptions, building prototypes, and the confidence and explanation of a classification."""

from dataclasses import replace

import numpy as np
import pytest

import zerobit
from tests.support.synthetic import make_synthetic_dataset
from zerobit import Classes, InvalidInput


def test_named_values_are_fractions_of_the_training_range(planted):
    model = zerobit.train(replace(planted, attributes=100 * planted.attributes), hash="itq")
    seen_attributes = 100 * planted.attributes[planted.seen]
    description = model.describe({"attribute00": True, "attribute01": False, "attribute02": 0.5, "attribute03": None})
    expected = [
        seen_attributes[:, 0].max(),
        seen_attributes[:, 1].min(),
        (seen_attributes[:, 2].min() + seen_attributes[:, 2].max()) / 2,
    ]
    assert description[:3] == pytest.approx(expected)
    assert np.isnan(description[3:]).all()
    assert model.fractions(description)[:3] == pytest.approx([1, 0, 0.5])


@pytest.mark.parametrize("named_count", [2, 10, 12])
def test_description_round_trip_as_list_keeps_prototype(planted_model, named_count):
    description = planted_model.describe({f"attribute{i:02}": (i + 1) / 20 for i in range(named_count)})
    reparsed = planted_model.describe([None if np.isnan(value) else float(value) for value in description])
    np.testing.assert_allclose(planted_model.prototype(reparsed), planted_model.prototype(description), atol=1e-4)


@pytest.mark.parametrize("known_count", range(1, 13))
def test_attribute_list_is_scale_invariant_or_rejected(planted_model, planted, known_count):
    attribute_lists = [
        [scale * float(value) for value in planted.attributes[-1, :known_count]] + [None] * (12 - known_count)
        for scale in (1, 100)
    ]
    if known_count < 5:
        with pytest.raises(InvalidInput, match=f"{known_count} of 12 attributes, too few to tell its scale"):
            planted_model.check_attributes(attribute_lists[0])
        # A catalog may contain such a list, so `describe` reads it in the training data's units.
        assert planted_model.describe(attribute_lists[0])[:known_count].tolist() == attribute_lists[0][:known_count]
    else:
        unscaled, scaled = (
            planted_model.describe(planted_model.check_attributes(values)) for values in attribute_lists
        )
        np.testing.assert_allclose(scaled, unscaled, rtol=1e-5)
        assert 0.6 < unscaled[0] / attribute_lists[0][0] < 1.6


class FakeSeries:
    """A stub of the pandas Series interface that `describe` uses."""

    def __init__(self, values, index):
        self.values, self.index = np.array(values), list(index)

    def __array__(self, dtype=None, copy=None):
        return self.values.astype(dtype)

    def tolist(self):
        return self.values.tolist()


def test_series_is_read_by_its_index(planted_model, planted):
    model = planted_model
    values = planted.attributes[-1]
    names = np.array(planted.attribute_names)
    order = np.random.default_rng(0).permutation(12)
    for series in (FakeSeries(values[order], names[order]), FakeSeries(values, range(12))):
        assert model.check_attributes(series) == values.tolist()
        np.testing.assert_array_equal(model.describe(series), model.describe(values))
        np.testing.assert_array_equal(model.embed_attributes(series), model.embed_attributes(values))
    assert model.check_attributes(FakeSeries([0.5, 1], names[[7, 2]])) == {"attribute07": 0.5, "attribute02": 1}
    for index, message in ((order, "no attribute '9'"), (names[order // 2], "more than once")):
        with pytest.raises(InvalidInput, match=message):
            model.describe(FakeSeries(values, index))


def test_masked_value_is_unknown(planted_model, planted):
    values = planted.attributes[-1]
    is_masked = np.arange(12) == 3
    for parse_values in (planted_model.describe, planted_model.embed_attributes):
        np.testing.assert_array_equal(
            parse_values(np.ma.array(values, mask=is_masked)), parse_values(np.where(is_masked, np.nan, values))
        )


def test_named_values_override_base_description(planted_model, planted):
    base = planted_model.describe(planted.attributes[0])
    modified = planted_model.describe({"attribute05": base[5] < 0.5}, base)
    assert np.flatnonzero(modified != base).tolist() == [5]
    similarities = [
        planted_model.similarity(planted_model.prototype(description), planted_model.builtin_classes())
        for description in (base, modified)
    ]
    assert similarities[0].argmax() == 0
    assert 0.5 < similarities[1][0] < 0.95 < similarities[0][0]


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"Atribute03": 1}, "Did you mean 'attribute03'"),
        ({"attribute03": 80}, "fraction from 0 to 1"),
        ({"attribute03": "yes"}, "fraction from 0 to 1"),
        ({"attribute03": float("nan")}, "fraction from 0 to 1"),
        ({}, "at least one"),
        ([1, 2], "Expected 12 attribute values, got 2"),
        ([0] * 12, "Every attribute"),
        ([1] * 11 + [1e39], r"attributes\[11\]"),
        ([1] * 6 + [None] * 5 + [-np.inf], r"attributes\[11\]"),
        ({"attribute03": np.inf}, "fraction from 0 to 1"),
        (np.ones((1, 12)), "one list"),
        ("attribute03", "one list"),
        (["a"] * 12, "Expected numbers"),
    ],
)
def test_invalid_description_is_rejected(planted_model, attributes, message):
    with pytest.raises(InvalidInput, match=message):
        planted_model.describe(attributes)


def test_imputation_is_more_accurate_than_zero_filling(planted_model, planted):
    rows = planted.get_labeled_rows("test_unseen")
    partial = np.where(np.arange(12) < 7, planted.attributes[-6:], np.nan)

    def compute_accuracy(attributes):
        classes = Classes.from_prototypes(planted_model.embed_attributes(attributes))
        predicted = planted_model.classify(planted_model.embed(planted.features[rows]), classes).indices[:, 0]
        return (predicted + 24 == planted.labels[rows]).mean()

    assert compute_accuracy(partial) > max(0.97, compute_accuracy(np.nan_to_num(partial)))


def test_examples_correct_a_wrong_description(planted_model, planted):
    examples = planted.features[planted.labels == 29]
    wrong_description = planted_model.describe(planted.attributes[28])
    true_class = Classes.from_prototypes(planted_model.prototype(None, examples)[None])
    similarities = [
        planted_model.similarity(planted_model.prototype(wrong_description, examples[:count]), true_class)[0]
        for count in (0, 1, 20)
    ]
    assert similarities[0] < similarities[1] < similarities[2]
    with pytest.raises(InvalidInput, match="attributes, words or examples"):
        planted_model.prototype(None)


def test_explanation_names_the_attribute_that_differs(planted_model, planted):
    winner = planted_model.describe(planted.attributes[29])
    differing_index = int(np.abs(winner - 0.5).argmax())
    runner_up = winner + 0.01
    runner_up[differing_index] = 1 - winner[differing_index]
    embedding = planted_model.embed(planted.features[-1])[0]
    (name, weight), *_ = planted_model.explain(embedding, winner, runner_up)
    assert name == planted.attribute_names[differing_index]
    assert weight > 0
    assert name not in dict(planted_model.explain(embedding, runner_up, winner))
    assert planted_model.explain(embedding, winner, winner) == planted_model.explain(embedding, winner, None) == []


@pytest.fixture(scope="module")
def noisy_dataset_and_model():
    dataset = make_synthetic_dataset(class_count=60, unseen_count=12, attribute_count=20, rows_per_class=40, noise=2.5)
    return dataset, zerobit.train(dataset, hash="itq")


@pytest.mark.parametrize("extra_class_count", [0, 1000])
def test_confidence_matches_accuracy_for_any_class_count(noisy_dataset_and_model, extra_class_count):
    dataset, model = noisy_dataset_and_model
    builtin_classes = model.builtin_classes()
    rows = dataset.split != "train"
    prototypes = np.r_[
        builtin_classes.prototypes, model.embed_attributes(np.random.default_rng(0).random((extra_class_count, 20)))
    ]
    classes = replace(
        Classes.from_prototypes(prototypes), seen=np.r_[builtin_classes.seen, np.zeros(extra_class_count, bool)]
    )
    predictions = model.classify(model.embed(dataset.features[rows]), classes, k=5000)
    np.testing.assert_allclose(predictions.probabilities.sum(axis=1), 1, atol=1e-4)
    assert (np.diff(predictions.probabilities) <= 0).all()
    assert predictions.probabilities[:, 0].mean() == pytest.approx(
        (predictions.indices[:, 0] == dataset.labels[rows]).mean(), abs=0.12
    )


def test_novelty_separates_items_with_a_single_class(planted_model, planted):
    predictions = planted_model.classify(
        planted_model.embed(planted.features), planted_model.builtin_classes().select([29])
    )
    assert (predictions.probabilities == 1).all()
    assert (
        np.median(predictions.novelty[planted.labels == 29])
        < 0.5
        < np.median(predictions.novelty[planted.labels != 29])
    )
