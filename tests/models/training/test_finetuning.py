"""Fine-tuning a tiny random network on synthetic texts."""

import gc
import logging
import pickle
from dataclasses import replace

import numpy as np
import pytest

import zerobit
from tests.support.text_networks import COMMON_WORDS, TOPICS, generate_sentences, save_sentence_model
from zerobit import InvalidInput, Model
from zerobit.common.sources import attach_tuned_weights
from zerobit.data.dataset_builders import match_tuned_backbone
from zerobit.data.readers import save_dataset
from zerobit.encoders import EncoderInput, create_encoder
from zerobit.model.networks import l2_normalize


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return save_sentence_model(tmp_path_factory.mktemp("backbone"), dims=12)


def generate_noisy_sentences(count, seed):
    """A topic has only one word in eight, so the frozen network confuses them."""
    rng = np.random.default_rng(seed)
    topics = rng.choice(list(TOPICS), count).tolist()
    return [
        " ".join(rng.permutation([*rng.choice(COMMON_WORDS, 7), rng.choice(TOPICS[topic])])) for topic in topics
    ], topics


@pytest.fixture(scope="module")
def dataset(backbone):
    texts, topics = generate_noisy_sentences(600, 0)
    return zerobit.dataset_of_texts(texts, [*topics[:400], *[None] * 200], backbone=backbone)


@pytest.fixture(scope="module")
def tuned_model(dataset, fast_tuning):
    return zerobit.train(dataset, hash="itq", finetune=True)


def compute_accuracy(model):
    texts, topics = generate_noisy_sentences(400, 1)
    indices = model.classify(model.embed(zerobit.embed_texts(model, texts)), model.builtin_classes(), 1).indices[:, 0]
    return 100 * np.mean(np.array(model.class_names)[indices] == topics)


def compute_centroid_accuracy(model):
    """The accuracy of the nearest class mean on new texts, which depends on the backbone alone."""
    texts, topics = generate_noisy_sentences(800, 1)
    features, labels = l2_normalize(zerobit.embed_texts(model, texts)), np.unique(topics, return_inverse=True)[1]
    means = l2_normalize(np.eye(len(TOPICS))[labels[:400]].T @ features[:400])
    return 100 * np.mean((features[400:] @ means.T).argmax(axis=1) == labels[400:])


def test_tuned_backbone_separates_classes_better_and_reports_held_out_figures(dataset, tuned_model):
    frozen_model = zerobit.train(dataset, hash="itq")
    assert compute_centroid_accuracy(tuned_model) > compute_centroid_accuracy(frozen_model) + 10
    assert set(tuned_model.expected) == {"accuracy", "frozen_accuracy", "accuracy_rows"}
    assert tuned_model.expected["frozen_accuracy"] < tuned_model.expected["accuracy"]
    assert not tuned_model.shares_features_with(frozen_model)


def test_frozen_backbone_is_kept_if_tuning_harms_held_out_labels(dataset, monkeypatch, caplog):
    from zerobit.encoders.text import tuning

    monkeypatch.setattr(tuning, "TUNING", replace(tuning.TUNING, learning_rate=1.0))
    monkeypatch.setattr(logging.getLogger("zerobit"), "propagate", True)
    model = zerobit.train(dataset, hash="itq", finetune=True)
    assert (model.backbone_weights, model.digest) == (None, zerobit.train(dataset, hash="itq").digest)
    assert "frozen backbone is kept" in caplog.text


def test_weights_travel_in_the_model_file_an_encoder_and_a_dataset(dataset, tuned_model, tmp_path):
    weights = tuned_model.backbone_weights.copy()
    weights[-1] ^= 1
    source = attach_tuned_weights(dataset.source, weights)
    model = replace(tuned_model, source=source, backbone_weights=weights)
    assert model.digest != tuned_model.digest
    copies = model.to_bytes(), pickle.dumps(create_encoder(source))
    save_dataset(replace(dataset, source=source), tmp_path / "data.npz")
    del model, weights
    gc.collect()
    inputs = [EncoderInput("text", "please help")]
    with pytest.raises(InvalidInput, match="is not loaded"):
        create_encoder(source).embed(inputs)
    assert zerobit.load_dataset(tmp_path / "data.npz").backbone_weights is not None
    expected = pickle.loads(copies[1]).embed(inputs)[0].features
    np.testing.assert_array_equal(zerobit.embed_texts(Model.from_bytes(copies[0]), "please help")[0], expected)


def test_evaluation_embeds_the_texts_with_the_tuned_backbone(backbone, tuned_model):
    texts, topics = generate_noisy_sentences(400, 1)
    test_data = replace(zerobit.dataset_of_texts(texts, topics, backbone=backbone), split=["test_seen"] * 400)
    assert zerobit.evaluate(tuned_model, test_data).figures["accuracy"] == pytest.approx(compute_accuracy(tuned_model))
    with pytest.raises(InvalidInput, match="no texts"):
        zerobit.evaluate(tuned_model, replace(test_data, texts=()))


def test_test_rows_do_not_affect_the_tuned_weights(backbone, fast_tuning):
    texts, topics = map(list, zip(*generate_sentences(120), strict=True))
    split, weights = ["train"] * 60 + ["test_seen"] * 60, []
    for test_texts in (texts[60:], texts[:59:-1]):
        dataset = replace(zerobit.dataset_of_texts(texts[:60] + test_texts, topics, backbone=backbone), split=split)
        weights.append(zerobit.train(dataset, hash="itq", finetune=True).source["tuned"])
    assert weights[0] == weights[1]


def test_rows_of_no_class_are_pushed_below_the_no_class_cosine(dataset, fast_tuning):
    from zerobit.encoders.text.tuning import TextTuner, TuningExamples

    direction, tuner = l2_normalize(dataset.features.mean(axis=0)), TextTuner(dataset.source, 0)
    examples = TuningExamples(
        list(dataset.texts), ["text"] * 600, np.tile([False, True], (600, 1)), direction[None], -0.2
    )
    tuner.run_epochs(examples, 2, lambda fraction: None)
    tuned = match_tuned_backbone(dataset, attach_tuned_weights(dataset.source, weights := tuner.export_weights()))
    assert tuned.backbone_weights is weights
    assert (
        np.mean(l2_normalize(tuned.features) @ direction)
        < -0.2
        < 0.2
        < np.mean(l2_normalize(dataset.features) @ direction)
    )


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"texts": ()}, {}, "needs the items' texts"),
        ({}, {"unlabelled": np.zeros((30, 12))}, "omit the 'unlabelled' option"),
        ({}, {"rejected": np.zeros((3, 8))}, "one row per item"),
        ({}, {"finetune": False, "rejected": np.zeros((600, 8))}, "Only fine-tuning"),
    ],
)
def test_invalid_input_names_the_cause(dataset, changes, options, message):
    with pytest.raises(InvalidInput, match=message):
        zerobit.train(replace(dataset, **changes), **{"finetune": True, **options})
