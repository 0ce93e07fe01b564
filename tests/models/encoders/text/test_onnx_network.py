"""The ONNX export of a text backbone: its features, its cache, and the fallback to torch."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.text_networks import generate_sentences, save_sentence_model
from zerobit.encoders import EncoderInput, create_encoder, describe_backbone, onnx_files
from zerobit.encoders.text import encoder, onnx_network, torch_network
from zerobit.encoders.text.tokenization import plan_batches

TEXTS = [" ".join(text.split()[: row % 8 + 1] * (row % 7 + 1)) for row, (text, _) in enumerate(generate_sentences(60))]


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("ZEROBIT_CACHE", str(tmp_path))
    monkeypatch.setenv("ZEROBIT_DEVICE", "cpu")
    monkeypatch.setenv("ZEROBIT_PRECISION", "float32")
    monkeypatch.setattr(onnx_files, "ONNX", replace(onnx_files.ONNX, min_parameter_count=0, max_cached_exports=2))
    return tmp_path / "networks"


def embed_texts(source, input_type="text"):
    encoder._load_cached_network.cache_clear()
    outputs = create_encoder(source).embed([EncoderInput(input_type, text) for text in TEXTS])
    return np.array([output.features for output in outputs])


def assert_matches_torch(source):
    source = {key: value for key, value in source.items() if key != "chunked"}
    reference = torch_network.TorchNetwork(torch_network.load_recorded_network(source, "cpu"))
    for input_type in ("text", "words"):
        np.testing.assert_allclose(
            embed_texts(source, input_type), reference.encode_texts(TEXTS, input_type), atol=1e-4
        )


@pytest.mark.parametrize("pooling", ["mean", "cls", "max"])
def test_export_matches_torch_and_is_rewritten_if_damaged(tmp_path, cache_directory, pooling):
    prompts = {"query": "query ", "document": "passage my "}
    source = describe_backbone(save_sentence_model(tmp_path, pooling=pooling, prompts=prompts))
    assert_matches_torch(source)
    (path,) = cache_directory.iterdir()
    assert describe_backbone(source["backbone"]) == source
    path.write_bytes(path.read_bytes()[:1000])
    assert_matches_torch(source)
    assert path.stat().st_size > 1000


@pytest.mark.parametrize("is_export_evicted", [False, True])
def test_batches_on_several_threads_keep_their_order(tmp_path, cache_directory, monkeypatch, is_export_evicted):
    source = describe_backbone(save_sentence_model(tmp_path))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    expected = embed_texts(source)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    network = onnx_network.load_cached_export(source)
    if is_export_evicted:
        next(cache_directory.iterdir()).unlink()
    short_rows = [row for row, text in enumerate(TEXTS) if len(text.split()) < 20]  # the others are split into chunks
    features = network.encode_texts([TEXTS[row] for row in short_rows], "text")
    np.testing.assert_allclose(features, expected[short_rows], atol=1e-5)
    assert "_single_thread_session" in vars(network._session)


def test_network_whose_export_differs_runs_in_torch(tmp_path, cache_directory):
    directory = save_sentence_model(tmp_path, prompts={"query": "query "})
    config_path = Path(directory, "1_Pooling", "config.json")
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"include_prompt": False}))
    assert_matches_torch(describe_backbone(directory))
    assert not cache_directory.exists()


@pytest.mark.parametrize(("max_int8_error", "is_quantized"), [(0.2, True), (1e-4, False)])
def test_int8_is_used_only_if_accurate_and_is_independent_of_the_batch(
    tmp_path, monkeypatch, max_int8_error, is_quantized
):
    source = describe_backbone(save_sentence_model(tmp_path))
    expected = embed_texts(source)
    cached_features = create_encoder(source).embed_cached(TEXTS)
    monkeypatch.delenv("ZEROBIT_PRECISION")
    monkeypatch.setattr(onnx_network, "ONNX_TEXT", replace(onnx_network.ONNX_TEXT, max_int8_error=max_int8_error))
    actual = embed_texts(source)
    error, spread = (np.linalg.norm(expected - other, axis=1).mean() for other in (actual, expected.mean(axis=0)))
    assert 1e-3 < error / spread < 0.1 if is_quantized else error == 0
    assert (create_encoder(source).embed_cached(TEXTS) != cached_features).any() == is_quantized
    single_features = [create_encoder(source).embed([EncoderInput("text", text)])[0].features for text in TEXTS]
    assert np.median(np.linalg.norm(actual - single_features, axis=1)) < 1e-5


def test_cached_exports_are_bounded_and_need_no_torch(tmp_path, cache_directory, monkeypatch):
    for seed in range(3):
        source = describe_backbone(save_sentence_model(tmp_path / str(seed), seed=seed))
        expected = embed_texts(source)[0]
    assert len(list(cache_directory.iterdir())) == 2
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    program = f"""
import os, sys
from zerobit.encoders import EncoderInput, create_encoder
print(create_encoder({source!r}).embed([EncoderInput("text", {TEXTS[0]!r})])[0].features.tolist())
assert "torch" not in sys.modules and os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""
    output = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True).stdout
    np.testing.assert_allclose(json.loads(output), expected, atol=1e-4)


@given(st.lists(st.integers(1, 300), min_size=1, max_size=80))
def test_batches_cover_each_text_once_within_the_budget(token_counts):
    token_counts = np.array(token_counts)
    batches = plan_batches(token_counts, 64, 256)
    assert sorted(np.concatenate(batches)) == list(range(len(token_counts)))
    assert all(len(rows) == 1 or len(rows) * token_counts[rows].max() <= 256 for rows in batches)
