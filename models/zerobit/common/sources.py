"""Compares feature sources by the keys of a `source` record that determine the features."""

import hashlib
from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from zerobit.errors import InvalidInput

TUNED_KEY = "tuned"  # in the record of a fine-tuned backbone: the SHA-256 of its weights
CHUNKED_KEY = "chunked"  # true if long texts are embedded in chunks. Without it they are truncated

# A record holds only a digest. Each live model or dataset with tuned weights lists them here, where encoders find them.
_tuned_weights = WeakValueDictionary[str, np.ndarray]()


def has_digest(source: Mapping[str, Any]) -> bool:
    """Whether `source` records a pretrained backbone. A dataset file may instead hold any description of one."""
    return source.keys() >= {"backbone", "revision", "weights"} and (
        "preprocessing" in source or source.get("items") == "text"
    )


def get_source_identity(source: Mapping[str, Any]) -> dict[str, Any]:
    """`source` without its `name` and, if a digest identifies the weights, without their path and hub revision."""
    ignored_keys = ("name", "backbone", "revision") if has_digest(source) else ("name",)
    return {key: value for key, value in source.items() if key not in ignored_keys}


def is_same_source(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether features from the two are comparable. Without a digest, two different `name` values are two sources."""
    names = [source["name"] for source in (first, second) if "name" in source and not has_digest(source)]
    # A truncated text's features remain comparable with those of whole texts.
    first, second = (get_source_identity(source) | {CHUNKED_KEY: None} for source in (first, second))
    return first == second and all(name == names[0] for name in names)


def attach_tuned_weights(source: Mapping[str, Any], weights: np.ndarray) -> dict[str, Any]:
    """Return the record of the backbone in `source` after fine-tuning. The caller must keep `weights` alive."""
    tuned_source = {**source, TUNED_KEY: hashlib.sha256(weights.data).hexdigest()}
    register_tuned_weights(tuned_source, weights)
    return tuned_source


def register_tuned_weights(source: Mapping[str, Any], weights: np.ndarray | None) -> np.ndarray | None:
    """Make `weights` available by the digest in `source`. Return this process's one copy of them, if it has any."""
    if not isinstance(digest := source.get(TUNED_KEY), str):
        return None
    if (known_weights := _tuned_weights.get(digest)) is not None or weights is None:
        return known_weights
    if hashlib.sha256(weights.data).hexdigest() != digest:
        raise InvalidInput("The fine-tuned weights do not match their digest. Restore the file, or train again.")
    return _tuned_weights.setdefault(digest, weights)


def get_base_source(source: Mapping[str, Any]) -> dict[str, Any]:
    """Return the record of the backbone as it was before any fine-tuning."""
    return {key: value for key, value in source.items() if key != TUNED_KEY}
