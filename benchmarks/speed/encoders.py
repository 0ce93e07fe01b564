"""Importing images and texts, beside a plain loop over the same backbone in float32."""

import csv
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer

import zerobit
from benchmarks.speed.common import format_ratio, print_header, print_row, time_once
from zerobit.data.feature_readers import open_features
from zerobit.encoders import checkpoints
from zerobit.model.networks import l2_normalize

BATCH_SIZE = 16


def load_plain_image_encoder(name):
    directory = checkpoints.find_checkpoint(name)
    processor = transformers.AutoImageProcessor.from_pretrained(directory, backend="pil")
    network = transformers.AutoModel.from_pretrained(directory).eval()

    @torch.inference_mode()
    def embed_images(paths):
        batches = (paths[start : start + BATCH_SIZE] for start in range(0, len(paths), BATCH_SIZE))
        inputs = (
            processor([Image.open(path).convert("RGB") for path in batch], return_tensors="pt") for batch in batches
        )
        return torch.cat([network(**batch).pooler_output for batch in inputs]).numpy()

    return embed_images


def compare_encoders(name, model, path, plain, item_count):
    """Times exclude loading the network, and the cache is empty."""
    with tempfile.TemporaryDirectory() as os.environ["ZEROBIT_CACHE"]:
        features = []
        our_seconds = time_once(
            lambda: features.append(np.concatenate([chunk.features for chunk in open_features(path, model)]))
        )
    peer_seconds = time_once(lambda: features.append(plain()))
    our_classes, peer_classes = (
        model.classify(model.embed(batch), model.builtin_classes(), 1).indices for batch in features
    )
    min_cosine = f"{(l2_normalize(features[0]) * l2_normalize(features[1])).sum(axis=1).min():.4f}"
    rates = (
        f"{item_count / peer_seconds:.1f}",
        f"{item_count / our_seconds:.1f}",
        format_ratio(peer_seconds / our_seconds),
    )
    print_row(name, *rates, min_cosine, f"{(our_classes == peer_classes).sum():,} of {item_count:,}")


def benchmark_encoders(scale):
    data = Path(os.environ["ZEROBIT_DATA"])
    print_header("Items a second", "Plain", "zerobit", "Ratio", "Lowest cosine", "Same class")
    model = zerobit.train(zerobit.load_dataset(data / "photos/seen", data / "photos/attributes.csv"))
    plain, paths = load_plain_image_encoder(model.source["backbone"]), sorted((data / "photos/unseen").rglob("*.jpg"))
    plain(paths[:2])
    compare_encoders("Small photos", model, data / "photos/unseen", lambda: plain(paths), len(paths))
    with tempfile.TemporaryDirectory() as directory:
        large_paths = [Path(directory, f"{number:03}.jpg") for number in range(len(paths[::4]))]
        for path, copy in zip(paths[::4], large_paths, strict=True):
            Image.open(path).convert("RGB").resize((4_000, 3_000)).save(copy, quality=92)
        compare_encoders(
            "Every fourth, enlarged to 12 megapixels", model, directory, lambda: plain(large_paths), len(large_paths)
        )

    model = zerobit.train(zerobit.load_dataset(data / "banking77.csv"))
    with (data / "banking77.csv").open(newline="") as file:
        texts = [record["text"] for record in csv.DictReader(file)][::2]
    network = SentenceTransformer(model.source["backbone"])
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "texts.txt")).write_text(
            "\n".join(texts := [" ".join(text.split()) for text in texts])
        )
        compare_encoders("Short texts", model, path, lambda: network.encode(texts), len(texts))
