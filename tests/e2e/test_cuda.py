"""Runs every kind of network on a CUDA GPU, and compares the results with the CPU's."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import zerobit
from tests.support.image_networks import (
    DUAL_ENCODER_CONFIG,
    NAFLEX_CONFIG,
    SAMPLE_IMAGES,
    VIT_CONFIG,
    build_network,
    encode_png,
    save_network,
    torch,
)
from tests.support.processes import ServerProcess, run_cli
from tests.support.synthetic import make_synthetic_dataset
from tests.support.text_networks import TOPICS, generate_sentences, save_dual_encoder, save_sentence_model
from zerobit import InvalidInput
from zerobit.encoders import EncoderInput, create_encoder, describe_backbone, precision
from zerobit.model.networks import l2_normalize
from zerobit_service import Client

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")

IMAGES = [encode_png(image.rotate(angle)) for image in SAMPLE_IMAGES for angle in range(0, 360, 45)]
TEXTS, LABELS = map(list, zip(*generate_sentences(240), strict=True))


def run_on_device(device, function):
    """Return `function()`, and assert that it allocated GPU memory if and only if `device` is not the CPU."""
    initial_bytes = torch.cuda.memory_stats().get("allocated_bytes.all.allocated", 0)
    with zerobit.use_device(device):
        result = function()
    allocated_bytes = torch.cuda.memory_stats().get("allocated_bytes.all.allocated", 0) - initial_bytes
    assert allocated_bytes == 0 if device == "cpu" else allocated_bytes > 2**16  # more than `resolve_device` allocates
    return result


def embed_on_device(device, backbone, inputs):
    outputs = run_on_device(device, lambda: create_encoder(describe_backbone(backbone)).embed(inputs))
    return l2_normalize(np.array([output.features for output in outputs]))


@pytest.mark.parametrize(
    ("class_name", "config"),
    [
        ("Dinov2Model", VIT_CONFIG),
        ("ViTMAEModel", VIT_CONFIG),
        ("Siglip2VisionModel", NAFLEX_CONFIG | {"vision_use_head": False}),
        ("CLIPModel", DUAL_ENCODER_CONFIG),
        ("ResNetModel", {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}),
    ],
)
def test_image_features_match_the_cpu(tmp_path, class_name, config):
    backbone = save_network(build_network(class_name, config), tmp_path)
    inputs = [EncoderInput("image", image) for image in IMAGES]
    expected = embed_on_device("cpu", backbone, inputs)
    np.testing.assert_allclose(embed_on_device("cuda", backbone, inputs), expected, atol=5e-3)


@pytest.mark.parametrize("device", ["auto", "cuda", "cuda:0"])
def test_text_features_match_the_cpu(tmp_path, device):
    backbone = save_sentence_model(tmp_path)
    inputs = [EncoderInput(input_type, text) for text in TEXTS for input_type in ("text", "words")]
    expected = embed_on_device("cpu", backbone, inputs)
    np.testing.assert_allclose(embed_on_device(device, backbone, inputs), expected, atol=1e-4)


@pytest.mark.parametrize("item_type", ["image", "text"])
def test_bfloat16_features_are_rounded_and_close_to_float32(tmp_path, monkeypatch, item_type):
    if not precision.has_native_bfloat16(torch.device("cuda")):
        pytest.skip("this GPU has no bfloat16")
    monkeypatch.setattr(precision, "BFLOAT16", replace(precision.BFLOAT16, min_parameter_count=0))
    backbone = save_dual_encoder(tmp_path)[0] if item_type == "image" else save_sentence_model(tmp_path)
    inputs = [EncoderInput(item_type, content) for content in (IMAGES if item_type == "image" else TEXTS)]
    inputs += [EncoderInput("words", topic) for topic in TOPICS]
    monkeypatch.setenv("ZEROBIT_PRECISION", "bfloat16")
    actual = embed_on_device("cuda", backbone, inputs)
    monkeypatch.setenv("ZEROBIT_PRECISION", "float32")
    errors = np.linalg.norm(actual - embed_on_device("cpu", backbone, inputs), axis=1)
    assert 1e-4 < np.median(errors) <= errors.max() < 0.05


@pytest.mark.parametrize("method", ["gaussian", "vcb", "vpb", "srs", "brs"])
def test_training_is_reproducible_and_as_accurate_as_on_the_cpu(method):
    """With "gaussian", the only network is the learned hash."""
    dataset = make_synthetic_dataset()
    options = {"method": method, "hash": "learned" if method == "gaussian" else "itq"}
    cpu_model, gpu_model, repeated_model = (
        run_on_device(device, lambda: zerobit.train(dataset, **options)) for device in ("cpu", "cuda", "cuda")
    )
    expected, actual = (zerobit.evaluate(model, dataset).figures for model in (cpu_model, gpu_model))
    for figure in ("zsl", "harmonic", "map"):
        assert actual[figure] >= expected[figure] - 2
    assert repeated_model.digest == gpu_model.digest


def test_index_beyond_the_last_gpu_is_rejected():
    gpu_count = torch.cuda.device_count()
    with pytest.raises(InvalidInput, match=f"the number of visible GPUs is {gpu_count}"):
        zerobit.train(make_synthetic_dataset(), device=f"cuda:{gpu_count}")


def test_server_on_the_gpu_finds_items_stored_on_the_cpu_without_importing_torch(tmp_path):
    dataset = zerobit.dataset_of_texts(TEXTS, classes=list(TOPICS), backbone=save_sentence_model(tmp_path))
    zerobit.train(dataset, hash="itq").save(tmp_path / "model.zb")
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    run_cli("import", "catalog", "texts.txt", "--model", "model.zb", "--device", "cpu", cwd=tmp_path)
    with ServerProcess(tmp_path / "catalog", "--device", "cuda") as server, Client(server.url) as client:
        client.refit_hash()
        results = client.search_batch(texts=TEXTS[:20], k=1)["results"]
        assert [result["hits"][0]["text"] for result in results] == TEXTS[:20]
        assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()


def test_backbone_tuned_on_the_gpu_gives_the_same_features_on_the_cpu(tmp_path):
    dataset = zerobit.dataset_of_texts(TEXTS, classes=list(TOPICS), backbone=save_sentence_model(tmp_path))
    model = run_on_device("cuda", lambda: zerobit.train(dataset, hash="itq", finetune=True))
    expected = run_on_device("cpu", lambda: zerobit.embed_texts(model, TEXTS))
    assert np.abs(expected - dataset.features).max() > 0
    np.testing.assert_allclose(run_on_device("cuda", lambda: zerobit.embed_texts(model, TEXTS)), expected, atol=5e-3)
