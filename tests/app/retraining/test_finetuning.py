"""Retraining a catalog of synthetic texts with fine-tuning, on a tiny random network."""

from dataclasses import replace

import numpy as np
import pytest

import zerobit
from tests.support.text_networks import TOPICS, generate_sentences, save_sentence_model
from zerobit import InvalidInput, Model
from zerobit.data.readers import load_dataset
from zerobit_service import Catalog
from zerobit_service.catalog.facade import get_engine
from zerobit_service.contract.maintenance import Export
from zerobit_service.retraining.texts import TextLookup
from zerobit_service.transfer.evidence import RetrainingEvidence

CLASS_NAMES = list(TOPICS)[:6]
TEXTS, LABELS = map(list, zip(*generate_sentences(240), strict=True))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    backbone = save_sentence_model(tmp_path_factory.mktemp("backbone"))
    return zerobit.train(zerobit.dataset_of_texts(TEXTS, classes=CLASS_NAMES, backbone=backbone), hash="itq")


def confirm_rows(catalog, rows):
    catalog.confirm(
        [{"id": row, **({"class": LABELS[row]} if LABELS[row] in CLASS_NAMES else {"none": True})} for row in rows]
    )


def test_items_without_texts_are_reported(local, model):
    labels = [label if label in CLASS_NAMES else None for label in LABELS]
    local.upsert(range(240), zerobit.embed_texts(model, TEXTS), classes=labels)
    with pytest.raises(InvalidInput, match="240 items, examples or earlier training rows have only features"):
        local.retrain(finetune=True)


def test_tuned_weights_are_served_backed_up_exported_and_removable(tmp_path, model):
    with Catalog.open(tmp_path / "catalog", model) as catalog:
        catalog.upsert(range(240), texts=TEXTS)
        catalog.put_class(CLASS_NAMES[0], texts=TEXTS[:1])
        audited_rows = [int(item["id"]) for item in catalog.audit(60, seed=0)["items"]]
        confirm_rows(catalog, {*audited_rows, *range(40)})
        rejected_row = max(set(range(240)) - {*audited_rows})
        catalog.confirm([{"id": rejected_row, "not": CLASS_NAMES[1]}])

        get_engine(catalog).execute_request(Export(tmp_path / "data.npz", "dataset", evidence=True))
        exported, lookup = (
            load_dataset(tmp_path / "data.npz"),
            TextLookup(RetrainingEvidence.load(tmp_path / "data.npz"), None),
        )
        exported = replace(exported, texts=lookup.find_texts(exported.features), split=["train"] * len(exported.labels))
        dataset, rejected = lookup.add_rejected_rows(exported, model)
        counts = {text: count for text, count in zip(dataset.texts, rejected.sum(axis=1), strict=True) if count}
        other_rows = [row for row in range(40) if LABELS[row] not in CLASS_NAMES and row not in audited_rows]
        assert counts == {TEXTS[rejected_row]: 1, **{TEXTS[row]: 6 for row in other_rows}}

        old_features = catalog.get_item("0", features=True)["features"]
        result = catalog.retrain(finetune=True, force=True)
        assert result["new_accuracy"] == pytest.approx(100 * catalog.quality()["accuracy"]["estimate"], abs=5)
        assert catalog.quality()["audit"]["counted"] == 60
        features = catalog.get_item("0", features=True)["features"]
        assert np.abs(np.subtract(features, old_features)).max() > 1e-3
        catalog.put_class(LABELS[7])
        exported_model = Model.from_bytes(catalog.classifier_file())
        np.testing.assert_allclose(zerobit.embed_texts(exported_model, TEXTS[0])[0], features, atol=1e-4)
        name_embedding = exported_model.class_text_embeddings[exported_model.class_names.index(LABELS[7])]
        np.testing.assert_allclose(
            zerobit.embed_texts(exported_model, LABELS[7], as_words=True)[0], name_embedding, atol=1e-4
        )
        catalog.backup(tmp_path / "catalog.backup")
    Catalog.restore(tmp_path / "catalog.backup", tmp_path / "restored")
    with Catalog.open(tmp_path / "restored") as catalog:
        catalog.upsert(["new"], texts=TEXTS[:1])
        np.testing.assert_allclose(catalog.get_item("new", features=True)["features"], features, atol=1e-4)
        catalog.retrain(finetune=False, force=True)
        assert catalog.model.backbone_weights is None
        np.testing.assert_allclose(catalog.get_item("new", features=True)["features"], old_features, atol=1e-4)
