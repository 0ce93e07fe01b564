"""Tests the loading, validation and digest of sentence-transformers models with each module layout."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.image_networks import torch
from tests.support.text_networks import TOKEN_VOCABULARY, generate_sentences, make_tokenizer, save_sentence_model
from zerobit import InvalidInput
from zerobit.encoders import EncoderInput, create_encoder, describe_backbone

sentence_transformers = pytest.importorskip("sentence_transformers")
modules = sentence_transformers.sentence_transformer.modules

DIMS = 48
TEXTS = [text for text, _ in generate_sentences(40)]  # more than one batch
NETWORK_FILES = ("config.json", "model.safetensors", "1_Pooling/config.json")
CONFIG_FILES = (
    *("config_sentence_transformers.json", "modules.json", "sentence_bert_config.json"),
    *("tokenizer.json", "tokenizer_config.json"),
)


def save_model(directory, layout):
    """Save a model with the module `layout`, and return the model and its directory."""
    base_modules = list(sentence_transformers.SentenceTransformer(save_sentence_model(directory, DIMS), device="cpu"))
    static_embedding = modules.StaticEmbedding(
        make_tokenizer(), embedding_weights=torch.randn(len(TOKEN_VOCABULARY), DIMS)
    )
    dense = modules.Dense(DIMS, DIMS)
    if layout == "nested static":
        static_embedding.save_in_root = False
    pipeline = {
        "plain": base_modules,
        "dense": [*base_modules, dense, modules.Normalize()],
        "static": [static_embedding],
        "nested static": [static_embedding, modules.Normalize()],
        "router": [
            modules.Router.for_query_document([static_embedding], [*base_modules, dense], None, allow_empty_key=False)
        ],
        "router head": [*base_modules, modules.Router.for_query_document([dense], [modules.Dense(DIMS, DIMS)])],
    }[layout]
    model = sentence_transformers.SentenceTransformer(modules=pipeline, device="cpu")
    model.save(str(directory / "saved"), create_model_card=False)
    return model, directory / "saved"


def embed_texts(source, input_type="text"):
    outputs = create_encoder(source).embed([EncoderInput(input_type, text) for text in TEXTS])
    return [output.features for output in outputs]


def make_source(directory, *file_names):
    """Return a source whose digest covers exactly `file_names`, as an earlier release would have stored it."""
    digests = b"".join(hashlib.sha256((directory / name).read_bytes()).digest() for name in file_names)
    digest = hashlib.sha256(digests).hexdigest()
    return {"backbone": str(directory), "revision": None, "weights": digest, "items": "text", "chunked": True}


def remove_weights(path, substring):
    save_file({key: value for key, value in load_file(path).items() if substring not in key}, path)


@pytest.mark.parametrize("layout", ["dense", "static", "nested static", "router", "router head"])
def test_features_match_library_and_digest_covers_all_weights(tmp_path, layout):
    model, directory = save_model(tmp_path, layout)
    source = describe_backbone(str(directory))
    np.testing.assert_allclose(embed_texts(source), model.encode_document(TEXTS), atol=1e-4)
    np.testing.assert_allclose(embed_texts(source, "words"), model.encode_query(TEXTS), atol=1e-4)
    digests = {source["weights"]}
    paths = list(directory.rglob("*.safetensors"))
    for path in paths:
        save_file({key: value + 1 for key, value in load_file(path).items()}, path)
        digests.add(describe_backbone(str(directory))["weights"])
    assert len(digests) == len(paths) + 1 > 1


@pytest.mark.parametrize("layout", ["static", "router"])
def test_model_without_root_config_loads_from_hub_cache(tmp_path, monkeypatch, layout):
    _, directory = save_model(tmp_path, layout)
    repository = tmp_path / "cache/models--maker--backbone"
    for name in ("refs", "snapshots"):
        (repository / name).mkdir(parents=True)
    directory.copy(repository / "snapshots" / ("a" * 40))
    (repository / "refs/main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: pytest.fail("The cache is complete."))
    assert describe_backbone("maker/backbone")["weights"] == describe_backbone(str(directory))["weights"]


@pytest.mark.parametrize("name", ["router_config.json", "query_0_StaticEmbedding/tokenizer.json"])
def test_error_names_missing_router_file(tmp_path, name):
    _, directory = save_model(tmp_path, "router")
    (directory / name).unlink()
    with pytest.raises(InvalidInput, match=f"lacks {name}"):
        describe_backbone(str(directory))


@pytest.mark.parametrize(("layout", "subdirectory"), [("plain", ""), ("router", "document_0_Transformer")])
def test_transformer_may_lack_only_unused_pooler(tmp_path, layout, subdirectory):
    model, directory = save_model(tmp_path, layout)
    path = directory / subdirectory / "model.safetensors"
    remove_weights(path, "pooler")
    np.testing.assert_allclose(embed_texts(describe_backbone(str(directory))), model.encode_document(TEXTS), atol=1e-4)
    remove_weights(path, "query.weight")
    with pytest.raises(InvalidInput, match=r"lacks weights, such as encoder\.layer\.0\.attention\.self\.query\.weight"):
        describe_backbone(str(directory))


def test_missing_pooler_is_rejected_if_its_output_is_used(tmp_path):
    directory = Path(save_sentence_model(tmp_path))
    config_path = directory / "sentence_bert_config.json"
    config = json.loads(config_path.read_text())
    config["modality_config"]["text"]["method_output_name"] = "pooler_output"
    config_path.write_text(json.dumps(config | {"module_output_name": "sentence_embedding"}))
    modules_path = directory / "modules.json"
    modules_path.write_text(json.dumps(json.loads(modules_path.read_text())[:1]))
    remove_weights(directory / "model.safetensors", "pooler")
    with pytest.raises(InvalidInput, match=r"lacks weights, such as pooler\.dense"):
        describe_backbone(str(directory))


def test_stored_source_with_missing_weights_is_rejected(tmp_path):
    _, directory = save_model(tmp_path, "plain")
    remove_weights(directory / "model.safetensors", "query.weight")
    with pytest.raises(InvalidInput, match="lacks weights"):
        embed_texts(make_source(directory, *NETWORK_FILES, *CONFIG_FILES))


def test_pickled_weights_are_rejected_except_for_stored_source(tmp_path):
    model, directory = save_model(tmp_path, "dense")
    (directory / "2_Dense/model.safetensors").unlink()
    torch.save(model[2].state_dict(), directory / "2_Dense/pytorch_model.bin")
    with pytest.raises(InvalidInput, match=r"lacks 2_Dense/model\.safetensors.*pickle"):
        describe_backbone(str(directory))
    source = make_source(directory, *NETWORK_FILES, "2_Dense/config.json", "3_Normalize/config.json", *CONFIG_FILES)
    np.testing.assert_allclose(embed_texts(source), model.encode_document(TEXTS), atol=1e-4)


def test_digest_covers_vocabulary_only_without_tokenizer_json_and_legacy_digests_match(tmp_path):
    model, directory = save_model(tmp_path, "plain")
    (directory / "vocab.txt").write_text("\n".join(TOKEN_VOCABULARY))
    assert describe_backbone(str(directory)) == make_source(directory, *NETWORK_FILES, *CONFIG_FILES)
    (directory / "tokenizer.json").unlink()
    old_source = make_source(directory, *NETWORK_FILES, *(name for name in CONFIG_FILES if name != "tokenizer.json"))
    np.testing.assert_allclose(embed_texts(old_source), model.encode_document(TEXTS), atol=1e-4)
    source = describe_backbone(str(directory))
    (directory / "vocab.txt").write_text("\n".join(TOKEN_VOCABULARY[::-1]))
    assert describe_backbone(str(directory))["weights"] != source["weights"]
