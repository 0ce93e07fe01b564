"""Reads what retraining needs beside the dataset: the audit, a sample of the collection, and the texts."""

from collections.abc import Sequence

import numpy as np
import orjson

from zerobit.classifier.sample import NO_CLASS
from zerobit_service.catalog.auditing.state import AuditState
from zerobit_service.catalog.classes.registry import ClassRegistry
from zerobit_service.catalog.encoder_service import can_embed_input
from zerobit_service.contract.values import NO_CLASS_NAME
from zerobit_service.store.reader import READ_BATCH_SIZE, CatalogReader
from zerobit_service.transfer.datasets import sample_unlabeled_keys
from zerobit_service.transfer.evidence import RetrainingEvidence, hash_features


def read_retraining_evidence(reader: CatalogReader, registry: ClassRegistry, state: AuditState) -> RetrainingEvidence:
    model, evidence = registry.model, state.score_evidence(registry.predictor)
    features, counted_keys = reader.read_features(state.rows.keys), state.rows.keys[state.counted.rows]
    may_have_class, has_features = evidence.labels != NO_CLASS, np.isin(counted_keys, features.keys)
    rows = np.flatnonzero(may_have_class & has_features)
    rows = rows[counted_keys[rows].argsort()]
    names = np.array([*registry.adapted_classes.names, ""])  # UNLABELED indexes the end
    unlabeled_keys = sample_unlabeled_keys(reader)
    return RetrainingEvidence(
        reader.read_features(unlabeled_keys).matrix.reshape(-1, model.dims),
        features.matrix.reshape(-1, model.dims),
        np.isin(features.keys, counted_keys[rows]),
        names[evidence.labels[rows]],
        names[evidence.predicted[rows]],
        np.sum(may_have_class & ~has_features),
        np.frombuffer(orjson.dumps(_read_texts(reader, registry, np.r_[unlabeled_keys, state.rows.keys])), np.uint8),
    )


def _read_texts(
    reader: CatalogReader, registry: ClassRegistry, extra_keys: np.ndarray
) -> tuple[list[tuple[int, str]], dict[str, Sequence[str]]]:
    """Return the content of `texts_json` for the examples, the labelled items and those of `extra_keys`."""
    text_by_hash: dict[int, str] = {}
    rejected_by_text: dict[str, Sequence[str]] = {}
    if not can_embed_input(registry.model, "text"):
        return [], {}
    for _, description, examples in reader.read_classes():
        if description and examples is not None:  # their order is not recorded, but they all have one label
            hashes = hash_features(examples.reshape(-1, registry.model.dims))
            text_by_hash |= zip(hashes, reader.read_example_texts(description), strict=False)
    labeled_keys = reader.list_labeled_keys()
    keys = np.union1d(labeled_keys, extra_keys)
    for batch in np.split(keys, range(READ_BATCH_SIZE, len(keys), READ_BATCH_SIZE)):
        texts = reader.read_texts(batch)
        features = reader.read_features(list(texts))
        text_by_hash |= zip(hash_features(features.matrix), map(texts.__getitem__, features.keys), strict=True)
        for key, ((confirmed, rejected), _) in reader.read_labels(np.intersect1d(list(texts), labeled_keys)).items():
            if confirmed in (None, NO_CLASS_NAME):
                rejected_by_text[texts[key]] = registry.adapted_classes.names if confirmed else rejected
    return list(text_by_hash.items()), rejected_by_text
