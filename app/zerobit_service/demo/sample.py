"""Writes the drawings as image directories and a class table, in the layout of a user's own training data."""

import csv
import random
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import zerobit
from zerobit.encoders.image import shapes
from zerobit.errors import InvalidInput
from zerobit_service.demo.drawings import COLORS, COUNTS, DRAWING_CLASSES, PATTERNS, SHAPES, DrawingClass, draw_image
from zerobit_service.retraining.training_data import compute_file_records
from zerobit_service.retraining.training_files import TrainingFiles


def _compute_partition_index(drawing_class: DrawingClass) -> int:
    """Return a value from 0 to 3. A partition has one shape for each combination of count, pattern and colour."""
    shift = (
        COUNTS.index(drawing_class.count_name)
        + PATTERNS.index(drawing_class.pattern)
        + list(COLORS).index(drawing_class.color)
    )
    return (SHAPES.index(drawing_class.shape) - shift) % len(SHAPES)


def _list_partition(index: int) -> list[DrawingClass]:
    return [drawing_class for drawing_class in DRAWING_CLASSES if _compute_partition_index(drawing_class) == index]


TRAINED_CLASSES = _list_partition(0)
UNSEEN_CLASS = DrawingClass("two", "striped", "blue", "star")  # not in any class table
TRAINING_IMAGES_PER_CLASS = 8
TEST_IMAGES_PER_CLASS = 3
_JPEG_QUALITY = 95


def _write_images(directory: Path, classes: Iterable[DrawingClass], images_per_class: int, rng: random.Random) -> None:
    for drawing_class in classes:
        class_directory = directory / drawing_class.name
        class_directory.mkdir(parents=True)
        for index in range(images_per_class):
            draw_image(drawing_class, rng).save(class_directory / f"{index}.jpg", quality=_JPEG_QUALITY)


def _write_class_table(path: Path, classes: Iterable[DrawingClass]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        # The reader sorts categories by name, so each count has its own yes/no column to keep the numeric order.
        writer.writerow(["class", "shape", "colour", "pattern", *(f"count: {count_name}" for count_name in COUNTS)])
        for drawing_class in classes:
            count_cells = ("yes" if count_name == drawing_class.count_name else "no" for count_name in COUNTS)
            writer.writerow(
                [drawing_class.name, drawing_class.shape, drawing_class.color, drawing_class.pattern, *count_cells]
            )


def train_demo_model(directory: Path) -> Path:
    """Write images and a class table to `directory`, train a model on them, and return the model file's path."""
    image_directory = directory / "pictures"
    class_table_path = directory / "classes.csv"
    model_path = directory / "model.zb"
    _write_images(image_directory, TRAINED_CLASSES, TRAINING_IMAGES_PER_CLASS, random.Random(0))
    _write_class_table(class_table_path, TRAINED_CLASSES)
    dataset = zerobit.load_dataset(image_directory, class_table_path, backbone=shapes.SHAPES_BACKBONE_NAME)
    model = zerobit.train(dataset, method="gaussian", hash="itq")
    file_records = compute_file_records(TrainingFiles(image_directory, class_table_path))
    model.replace_provenance(replace(model.provenance, files=file_records)).save(model_path)
    return model_path


def write_sample_files(directory: Path) -> None:
    """Write the tutorial's `photos/train`, `photos/test`, `classes.csv`, unlabelled `collection` and `query.jpg`."""
    if directory.exists() and any(directory.iterdir()):
        raise InvalidInput(f"{directory} is not empty. Choose a new or empty directory for the sample files.")
    rng = random.Random(0)
    described_classes = TRAINED_CLASSES + _list_partition(1)[::3]
    _write_images(directory / "photos" / "train", TRAINED_CLASSES, TRAINING_IMAGES_PER_CLASS, rng)
    _write_images(directory / "photos" / "test", described_classes, TEST_IMAGES_PER_CLASS, rng)
    _write_class_table(directory / "classes.csv", described_classes)
    (directory / "collection").mkdir()
    for index, drawing_class in enumerate(rng.sample(DRAWING_CLASSES * 2, 2 * len(DRAWING_CLASSES))):
        draw_image(drawing_class, rng).save(directory / "collection" / f"{index:03}.jpg", quality=_JPEG_QUALITY)
    draw_image(UNSEEN_CLASS, rng).save(directory / "query.jpg", quality=_JPEG_QUALITY)
