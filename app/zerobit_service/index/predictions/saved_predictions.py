"""Keeps a segment's predictions in its directory, so that a restart with the same classes need not compute them."""

from pathlib import Path

import numpy as np

from zerobit_service.index.array_cache import load_arrays, save_arrays
from zerobit_service.index.predictions.predictor import ClassPredictor
from zerobit_service.index.predictions.segment_predictions import SegmentPredictions, SlotOrderedItems, SoftmaxState

MIN_SAVED_LOGIT_COUNT = 50_000_000  # rows times components; fewer are computed about as fast as a file is written
_FILE_NAME = "predictions.npz"


def save_predictions(directory: Path, predictions: SegmentPredictions) -> None:
    """Replace the saved predictions, unless these are cheap to compute."""
    predictor = predictions.predictor
    if len(predictions.items.row_indices) * len(predictor.weights.gains) < MIN_SAVED_LOGIT_COUNT:
        return
    digest = np.frombuffer(predictor.digest, np.uint8)
    save_arrays(
        directory / _FILE_NAME, [digest, *predictions.softmax_state, predictions.top_rows, predictions.slack_bits]
    )


def load_predictions(directory: Path, items: SlotOrderedItems, predictor: ClassPredictor) -> SegmentPredictions | None:
    """Return None if the file is missing, damaged or for other classes."""
    arrays = load_arrays(directory / _FILE_NAME)
    if not arrays or arrays[0].tobytes() != predictor.digest:
        return None
    _, *softmax_state, top_rows, slack_bits = arrays
    return SegmentPredictions(items, predictor, SoftmaxState(*softmax_state), top_rows, slack_bits)
