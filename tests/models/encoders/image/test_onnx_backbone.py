"""The ONNX exports of an image backbone's towers: their features, and the fallback to torch."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from tests.support.image_networks import (
    IMAGE_SIZE,
    SAMPLE_IMAGES,
    VIT_CONFIG,
    build_network,
    encode_png,
    save_network,
    transformers,
)
from tests.support.text_networks import TOPICS, save_dual_encoder
from zerobit.encoders import EncoderInput, create_encoder, describe_backbone, onnx_files
from zerobit.encoders.image import pretrained

IMAGE_INPUTS = [EncoderInput("image", encode_png(image)) for image in SAMPLE_IMAGES * 2]


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("ZEROBIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("ZEROBIT_DEVICE", "cpu")
    monkeypatch.setattr(onnx_files, "ONNX", replace(onnx_files.ONNX, min_parameter_count=0))
    return tmp_path / "cache" / "networks"


def embed_inputs(source, inputs):
    return np.array([output.features for output in create_encoder(source).embed(inputs)])


@pytest.mark.parametrize(("processor_name", "is_exported"), [("Bit", True), ("ViT", True), ("ConvNext", False)])
def test_image_features_match_torch(tmp_path, cache_directory, processor_name, is_exported):
    """ConvNext's processor has a step that the export lacks."""
    square_size = {"height": IMAGE_SIZE, "width": IMAGE_SIZE}
    options = {
        "Bit": {"size": {"shortest_edge": IMAGE_SIZE + 9}, "crop_size": square_size},
        "ViT": {"size": square_size},
        "ConvNext": {"size": {"shortest_edge": IMAGE_SIZE}},
    }
    processor = getattr(transformers, f"{processor_name}ImageProcessorPil")(**options[processor_name])
    source = describe_backbone(save_network(build_network("Dinov2Model", VIT_CONFIG), tmp_path, processor))
    expected = pretrained.load_image_backbone(source).embed_images(SAMPLE_IMAGES * 2)
    np.testing.assert_allclose(embed_inputs(source, IMAGE_INPUTS), expected, atol=1e-4)
    assert cache_directory.exists() == is_exported


@pytest.mark.parametrize("class_name", ["SiglipModel", "CLIPModel"])
def test_both_towers_match_torch_and_then_need_no_torch(tmp_path, class_name):
    source = describe_backbone(save_dual_encoder(tmp_path, class_name)[0])
    texts = [*(topic.upper() for topic in TOPICS), " ".join(TOPICS) * 9]
    inputs = [IMAGE_INPUTS[0], *(EncoderInput("words", text) for text in texts)]
    backbone = pretrained.load_image_backbone(source)
    text_features = backbone.embed_texts(texts, pretrained.load_tokenizer(source, backbone))
    expected = np.r_[backbone.embed_images(SAMPLE_IMAGES[:1]), text_features]
    np.testing.assert_allclose(embed_inputs(source, inputs), expected, atol=1e-4)
    program = f"""
import sys
from zerobit.encoders import EncoderInput, create_encoder
print([output.features.tolist() for output in create_encoder({source!r}).embed({inputs!r})])
assert "torch" not in sys.modules
"""
    output = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True).stdout
    np.testing.assert_allclose(json.loads(output), expected, atol=1e-4)
