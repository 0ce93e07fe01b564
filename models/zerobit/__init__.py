"""Zero-shot hashing: learn from described classes, then recognise and retrieve classes that have no examples."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from zerobit.common.devices import use_device
from zerobit.errors import InvalidInput, MissingExtra, UnreadableFile, ZerobitError

if TYPE_CHECKING:
    from zerobit.data.dataset import Dataset
    from zerobit.data.dataset_builders import dataset_of_texts, embed_texts
    from zerobit.data.readers import load_dataset
    from zerobit.evaluation.protocol import evaluate
    from zerobit.model import Model
    from zerobit.model.classes import Classes
    from zerobit.training import train
    from zerobit.training.bootstrap import create_initial_model

# By default an idle OpenBLAS thread spins for a tenth of a second, on a core that the database or a backbone needs.
# This is the base-2 logarithm of the cycles. OpenBLAS reads it when numpy or scipy is first imported.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "18")

__all__ = [
    "Classes",
    "Dataset",
    "InvalidInput",
    "MissingExtra",
    "Model",
    "UnreadableFile",
    "ZerobitError",
    "create_initial_model",
    "dataset_of_texts",
    "embed_texts",
    "evaluate",
    "load_dataset",
    "train",
    "use_device",
]

# Imported lazily, so that `zerobit --help` does not import numpy.
_MODULES_BY_EXPORT = {
    "Classes": "model.classes",
    "Dataset": "data.dataset",
    "Model": "model",
    "create_initial_model": "training.bootstrap",
    "dataset_of_texts": "data.dataset_builders",
    "embed_texts": "data.dataset_builders",
    "evaluate": "evaluation.protocol",
    "load_dataset": "data.readers",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_EXPORT:
        raise AttributeError(f"module 'zerobit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"zerobit.{_MODULES_BY_EXPORT[name]}"), name)
