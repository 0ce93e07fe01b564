"""The model that a catalog starts with when there is no data."""

import numpy as np
import pytest

from zerobit import InvalidInput, Model, create_initial_model, embed_texts
from zerobit.model.networks import l2_normalize


@pytest.mark.parametrize("dims", [2, 48, 1_100])
def test_initial_model_classifies_by_cosine_with_examples(dims):
    model = create_initial_model("features", dims=dims)
    examples, features = np.split(np.random.default_rng(0).normal(size=(45, dims)), [5])
    classes = model.builtin_classes()
    assert not len(classes)
    for index, example in enumerate(examples):
        classes = model.add_class(classes, str(index), examples=example)
    predicted = model.classify(model.embed(features), classes, k=1).indices[:, 0]
    np.testing.assert_array_equal(predicted, (features @ l2_normalize(examples).T).argmax(axis=1))
    assert model.scorer.compute_logits(model.compact(model.embed(examples)), classes).argmax(axis=1).tolist() == [
        *range(5)
    ]


def test_process_keeps_one_copy_of_initial_model():
    model = create_initial_model("features", dims=384)
    assert Model.from_bytes(model.to_bytes()) is model is create_initial_model("features", dims=384)
    assert len(model.to_bytes()) < 1 << 20


def test_text_model_classifies_by_cosine_with_names(tmp_path):
    from tests.support.text_networks import TOPICS, generate_sentences, save_sentence_model

    backbone = save_sentence_model(tmp_path)
    model = create_initial_model("text", backbone)
    features = embed_texts(model, [text for text, _ in generate_sentences(16)])
    words, classes = embed_texts(model, list(TOPICS), as_words=True), model.builtin_classes()
    for name, text_embedding in zip(TOPICS, words, strict=True):
        classes = model.add_class(classes, name, words=text_embedding)
    predicted = model.classify(model.embed(features), classes, k=1).indices[:, 0]
    np.testing.assert_array_equal(predicted, (features @ l2_normalize(words).T).argmax(axis=1))
    with pytest.raises(InvalidInput, match="gives 48 values, but 'dims' is 7"):
        create_initial_model("text", backbone, dims=7)


def test_image_model_takes_names_only_with_text_tower(tmp_path):
    from tests.support.text_networks import save_dual_encoder

    assert create_initial_model("image", save_dual_encoder(tmp_path)[0]).has_text_projection
    assert not create_initial_model("image", "builtin:shapes-1").has_text_projection


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("features",), "Features need 'dims'"),
        (("features", None, 1), "from 2 to 16,384; got 1"),
        (("features", "builtin:shapes-1", 8), "omit 'backbone'"),
        (("text", "builtin:shapes-1"), "embeds image items, but 'items' is 'text'"),
        (("audio",), "got 'audio'"),
    ],
)
def test_contradictory_arguments_are_rejected(arguments, message):
    with pytest.raises(InvalidInput, match=message):
        create_initial_model(*arguments)
