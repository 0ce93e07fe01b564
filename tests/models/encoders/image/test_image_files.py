"""Tests image decoding, thumbnails, image directories and the feature cache."""

import dataclasses
import io
import logging
import struct
import subprocess
import sys
import warnings
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.support.chunks import concatenate_chunk_features
from zerobit import InvalidInput, load_dataset
from zerobit.data.feature_readers import open_features
from zerobit.encoders import EncoderInput, create_encoder, describe_backbone
from zerobit.encoders.image import encoder, image_files, shapes
from zerobit.encoders.image.pretrained import ImageBackbone

RED = (255, 0, 0)
WHITE = (255, 255, 255)


def encode_image(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def make_noise_image(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (40, 48, 3), np.uint8))


@pytest.mark.parametrize(
    ("content", "expected_color"),
    [
        pytest.param(encode_image(Image.new("L", (8, 8), 90)), (90, 90, 90), id="greyscale"),
        pytest.param(encode_image(Image.new("I;16", (8, 8), 90 * 257)), (90, 90, 90), id="16-bit"),
        pytest.param(encode_image(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), RED, id="CMYK"),
        pytest.param(encode_image(Image.new("RGBA", (8, 8), (0, 0, 0, 0))), WHITE, id="transparent"),
        pytest.param(encode_image(Image.new("P", (8, 8), 0), "GIF", transparency=0), WHITE, id="transparent palette"),
    ],
)
def test_decode_image_converts_each_mode_to_rgb(content, expected_color):
    np.testing.assert_allclose(image_files.decode_image(content).getpixel((4, 4)), expected_color, atol=2)


def encode_16_bit_color_png(samples):
    """Pillow cannot write 16-bit colour PNG files."""
    height, width, channel_count = samples.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {3: 2, 4: 6}[channel_count], 0, 0, 0)
    scanlines = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(scanlines), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def encode_16_bit_color_tiff(samples, is_compressed):
    height, width, _ = samples.shape
    strip = samples.astype("<u2").tobytes()
    strip = zlib.compress(strip) if is_compressed else strip
    tags = {256: width, 257: height, 258: 16, 259: 8 if is_compressed else 1, 262: 2, 273: 8, 277: 3, 279: len(strip)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(strip)) + strip + struct.pack("<H", len(tags)) + entries + bytes(4)


def encode_row(values, dtype, image_format="TIFF"):
    return encode_image(Image.fromarray(np.array([values], dtype)), image_format)


@pytest.mark.parametrize(
    ("content", "expected", "expected_in_version_1"),
    [
        pytest.param(encode_row([0, 51, 255], "u2", "PNG"), [0, 51, 255], [0, 0, 1], id="8 of 16 bits"),
        pytest.param(encode_row([0, 341, 1023], "u2", "PNG"), [0, 85, 255], [0, 1, 4], id="10 of 16 bits"),
        pytest.param(encode_row([0, 819, 3276], "u2", "PNG"), [0, 51, 204], [0, 3, 13], id="12 of 16 bits"),
        pytest.param(encode_row([0, 5461, 16383], ">u2"), [0, 85, 255], [0, 21, 64], id="14 of 16 bits"),
        pytest.param(encode_row([0, 257, 16448], "u2", "PNG"), [0, 1, 64], [0, 1, 64], id="16 bits"),
        pytest.param(encode_row([0, 0.2, 0.6], "f4"), [0, 51, 153], [0, 51, 153], id="unit floats"),
        pytest.param(encode_row([-1, -0.6, 1], "f4"), [0, 51, 255], [0, 0, 255], id="negative floats"),
        pytest.param(encode_row([-0.05, -0.04, -0.01], "f4"), [0, 51, 204], [0, 0, 0], id="only negative floats"),
        pytest.param(encode_row([-1000, -600, 1000], "i4"), [0, 51, 255], [0, 0, 255], id="negative integers"),
        pytest.param(encode_row([np.nan, 0.2, np.inf], "f4"), [0, 51, 255], [0, 0, 255], id="non-finite floats"),
        pytest.param(encode_row([[255, 255], [0, 0]], "u1", "PNG"), [255, 0], [255, 255], id="white with alpha"),
        pytest.param(encode_row([[255, 51], [0, 0]], "u1", "PNG"), [51, 0], [255, 255], id="translucent white"),
        pytest.param(encode_row([[9, 255], [255, 0]], "u1", "PNG"), [9, 255], [9, 255], id="dark with alpha"),
    ],
)
def test_decode_image_scales_gray_levels_by_decoding_version(content, expected, expected_in_version_1):
    assert np.asarray(image_files.decode_image(content))[0, :, 0].tolist() == expected
    assert np.asarray(image_files.decode_image(content, version=1))[0, :, 0].tolist() == expected_in_version_1


@pytest.mark.parametrize(
    "encode",
    [
        pytest.param(encode_16_bit_color_png, id="PNG"),
        pytest.param(lambda rgb: encode_16_bit_color_png(np.insert(rgb, 3, 65535, axis=2)), id="PNG with alpha"),
        pytest.param(lambda rgb: encode_16_bit_color_tiff(rgb, is_compressed=False), id="TIFF"),
        pytest.param(lambda rgb: encode_16_bit_color_tiff(rgb, is_compressed=True), id="compressed TIFF"),
    ],
)
@pytest.mark.parametrize("bit_depth", [12, 14, 16])
def test_decode_image_scales_16_bit_color_by_inferred_bit_depth(encode, bit_depth):
    expected = np.asarray(make_noise_image(0))
    samples = (expected / 255 * (2**bit_depth - 1)).round().astype(np.uint16)
    np.testing.assert_array_equal(image_files.decode_image(encode(samples)), expected)
    np.testing.assert_array_equal(image_files.decode_image(encode(samples), version=1), samples >> 8)


@pytest.mark.parametrize("image_format", ["PNG", "WEBP", "JPEG"])
@pytest.mark.parametrize("exif", [b"not a TIFF header", b"II*\0\x08"])
def test_decode_image_ignores_malformed_exif(image_format, exif):
    decoded = image_files.decode_image(encode_image(make_noise_image(0), image_format, exif=b"Exif\0\0" + exif))
    np.testing.assert_array_equal(decoded, Image.open(io.BytesIO(encode_image(make_noise_image(0), image_format))))


def test_decode_image_applies_orientation_despite_another_malformed_exif_tag():
    orientation = struct.pack("<HHII", 0x0112, 3, 1, 6)
    resolution = struct.pack("<HHI4s", 0x011A, 2, 4, b"abc")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution + bytes(4)
    np.testing.assert_array_equal(
        image_files.decode_image(encode_image(make_noise_image(0), exif=exif)), np.rot90(make_noise_image(0), -1)
    )


def test_thumbnail_is_upright_and_has_no_metadata():
    rotated_image = Image.new("RGB", (600, 300), WHITE)
    rotated_image.paste(RED, (0, 0, 300, 300))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.Base.Make] = "secret camera"
    thumbnail = image_files.make_thumbnail(
        image_files.decode_image(encode_image(rotated_image, "JPEG", exif=exif, comment="secret note"))
    )
    assert b"secret" not in thumbnail
    assert b"Exif" not in thumbnail
    thumbnail_image = Image.open(io.BytesIO(thumbnail))
    assert thumbnail_image.size == (128, 256)
    np.testing.assert_allclose(thumbnail_image.getpixel((64, 20)), RED, atol=3)


@pytest.mark.parametrize(
    ("make_content", "reason"),
    [
        (lambda: b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "not an image"),
        (lambda: encode_image(make_noise_image(0), "JPEG")[:900], "damaged"),
        (lambda: encode_image(make_noise_image(0))[:900], "damaged"),
        (lambda: encode_image(Image.new("1", (9500, 9500))), "80 megapixels"),
        (lambda: encode_image(Image.new("1", (1, 5000))), "one side"),
        (lambda: bytes(image_files.MAX_IMAGE_BYTES + 1), "40 MB"),
    ],
)
def test_embed_rejects_invalid_image_with_its_index(make_content, reason):
    with pytest.raises(InvalidInput, match=f"Image 1 .*{reason}"):
        create_encoder({"backbone": shapes.SHAPES_BACKBONE_NAME}).embed(
            [EncoderInput("image", encode_image(make_noise_image(0))), EncoderInput("image", make_content())]
        )


def test_embed_rejects_text_item():
    with pytest.raises(InvalidInput, match="The text cannot be used: this model reads only images"):
        create_encoder({"backbone": shapes.SHAPES_BACKBONE_NAME}).embed(
            [EncoderInput("text", encode_image(make_noise_image(0)))]
        )


@pytest.mark.parametrize("source", [{}, {"name": "resnet"}, {"backbone": "a note in a dataset file"}])
def test_create_encoder_returns_none_for_precomputed_features(source):
    assert create_encoder(source) is None


def test_encoder_is_created_and_pickled_without_importing_torch():
    script = """
import pickle, sys
from zerobit.encoders import create_encoder
encoder = create_encoder({"backbone": "a/b", "revision": "c", "weights": "d", "preprocessing": {}})
assert pickle.loads(pickle.dumps(encoder)) == encoder
assert (encoder.item_type, encoder.is_pretrained) == ("image", True)
assert not {"torch", "transformers"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A directory with a class table, three images in `photos`, and an empty feature cache."""
    monkeypatch.setenv("ZEROBIT_CACHE", str(tmp_path / "cache"))
    (tmp_path / "table.csv").write_text("class,legs\nhen,2\nPolar bear,4\nsnake,0\n")
    for seed, name in enumerate(["hen/a.png", "hen/farm/b.PNG", "polar_bear/c.png"]):
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "photos" / name).write_bytes(encode_image(make_noise_image(seed)))
    return tmp_path


def load_image_dataset(workspace, backbone=shapes.SHAPES_BACKBONE_NAME):
    return load_dataset(workspace / "photos", workspace / "table.csv", str(backbone))


def test_load_dataset_logs_and_skips_unreadable_image(workspace, caplog):
    for name in ("broken.jpg", "._a.png", "notes.txt"):
        (workspace / "photos/hen" / name).write_text("not an image")
    with caplog.at_level(logging.WARNING):
        dataset = load_image_dataset(workspace)
    assert [message.split(":")[0] for message in caplog.messages] == ["Skipped hen/broken.jpg"]
    assert [dataset.class_names[label] for label in dataset.labels] == ["hen", "hen", "polar_bear"]
    assert dataset.seen.tolist() == [True, True, False]
    reader = open_features(workspace / "photos", dataset)
    assert [name for chunk in reader for name in chunk.ids] == ["hen/a.png", "hen/farm/b.PNG", "polar_bear/c.png"]
    assert len(reader.skip_messages) == 1


def test_load_dataset_rejects_directory_that_mismatches_class_table(workspace):
    (workspace / "photos/hen").rename(workspace / "photos/hens")
    with pytest.raises(InvalidInput, match=r"no row for 'hens'.*'hen'"):
        load_image_dataset(workspace)
    make_noise_image(0).save(workspace / "photos/loose.png")
    with pytest.raises(InvalidInput, match=r"one subdirectory per class.*loose\.png"):
        load_image_dataset(workspace)


def test_has_image_files_leaves_no_directory_handle_open(workspace):
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        assert image_files.has_image_files(workspace / "photos")
    assert caught_warnings == []


def save_backbone(directory, class_name="ViTForImageClassification"):
    from tests.support.image_networks import (  # this import skips the test if torch is not installed
        VIT_CONFIG,
        build_network,
        save_network,
    )

    save_network(build_network(class_name, VIT_CONFIG), directory)
    return directory


def test_queries_use_preprocessing_recorded_at_training(workspace):
    backbone = save_backbone(workspace / "backbone")
    dataset = load_image_dataset(workspace, backbone)
    config_path = backbone / "preprocessor_config.json"
    config_path.write_text(config_path.read_text().replace("0.5", "0.1"))
    encoder._load_cached_backbone.cache_clear()
    (query,) = create_encoder(dataset.source).embed([EncoderInput("image", encode_image(make_noise_image(2)))])
    np.testing.assert_allclose(query.features, dataset.features[2], atol=1e-5)
    assert not np.allclose(load_image_dataset(workspace, backbone).features, dataset.features, atol=1e-3)


def test_only_changed_images_and_corrupt_cache_entries_are_recomputed(workspace, monkeypatch):
    backbone = save_backbone(workspace / "backbone")
    original = load_image_dataset(workspace, backbone)
    embedded_images = []
    embed_images = ImageBackbone.embed_images

    def record_and_embed_images(self, images):
        embedded_images.extend(images)
        return embed_images(self, images)

    monkeypatch.setattr(ImageBackbone, "embed_images", record_and_embed_images)
    np.testing.assert_array_equal(load_image_dataset(workspace, backbone).features, original.features)
    assert len(embedded_images) == 0
    entry_path = next(path for path in (workspace / "cache").rglob("*") if path.is_file())
    entry_path.write_bytes(entry_path.read_bytes()[:-4])
    np.testing.assert_allclose(load_image_dataset(workspace, backbone).features, original.features, atol=1e-5)
    assert len(embedded_images) == 1
    make_noise_image(9).save(workspace / "photos/hen/a.png")
    assert not np.allclose(load_image_dataset(workspace, backbone).features[0], original.features[0], atol=1e-3)
    assert len(embedded_images) == 2


@pytest.mark.parametrize("is_pretrained", [False, True])
def test_source_without_decoding_key_uses_version_1_and_separate_cache_entries(workspace, is_pretrained):
    samples = np.asarray(make_noise_image(0).convert("L"), np.uint16)
    path = workspace / "12-bit.png"
    Image.fromarray(samples * 16).save(path)
    current_source = describe_backbone(
        str(save_backbone(workspace / "backbone")) if is_pretrained else shapes.SHAPES_BACKBONE_NAME
    )
    old_source = {key: value for key, value in current_source.items() if key != "decoding"}
    for source, white_level in ((current_source, 4095), (old_source, 65535)):
        image_encoder = create_encoder(source)
        equivalent_8_bit_png = encode_image(
            Image.fromarray((samples * (16 * 255 / white_level)).round().astype(np.uint8))
        )
        expected, actual = image_encoder.embed(
            [EncoderInput("image", equivalent_8_bit_png), EncoderInput("image", path.read_bytes())]
        )
        np.testing.assert_allclose(actual.features, expected.features, atol=1e-5)
        np.testing.assert_allclose(image_encoder.embed_files([path])[0].features, expected.features, atol=1e-5)


def test_embed_rejects_unknown_decoding_version():
    with pytest.raises(InvalidInput, match="version 3, which needs a newer release"):
        create_encoder({"backbone": shapes.SHAPES_BACKBONE_NAME, "decoding": 3}).embed(
            [EncoderInput("image", encode_image(make_noise_image(0)))]
        )


def test_copied_backbone_shares_cache_entries(workspace):
    backbone = save_backbone(workspace / "backbone")
    for directory in (backbone, backbone.copy(workspace / "copy")):
        load_image_dataset(workspace, directory)
    assert sum(path.is_file() for path in (workspace / "cache").rglob("*")) == 3


def test_cache_entries_are_separate_for_each_pooling(workspace):
    dataset = load_image_dataset(workspace, save_backbone(workspace / "backbone", "IJepaModel"))
    default_pooling_dataset = dataclasses.replace(
        dataset, source={key: value for key, value in dataset.source.items() if key != "pooling"}
    )
    assert not np.allclose(
        concatenate_chunk_features(open_features(workspace / "photos", default_pooling_dataset)),
        dataset.features,
        atol=1e-3,
    )
    np.testing.assert_array_equal(
        concatenate_chunk_features(open_features(workspace / "photos", dataset)), dataset.features
    )
