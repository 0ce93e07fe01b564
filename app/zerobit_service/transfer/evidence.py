"""The arrays that retraining needs beside a dataset export, to compare two models. They share its `.npz` file."""

import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import orjson
import xxhash

from zerobit.evaluation.audit import MIN_EVIDENCE_LABELS


def hash_features(features: np.ndarray) -> list[int]:
    """Return a 64-bit hash of each row, as float32."""
    return [xxhash.xxh3_64_intdigest(np.asarray(row, np.float32).tobytes()) for row in features]


class RetrainingEvidence(NamedTuple):
    collection_features: np.ndarray  # (rows, dims): a sample of the items whose labels are not in the dataset
    audit_features: np.ndarray  # (audited items with features, dims); training must not see their labels
    audit_is_counted: np.ndarray  # bool (audited items with features,): it counts, and may belong to a class
    audit_labels: np.ndarray  # (counted,) class names; "" for a skipped item
    audit_predicted: np.ndarray  # (counted,) class names
    audit_unscorable_count: np.ndarray  # a scalar: the counted items that were deleted or have no features
    texts_json: np.ndarray  # uint8; see `parse_texts`

    @property
    def has_audit(self) -> bool:
        return bool(np.count_nonzero(self.audit_labels) >= MIN_EVIDENCE_LABELS)

    def parse_texts(self) -> tuple[dict[int, str], dict[str, list[str]]]:
        """Return the texts of all those rows by `hash_features`, and the rejected classes of unconfirmed texts."""
        text_pairs, rejected_by_text = orjson.loads(self.texts_json.tobytes())
        return dict(text_pairs), rejected_by_text

    def append_to_file(self, path: Path) -> None:
        with zipfile.ZipFile(path, "a") as archive:
            for name, array in self._asdict().items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    np.save(file, array)

    @classmethod
    def load(cls, path: Path) -> RetrainingEvidence:
        with np.load(path) as archive:
            return cls(*(archive[name] for name in cls._fields))
