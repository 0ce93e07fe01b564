"""Recovers the texts behind retraining's feature rows, for a backbone whose weights change."""

from dataclasses import replace

import numpy as np

from zerobit.data.dataset import UNLABELED, Dataset
from zerobit.data.dataset_builders import embed_texts
from zerobit.errors import InvalidInput
from zerobit.model import Model
from zerobit_service.transfer.evidence import RetrainingEvidence, hash_features


class TextLookup:
    """The texts of the catalog's rows and of the earlier training data, by their features under the current model."""

    def __init__(self, evidence: RetrainingEvidence, previous_dataset: Dataset | None) -> None:
        self._text_by_hash, self._rejected_by_text = evidence.parse_texts()
        if previous_dataset is not None and previous_dataset.texts:
            self._text_by_hash |= zip(hash_features(previous_dataset.features), previous_dataset.texts, strict=True)

    def find_texts(self, features: np.ndarray) -> tuple[str, ...]:
        hashes = hash_features(features)
        if missing_count := sum(row_hash not in self._text_by_hash for row_hash in hashes):
            raise InvalidInput(
                f"Changing the backbone's weights needs every row's text, and {missing_count:,} items, examples or "
                "earlier training rows have only features."
            )
        return tuple(map(self._text_by_hash.__getitem__, hashes))

    def add_rejected_rows(self, dataset: Dataset, model: Model) -> tuple[Dataset, np.ndarray]:
        """Add the items with rejections that `dataset` lacks, and return it with bool `(rows, classes)` rejections."""
        if texts := sorted(self._rejected_by_text.keys() - dataset.texts):
            dataset = replace(
                dataset,
                features=np.r_[dataset.features, embed_texts(model, texts)],
                labels=np.r_[dataset.labels, np.full(len(texts), UNLABELED)],
                split=np.append(np.asarray(dataset.split), ["train"] * len(texts)),
                texts=(*dataset.texts, *texts),
            )
        rejected = np.zeros((len(dataset.texts), len(dataset.class_names)), bool)
        for row, text in enumerate(dataset.texts):
            if names := self._rejected_by_text.get(text):
                rejected[row] = np.isin(dataset.class_names, names)
        return dataset, rejected

    def convert_features(self, features: np.ndarray, new_model: Model, new_dataset: Dataset) -> np.ndarray:
        """Return the rows of `features` as the backbone of `new_model` embeds them. `new_dataset` already has some."""
        texts, rows = self.find_texts(features), dict(zip(new_dataset.texts, new_dataset.features, strict=True))
        if missing_texts := sorted(set(texts) - rows.keys()):
            rows |= zip(missing_texts, embed_texts(new_model, missing_texts), strict=True)
        return np.array([rows[text] for text in texts], np.float32).reshape(-1, new_model.dims)
