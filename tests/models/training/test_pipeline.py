"""`train` and `refit_hash` on synthetic data with attributes."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import zerobit
from tests.support.synthetic import make_synthetic_dataset
from zerobit import InvalidInput, training
from zerobit.methods import METHOD_REGISTRY, training_set
from zerobit.methods.base import Hyperparameter
from zerobit.training import validation
from zerobit.training.inputs import prepare_training_inputs


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "magic"}, "Choose from auto"),
        ({"hash": "md5"}, "Choose from learned"),
        ({"bits": 60}, "multiple of 8"),
        ({"bits": 1024}, "16 to 512"),
        ({"seed": -1}, "seed"),
        ({"settings": {"ridge": 1}}, "name a method"),
        ({"method": "vsar", "settings": {"k": 1}}, "Its settings are latent"),
        ({"method": "vsar", "settings": {"latent": 2.5}}, "whole number"),
        ({"method": "gaussian", "settings": {"ridge": "nan"}}, "Expected a number"),
        ({"method": "vcb", "device": "abacus"}, "to be auto, cpu, cuda"),
        ({"method": "vcb", "device": "cuda:99"}, "cannot use the device"),
        ({"unlabelled": np.ones((5, 48))}, "at least 20"),
        ({"unlabelled": np.ones((50, 7))}, "Expected 48 values"),
    ],
)
def test_invalid_options_are_rejected(planted, options, message):
    with pytest.raises(InvalidInput, match=message):
        zerobit.train(planted, **options)


def test_degenerate_datasets_are_rejected(planted):
    with pytest.raises(InvalidInput, match="at least 3 classes, got 2"):
        zerobit.train(make_synthetic_dataset(class_count=4, unseen_count=2))
    with pytest.raises(InvalidInput, match="same attributes"):
        zerobit.train(replace(planted, attributes=np.ones((30, 12))))
    with pytest.raises(InvalidInput, match="same features"):
        zerobit.train(replace(planted, features=np.ones((600, 48))))


@pytest.mark.parametrize(("bits", "min_map"), [(16, 79), (24, 86), (512, 92)])
def test_code_length_sets_shape_and_reaches_min_map(bits, min_map):
    dataset = make_synthetic_dataset(class_count=10, unseen_count=3, dims=16)
    model = zerobit.train(dataset, "gaussian", bits=bits)
    assert model.encode(dataset.features).shape == (200, bits // 8)
    assert zerobit.evaluate(model, dataset).figures["map"] > min_map


def test_five_seen_classes_give_accurate_model():
    datasets = [make_synthetic_dataset(seed, class_count=8, unseen_count=3, attribute_count=6) for seed in range(4)]
    figures = [zerobit.evaluate(zerobit.train(dataset, hash="itq"), dataset).figures for dataset in datasets]
    assert np.mean([dataset_figures["zsl"] for dataset_figures in figures]) > 87  # chance is 33


def test_expected_intervals_cover_measured_values_and_narrow_with_more_classes():
    def measure_intervals(seed, class_count):
        dataset = make_synthetic_dataset(
            seed, class_count=class_count + class_count // 5, unseen_count=class_count // 5, noise=2.0
        )
        model = zerobit.train(dataset, "gaussian", hash="itq")
        assert (model.expected["classes"], model.expected["held_out_classes"]) == (class_count // 5, class_count)
        figures = zerobit.evaluate(model, dataset).figures
        names = ("zsl", "harmonic", "class_map")
        return [(model.expected[f"{name}_low"], figures[name], model.expected[f"{name}_high"]) for name in names]

    lower_bounds, measured_values, upper_bounds = np.concatenate([measure_intervals(seed, 40) for seed in range(5)]).T
    assert ((lower_bounds <= measured_values) & (measured_values <= upper_bounds)).mean() >= 0.8
    assert np.ptp(measure_intervals(0, 150), axis=1).mean() < (upper_bounds - lower_bounds).mean() < 25


def test_expected_interval_is_nonzero_for_few_perfect_classes(planted_model):
    assert planted_model.expected["zsl_low"] < 96 < planted_model.expected["zsl"]


def test_word_vectors_work_as_attributes(planted):
    vectors = (planted.attributes - 0.5) @ np.random.default_rng(0).normal(size=(12, 300))
    dataset = replace(planted, attributes=vectors, attribute_names=())
    assert zerobit.evaluate(zerobit.train(dataset, hash="itq"), dataset).figures["zsl"] > 95


def test_large_scale_attribute_does_not_dominate(planted):
    dataset = replace(planted, attributes=planted.attributes * np.r_[5000, np.ones(11)])
    assert zerobit.evaluate(zerobit.train(dataset, hash="itq"), dataset).figures["zsl"] > 95


def test_auto_selects_second_method_when_it_validates_better(monkeypatch, planted):
    settings = METHOD_REGISTRY["gaussian"].search_space | {"width": Hyperparameter(2)}
    monkeypatch.setitem(METHOD_REGISTRY, "gaussian", replace(METHOD_REGISTRY["gaussian"], search_space=settings))
    assert zerobit.train(planted, hash="itq").settings["chosen"] == "eszsl"


def test_folds_exclude_validation_rows_from_training(planted):
    folds = validation.make_folds(prepare_training_inputs(planted).training_set, 5, np.random.default_rng(0))
    assert len(folds) == 5
    for fold in folds:
        np.testing.assert_array_equal(fold.training_set.attributes, fold.full_set.attributes[fold.seen])
        assert (fold.training_set.read_features() @ fold.features.T).max() < 0.999
    assert np.any([~fold.seen for fold in folds], axis=0).all()


def test_unlabeled_features_change_only_codec_and_improve_map():
    dataset = make_synthetic_dataset(class_count=24, unseen_count=14, attribute_count=40, dims=100, noise=2.0)
    collection_features = dataset.features[dataset.split != "train"]
    default_model = zerobit.train(dataset, bits=16)
    adapted_model = zerobit.train(dataset, bits=16, unlabelled=collection_features)
    assert (
        replace(adapted_model, codec=default_model.codec, settings=default_model.settings).digest
        == default_model.digest
    )
    for model in (adapted_model, training.refit_hash(default_model, collection_features)):
        assert (
            zerobit.evaluate(model, dataset).figures["map"]
            > zerobit.evaluate(default_model, dataset).figures["map"] + 50
        )
        assert model.shares_features_with(default_model)


def test_seed_changes_codes_and_progress_is_monotonic(planted, planted_model):
    fractions_by_stage = {}
    model = zerobit.train(
        planted, seed=1, progress=lambda stage, fraction: fractions_by_stage.setdefault(stage, []).append(fraction)
    )
    assert (model.encode(planted.features) != planted_model.encode(planted.features)).any()
    assert len(fractions_by_stage) == 6
    assert all(fractions == sorted(fractions) and fractions[-1] == 1 for fractions in fractions_by_stage.values())


def test_fingerprint_detects_different_extractor_of_same_width(planted, planted_model):
    def train_fast(dataset):
        return zerobit.train(dataset, "eszsl", hash="lsh")

    other_classes = replace(planted, split=np.where(planted.labels >= 20, "train", "test_unseen"))
    assert planted_model.shares_features_with(train_fast(other_classes))
    assert not planted_model.shares_features_with(train_fast(replace(planted, features=planted.features[:, ::-1])))
    assert not planted_model.shares_features_with(train_fast(make_synthetic_dataset(seed=1)))
    assert not replace(planted_model, source={"a": 1}).shares_features_with(replace(planted_model, source={"a": 2}))


def test_default_training_never_imports_torch():
    script = (
        "import sys, zerobit; from tests.support.synthetic import make_synthetic_dataset; "
        "zerobit.train(make_synthetic_dataset()); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


def test_truncated_covariance_keeps_accuracy_on_wide_features(monkeypatch):
    dataset = make_synthetic_dataset(dims=300, noise=6.0, rows_per_class=40)
    full_figures = zerobit.evaluate(zerobit.train(dataset, hash="itq"), dataset).figures
    monkeypatch.setattr(
        training_set, "COVARIANCE", training_set.CovarianceConfig(max_full_dims=64, principal_axis_count=48)
    )
    truncated_model = zerobit.train(dataset, hash="itq")
    assert truncated_model.width < 100
    assert zerobit.evaluate(truncated_model, dataset).figures["harmonic"] > full_figures["harmonic"] - 2 > 40
