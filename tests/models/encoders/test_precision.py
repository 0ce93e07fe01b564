"""Tests that bfloat16 and int8 features are within the tolerance of float32 features."""

import csv

import numpy as np
import pytest

from tests.support.image_networks import torch
from zerobit.encoders import EncoderInput, create_encoder, describe_backbone, precision
from zerobit.encoders.image import encoder as image_encoder
from zerobit.encoders.text import encoder as text_encoder
from zerobit.encoders.text.torch_network import load_recorded_network
from zerobit.model.networks import l2_normalize

MAX_BFLOAT16_ERROR = 0.08  # tighter than `precision.ROUNDING_TOLERANCE`, which must also cover int8


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", [image_encoder.DEFAULT_IMAGE_BACKBONE, text_encoder.DEFAULT_TEXT_BACKBONE])
def test_default_backbone_rounding_error_is_within_tolerance(data_dir, monkeypatch, name, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    if not precision.has_native_bfloat16(torch.device(device)):
        pytest.skip(f"this {device} device has no bfloat16")
    encoder = create_encoder(describe_backbone(name))
    images = [path.read_bytes() for path in sorted((data_dir / "photos").rglob("*.jpg"))[::100]]
    contents = images if encoder.item_type == "image" else ["my card is lost", "what is the exchange rate", "top up"]
    monkeypatch.setattr(text_encoder, "MIN_BFLOAT16_TEXT_COUNT", 1)
    monkeypatch.setattr(image_encoder, "MIN_BFLOAT16_IMAGE_COUNT", 1)
    inputs = [EncoderInput(encoder.item_type, content) for content in contents]

    def compute_features(device_setting, precision_setting):
        monkeypatch.setenv("ZEROBIT_DEVICE", device_setting)
        monkeypatch.setenv("ZEROBIT_PRECISION", precision_setting)
        image_encoder._load_cached_backbone.cache_clear()
        text_encoder._load_cached_network.cache_clear()
        return l2_normalize(np.array([output.features for output in encoder.embed(inputs)]))

    float32_features = compute_features("cpu", "float32")
    bfloat16_features = compute_features(device, "" if device == "cpu" else "bfloat16")
    mean_centroid_distance = np.linalg.norm(float32_features - float32_features.mean(axis=0), axis=1).mean()
    max_error = np.linalg.norm(float32_features - bfloat16_features, axis=1).max()
    assert 0 < max_error < MAX_BFLOAT16_ERROR * mean_centroid_distance


def test_default_text_backbone_runs_in_int8_within_tolerance(data_dir, monkeypatch):
    with (data_dir / "banking77.csv").open(encoding="utf-8", newline="") as file:
        texts = [row["text"] for row in csv.DictReader(file)][::70]
    monkeypatch.setenv("ZEROBIT_DEVICE", "cpu")
    monkeypatch.delenv("ZEROBIT_PRECISION", raising=False)
    source = describe_backbone(text_encoder.DEFAULT_TEXT_BACKBONE)
    text_encoder._load_cached_network.cache_clear()
    actual = [output.features for output in create_encoder(source).embed([EncoderInput("text", t) for t in texts])]
    expected = load_recorded_network(source, "cpu").encode(texts)
    spread = np.linalg.norm(expected - expected.mean(axis=0), axis=1).mean()
    assert 0.01 < np.linalg.norm(expected - actual, axis=1).max() / spread < precision.ROUNDING_TOLERANCE
