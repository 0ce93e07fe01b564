"""Tests how checkpoints are located, downloaded and verified, against a fake hub."""

import selectors
import shutil
import socket
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

from tests.support.image_networks import SAMPLE_IMAGES, VIT_CONFIG, build_network, save_network
from zerobit import InvalidInput
from zerobit.encoders import describe_backbone
from zerobit.encoders.image import pretrained

HUB_ID = "maker/backbone"
REVISION = "a" * 40


class FakeHub:
    """One remote repository and its snapshot in the hub client's cache. Only `snapshot_download` is replaced."""

    def __init__(self, root):
        self.remote_directory = Path(
            save_network(build_network("ViTModel", VIT_CONFIG), root / "published", max_shard_size="30KB")
        )
        repository = root / "cache/models--maker--backbone"
        self.snapshot_directory = repository / "snapshots" / REVISION
        shutil.copytree(self.remote_directory, self.snapshot_directory)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(REVISION)
        self.is_online = True
        self.download_count = 0

    def snapshot_download(self, name, *, local_files_only=False, **_):
        """Like the real function, return a partial snapshot when offline."""
        assert name == HUB_ID
        if self.is_online and not local_files_only:
            self.download_count += 1
            shutil.copytree(self.remote_directory, self.snapshot_directory, dirs_exist_ok=True)
        return str(self.snapshot_directory)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = FakeHub(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.snapshot_download", hub.snapshot_download)
    return hub


def test_download_succeeds_with_very_large_hub_timeout(hub, monkeypatch):
    def download_after_polling(*args, **options):
        """Poll a socket with the hub's timeout, as httpcore2 does when it connects."""
        local_socket, peer_socket = socket.socketpair()
        with local_socket, peer_socket, selectors.DefaultSelector() as selector:
            selector.register(local_socket, selectors.EVENT_WRITE)
            selector.select(huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT)
        return hub.snapshot_download(*args, **options)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr("huggingface_hub.snapshot_download", download_after_polling)
    (hub.snapshot_directory / "config.json").unlink()
    assert (describe_backbone(HUB_ID)["revision"], hub.download_count) == (REVISION, 1)


@pytest.mark.parametrize(
    "missing_pattern", ["config.json", "preprocessor_config.json", "model-00002-*", "*.index.json"]
)
def test_hub_is_contacted_only_for_incomplete_cache(hub, missing_pattern):
    source = describe_backbone(HUB_ID)
    features = pretrained.load_image_backbone(source).embed_images(SAMPLE_IMAGES)
    assert (source["revision"], hub.download_count) == (REVISION, 0)
    (path,) = hub.snapshot_directory.glob(missing_pattern)
    path.unlink()
    assert describe_backbone(HUB_ID) == source
    path.unlink()
    np.testing.assert_array_equal(pretrained.load_image_backbone(source).embed_images(SAMPLE_IMAGES), features)
    assert hub.download_count == 2


def test_offline_error_names_the_missing_file(hub):
    hub.is_online = False
    (hub.snapshot_directory / "preprocessor_config.json").unlink()
    with pytest.raises(InvalidInput, match=r"lacks preprocessor_config\.json"):
        describe_backbone(HUB_ID)


def test_digest_matches_with_or_without_unused_weight_files(hub):
    (hub.remote_directory / "open_clip_model.safetensors").write_bytes(b"never read")
    source_without_extra_file = describe_backbone(HUB_ID)
    features = pretrained.load_image_backbone(source_without_extra_file).embed_images(SAMPLE_IMAGES)
    hub.snapshot_download(HUB_ID)
    np.testing.assert_array_equal(
        pretrained.load_image_backbone(source_without_extra_file).embed_images(SAMPLE_IMAGES), features
    )
    source_with_extra_file = describe_backbone(HUB_ID)
    (hub.snapshot_directory / "open_clip_model.safetensors").unlink()
    np.testing.assert_array_equal(
        pretrained.load_image_backbone(source_with_extra_file).embed_images(SAMPLE_IMAGES), features
    )


def test_preprocessing_can_be_nested_in_processor_config(tmp_path):
    source = describe_backbone(save_network(build_network("ViTModel", VIT_CONFIG), tmp_path))
    preprocessor_path = tmp_path / "preprocessor_config.json"
    (tmp_path / "processor_config.json").write_text(f'{{"image_processor": {preprocessor_path.read_text()}}}')
    preprocessor_path.unlink()
    assert describe_backbone(str(tmp_path)) == source


def test_truncated_weights_are_rejected(tmp_path):
    save_network(build_network("ViTModel", VIT_CONFIG), tmp_path)
    (tmp_path / "model.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:-100])
    with pytest.raises(InvalidInput, match="Cannot use the backbone"):
        describe_backbone(str(tmp_path))


def test_changed_weights_are_rejected_and_environment_overrides_location(tmp_path, monkeypatch):
    source = describe_backbone(save_network(build_network("ViTModel", VIT_CONFIG), tmp_path / "backbone"))
    features = pretrained.load_image_backbone(source).embed_images(SAMPLE_IMAGES)
    shutil.copytree(tmp_path / "backbone", tmp_path / "original")
    save_network(build_network("ViTModel", VIT_CONFIG, seed=1), tmp_path / "backbone")
    with pytest.raises(InvalidInput, match="not those the model was trained with"):
        pretrained.load_image_backbone(source)
    monkeypatch.setenv("ZEROBIT_BACKBONE", str(tmp_path / "original"))
    np.testing.assert_array_equal(pretrained.load_image_backbone(source).embed_images(SAMPLE_IMAGES), features)
