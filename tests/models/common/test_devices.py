"""Tests the device setting, and that it reaches every network. tests/e2e/test_cuda.py runs them on a GPU."""

import numpy as np
import pytest

import zerobit
from tests.support.image_networks import SAMPLE_IMAGES, VIT_CONFIG, build_network, encode_png, save_network, torch
from tests.support.text_networks import save_sentence_model
from zerobit import InvalidInput
from zerobit.common import devices
from zerobit.encoders import EncoderInput, create_encoder, describe_backbone
from zerobit.encoders.image.encoder import MAX_DECODED_IMAGES
from zerobit.encoders.image.pretrained import ImageBackbone
from zerobit.hashing import contrastive
from zerobit.training import refit_hash

UNAVAILABLE_DEVICE = "cuda:99"
UNAVAILABLE_MESSAGE = "cannot use the device 'cuda:99'"


@pytest.fixture(scope="module")
def image_backbone(tmp_path_factory):
    return save_network(build_network("Dinov2Model", VIT_CONFIG), tmp_path_factory.mktemp("image"))


@pytest.fixture(scope="module")
def text_backbone(tmp_path_factory):
    return save_sentence_model(tmp_path_factory.mktemp("text"))


def test_innermost_block_takes_precedence_over_the_environment(monkeypatch):
    assert devices.get_device_setting() is None
    monkeypatch.setenv("ZEROBIT_DEVICE", "cuda:1")
    with zerobit.use_device(torch.device("cpu")):
        with zerobit.use_device("auto"), zerobit.use_device(None):
            assert devices.get_device_setting() == "auto"
        assert devices.get_device_setting() == "cpu"
    assert devices.get_device_setting() == "cuda:1"


@pytest.mark.parametrize(("has_cuda", "expected"), [(False, "cpu"), (True, "cuda")])
def test_default_is_cuda_if_it_is_available(monkeypatch, has_cuda, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    assert devices.resolve_device() == expected


@pytest.mark.parametrize("name", ["gpu", "CUDA", "cuda:", "cuda:-1", "cuda:256", "cuda:0,1", "meta"])
def test_invalid_name_is_rejected_in_argument_and_environment(monkeypatch, name):
    message = f"ZEROBIT_DEVICE to be auto, cpu, cuda.*got '{name}'"
    with pytest.raises(InvalidInput, match=message), zerobit.use_device(name):
        pass
    monkeypatch.setenv("ZEROBIT_DEVICE", name)
    with pytest.raises(InvalidInput, match=message):
        devices.resolve_device()


@pytest.mark.parametrize("item_type", ["image", "text"])
def test_backbones_follow_the_setting_after_they_are_loaded(request, monkeypatch, item_type):
    name = request.getfixturevalue(f"{item_type}_backbone")
    inputs = [EncoderInput(item_type, encode_png(SAMPLE_IMAGES[0]) if item_type == "image" else "topic1")]
    monkeypatch.setenv("ZEROBIT_DEVICE", UNAVAILABLE_DEVICE)
    with zerobit.use_device("cpu"):
        encoder = create_encoder(describe_backbone(name))
        assert len(encoder.embed(inputs)) == 1
    with pytest.raises(InvalidInput, match=UNAVAILABLE_MESSAGE):
        encoder.embed(inputs)
    with pytest.raises(InvalidInput, match=UNAVAILABLE_MESSAGE):
        describe_backbone(name)


def test_training_and_refitting_follow_the_setting(monkeypatch, planted, planted_model, quick_train):
    monkeypatch.setenv("ZEROBIT_DEVICE", UNAVAILABLE_DEVICE)
    stages = []
    with pytest.raises(InvalidInput, match=UNAVAILABLE_MESSAGE):
        zerobit.train(planted, progress=lambda stage, _: stages.append(stage))
    assert stages == []
    with pytest.raises(InvalidInput, match=UNAVAILABLE_MESSAGE):
        refit_hash(planted_model, planted.features)
    assert quick_train(planted, "vcb", device="cpu").provenance.device == "cpu"


def test_learned_hash_in_torch_matches_numpy(monkeypatch, planted, planted_model):
    features = planted.features[::10]
    expected = refit_hash(planted_model, features).encode(features)
    monkeypatch.setattr(contrastive, "_select_array_namespace", lambda: (torch, "cpu"))
    actual = refit_hash(planted_model, features).encode(features)
    assert np.unpackbits(actual ^ expected).mean() < 0.02


def test_images_are_embedded_in_batches_and_in_order(monkeypatch, image_backbone):
    encoder = create_encoder(describe_backbone(image_backbone))
    images = [image.rotate(angle) for image in SAMPLE_IMAGES for angle in range(0, 360, 45)]
    inputs = [EncoderInput("image", encode_png(image)) for image in images]
    expected = [encoder.embed([encoder_input])[0] for encoder_input in inputs]
    batch_sizes = []
    embed_images = ImageBackbone.embed_images

    def record_and_embed_images(self, images):
        batch_sizes.append(len(images))
        return embed_images(self, images)

    monkeypatch.setattr(ImageBackbone, "embed_images", record_and_embed_images)
    features, thumbnails = zip(*encoder.embed(inputs), strict=True)
    assert batch_sizes == [MAX_DECODED_IMAGES, len(inputs) - MAX_DECODED_IMAGES]
    assert list(thumbnails) == [output.thumbnail for output in expected]
    np.testing.assert_allclose(features, [output.features for output in expected], atol=1e-3)
    with pytest.raises(InvalidInput, match=r"Image 24 \(counting from 0\)"):
        encoder.embed([*inputs, EncoderInput("image", b"text")])
