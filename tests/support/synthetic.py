"""Generates synthetic datasets with a known ground truth."""

import io
from dataclasses import replace
from itertools import compress

import numpy as np
from PIL import Image

from zerobit.data.dataset import Dataset


def _make_jpeg():
    buffer = io.BytesIO()
    Image.new("RGB", (8, 8), "teal").save(buffer, "JPEG")
    return buffer.getvalue()


JPEG_BYTES = _make_jpeg()


def make_synthetic_dataset(
    seed=0, class_count=30, unseen_count=6, dims=48, attribute_count=12, rows_per_class=20, noise=0.4
):
    """Return a dataset whose class means are a linear function of the class attributes, plus Gaussian `noise`.

    The last `unseen_count` classes have only `test_unseen` rows. Every fifth row of the others is `test_seen`.
    """
    rng = np.random.default_rng(seed)
    attributes = rng.random((class_count, attribute_count)).astype(np.float32)
    class_means = (attributes - 0.5) @ rng.normal(size=(attribute_count, dims))
    labels = np.repeat(np.arange(class_count), rows_per_class)
    features = class_means[labels] + noise * rng.normal(size=(len(labels), dims))
    split = np.where(np.arange(len(labels)) % rows_per_class % 5 == 4, "test_seen", "train")
    return Dataset(
        features=features.astype(np.float32),
        labels=labels,
        class_names=tuple(f"class{index:02}" for index in range(class_count)),
        attributes=attributes,
        attribute_names=tuple(f"attribute{index:02}" for index in range(attribute_count)),
        split=np.where(labels >= class_count - unseen_count, "test_unseen", split),
    )


def make_text_embedding_dataset(
    seed=0, class_count=30, unseen_count=6, dims=48, rows_per_class=20, noise=0.7, modality_gap=0.0
):
    """Return a dataset without attributes, in which a class's text embedding is its mean plus Gaussian `noise`.

    `modality_gap` scales two random offsets, one added to all features and one to all text embeddings.
    """
    rng = np.random.default_rng(seed)
    dataset = make_synthetic_dataset(seed, class_count, unseen_count, dims, rows_per_class=rows_per_class)
    class_means = rng.normal(size=(class_count, dims))
    item_offset, text_offset = modality_gap * rng.normal(size=(2, dims))
    features = item_offset + class_means[dataset.labels] + noise * rng.normal(size=dataset.features.shape)
    text_embeddings = text_offset + class_means + noise * rng.normal(size=class_means.shape)
    return replace(
        dataset, features=features.astype(np.float32), attributes=None, attribute_names=(), words=text_embeddings
    )


def make_multimodal_dataset(seed=0, row_count=1_200, dims=24, noise=0.5):
    """Return shuffled rows of four classes with 1, 4, 7 and 12 modes. The last quarter are test rows.

    A class's text embedding describes only its first mode.
    """
    rng = np.random.default_rng(seed)
    mode_labels = np.repeat(np.arange(4), (1, 4, 7, 12))
    means = rng.normal(size=(len(mode_labels), dims))
    weights = 1 / np.sqrt(np.bincount(mode_labels))[mode_labels]
    modes = rng.choice(len(means), row_count, p=weights / weights.sum())
    return Dataset(
        features=(means[modes] + noise * rng.normal(size=(row_count, dims))).astype(np.float32),
        labels=mode_labels[modes],
        class_names=tuple(f"class{index}" for index in range(4)),
        words=means[np.searchsorted(mode_labels, np.arange(4))],
        split=np.where(np.arange(row_count) < 0.75 * row_count, "train", "test_seen"),
    )


def make_multi_label_dataset(seed=0, row_count=900, class_count=6, dims=32, noise=0.8):
    """Return rows that are the sum of their classes' means, plus Gaussian `noise`. Each class has a quarter.

    A class's text embedding is its mean plus noise. The last third are test rows.
    """
    rng = np.random.default_rng(seed)
    means, label_matrix = rng.normal(size=(class_count, dims)), rng.random((row_count, class_count)) < 0.25
    return Dataset(
        features=(label_matrix @ means + noise * rng.normal(size=(row_count, dims))).astype(np.float32),
        class_names=tuple("abcdefghijklmnop"[:class_count]),
        words=means + noise * rng.normal(size=means.shape),
        split=np.where(np.arange(row_count) < 2 * row_count // 3, "train", "test_seen"),
        label_matrix=label_matrix,
    )


def list_label_sets(dataset):
    return [list(compress(dataset.class_names, row)) for row in dataset.label_matrix == 1]
