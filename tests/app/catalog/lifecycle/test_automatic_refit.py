"""A catalog that starts empty refits its model as it fills."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

from tests.support.processes import wait_until
from tests.support.thread_server import serve_in_thread
from zerobit import create_initial_model
from zerobit.hashing import adapted
from zerobit.model.networks import make_affine
from zerobit.training import refitting
from zerobit_service import Catalog, Client
from zerobit_service.catalog import learning_scheduler
from zerobit_service.catalog.learning_scheduler import LearningScheduleConfig, LearningScheduler
from zerobit_service.catalog.lifecycle import automatic_refit, refit_candidate
from zerobit_service.errors import Conflict, ModelMismatch
from zerobit_service.runtime.worker import WorkerProcess

POLL_FOR_CHANGES = LearningScheduler._poll_for_changes  # saved before the autouse fixture disables it
DIMS, CLASS_COUNT, FIRST_REFIT = 16, 6, 64
RNG = np.random.default_rng(0)
LABELS = np.arange(300) % CLASS_COUNT
FEATURES = (RNG.normal(size=(CLASS_COUNT, DIMS))[LABELS] + 0.3 * RNG.normal(size=(len(LABELS), DIMS))).astype("f4")
NAMES = [f"class{label}" for label in range(CLASS_COUNT)]
INITIAL_MODEL = create_initial_model("features", dims=DIMS)


class InProcessWorker:
    """Replaces `WorkerProcess`, which takes seconds to start. `after_call` simulates writes during training."""

    after_call = staticmethod(lambda: None)

    def __init__(self, background):
        pass

    def call(self, function, *args, progress):
        result = function(*args)
        self.after_call()
        return result

    def close(self):
        pass


@pytest.fixture(autouse=True)
def fast_refits(monkeypatch):
    monkeypatch.setattr(automatic_refit, "WorkerProcess", InProcessWorker)
    monkeypatch.setattr(refit_candidate, "send_progress", lambda *_: None)
    monkeypatch.setattr(adapted, "ADAPTED_HASH", replace(adapted.ADAPTED_HASH, max_step_count=5))


@pytest.fixture
def catalog(tmp_path):
    """It has every class, and is due for its first refit."""
    with Catalog.open(tmp_path / "catalog", INITIAL_MODEL) as catalog:
        register_classes(catalog)
        fill_catalog(catalog, FIRST_REFIT)
        yield catalog


def register_classes(catalog, count=CLASS_COUNT):
    for label in range(count):
        catalog.put_class(NAMES[label], examples=FEATURES[label == LABELS][-2:])


def fill_catalog(catalog, item_count):
    catalog.upsert(list(map(str, range(item_count))), FEATURES[:item_count])


def predict_names(catalog):
    return [result["predictions"][0]["class"] for result in catalog.classify_batch(FEATURES, 1)["results"]]


def confirm_rows(catalog, rows):
    catalog.confirm([{"id": str(row), "class": NAMES[LABELS[row]]} for row in rows])


def test_refits_are_geometric_survive_restarts_and_stop(tmp_path, monkeypatch):
    monkeypatch.setattr(
        automatic_refit, "AUTOMATIC_REFIT", replace(automatic_refit.AUTOMATIC_REFIT, final_item_count=100)
    )
    digests, thresholds = [], []
    for item_count in (1, 63, 70, 104, 105, 300):
        with Catalog.open(tmp_path, INITIAL_MODEL) as catalog:
            register_classes(catalog)
            fill_catalog(catalog, item_count)
            assert catalog.learn()["up_to_date"]
            assert predict_names(catalog) == [NAMES[label] for label in LABELS]
            assert catalog.search(features=FEATURES[0], k=1)["hits"][0]["id"] == "0"
            digests.append(catalog.model.digest)
            thresholds.append(catalog.info()["refit_at_items"])
    assert list(map(digests.index, digests)) == [0, 0, 2, 2, 4, 4]
    assert thresholds == [64, 64, 105, 105, None, None]
    with pytest.raises(ModelMismatch):
        Catalog.open(tmp_path, create_initial_model("features", dims=DIMS + 1))


@pytest.mark.parametrize("class_count", [0, 1])
def test_refit_needs_no_classes(tmp_path, class_count):
    with Catalog.open(tmp_path, INITIAL_MODEL) as catalog:
        register_classes(catalog, class_count)
        fill_catalog(catalog, FIRST_REFIT)
        catalog.learn()
        assert not catalog.model.is_initial
        assert catalog.info()["classes"] == class_count
        register_classes(catalog)
        assert predict_names(catalog) == [NAMES[label] for label in LABELS]


def test_refit_keeps_labels_audit_and_policy_and_trains_on_no_label(catalog, tmp_path):
    audited_rows = [int(item["id"]) for item in catalog.audit(30)["items"]]
    confirm_rows(catalog, range(FIRST_REFIT))
    catalog.set_policy(0.8)
    code = catalog.get_item("0")["code"]
    catalog.learn()
    assert catalog.quality()["accuracy"]["sample_size"] == len(audited_rows)
    assert catalog.classify(features=FEATURES[-1])["accepted"]
    assert [item["class"] for item in catalog.list_items(limit=100)["items"]] == [NAMES[i] for i in LABELS[:64]]
    with pytest.raises(ModelMismatch, match="Encode it again"):
        catalog.search(code=code, model=INITIAL_MODEL.digest)
    with Catalog.open(tmp_path / "unlabelled", INITIAL_MODEL) as unlabeled_catalog:
        fill_catalog(unlabeled_catalog, FIRST_REFIT)
        unlabeled_catalog.learn()
        assert unlabeled_catalog.model.digest == catalog.model.digest


def test_classifier_is_committed_with_model(catalog, monkeypatch):
    confirm_rows(catalog, range(40))
    monkeypatch.setattr("zerobit_service.catalog.handlers.learning.LearningHandlers.run_learning", lambda *_: None)
    catalog.learn()
    assert not catalog.model.is_initial
    assert catalog.info()["learnt"]["classes"] == CLASS_COUNT


def test_less_accurate_model_changes_only_codes(catalog, monkeypatch):
    def fit_blind_model(model, features, *_):
        blind_projection = replace(model.space.feature_projection, steps=(make_affine(np.eye(DIMS)[0]),))
        return replace(model, space=replace(model.space, feature_projection=blind_projection))

    monkeypatch.setattr(refitting, "fit_collection_model", fit_blind_model)
    confirm_rows(catalog, range(FIRST_REFIT))
    catalog.learn()
    assert catalog.model.digest != INITIAL_MODEL.digest
    np.testing.assert_array_equal(*(model.compact(model.embed(FEATURES)) for model in (catalog.model, INITIAL_MODEL)))
    assert catalog.info()["refit_at_items"] == 96


def test_merged_class_keeps_its_items(catalog):
    catalog.put_class("class0", examples=FEATURES[LABELS == 0][-20:])
    catalog.merge_class("class1", "class0")
    catalog.learn()
    assert catalog.model.digest != INITIAL_MODEL.digest
    assert predict_names(catalog) == [NAMES[0 if label == 1 else label] for label in LABELS]


def test_writes_during_training_are_kept(catalog, monkeypatch):
    def write_to_catalog():
        catalog.rename_class("class0", "renamed")
        catalog.delete_class("class1")
        fill_catalog(catalog, 70)

    monkeypatch.setattr(InProcessWorker, "after_call", staticmethod(write_to_catalog))
    catalog.learn()
    assert not catalog.model.is_initial
    assert [summary["name"] for summary in catalog.list_classes()["classes"]] == [*NAMES[2:], "renamed"]
    assert catalog.get_item("66")["predicted"]["class"] == "renamed"


@pytest.mark.parametrize("is_during_training", [False, True])
def test_swapped_in_model_is_never_replaced(catalog, monkeypatch, is_during_training):
    if is_during_training:
        monkeypatch.setattr(InProcessWorker, "after_call", staticmethod(lambda: catalog.swap_model(catalog.model)))
    else:
        catalog.swap_model(catalog.model)
    with pytest.raises(Conflict, match="was swapped") if is_during_training else nullcontext():
        catalog.learn()
    catalog.learn()
    assert (catalog.model.digest, catalog.info()["refit_at_items"]) == (INITIAL_MODEL.digest, None)


def test_refitted_model_is_final_in_another_catalog(catalog, tmp_path):
    catalog.learn()
    with Catalog.open(tmp_path / "other", catalog.model) as other_catalog:
        assert (catalog.info()["refit_at_items"], other_catalog.info()["refit_at_items"]) == (96, None)


def test_refit_yields_to_running_job(catalog):
    def learn_during_swap(stage, fraction):
        with pytest.raises(Conflict, match="during the job 'swap_model'"):
            catalog.learn()
        stages.append(stage)

    stages = []
    catalog.swap_model(model := replace(INITIAL_MODEL, trust=0.5), progress=learn_during_swap)
    assert stages
    assert catalog.model.digest == model.digest


@pytest.mark.parametrize(("keep_features", "message"), [(False, "no stored features"), (True, "6 distinct rows")])
def test_impossible_refit_is_logged_once_and_learning_continues(tmp_path, caplog, keep_features, message):
    with Catalog.open(tmp_path, INITIAL_MODEL, keep_features=keep_features) as catalog:
        catalog.upsert(list(map(str, range(FIRST_REFIT))), FEATURES[[0, 1] * 32])
        assert [catalog.learn()["version"] for _ in range(2)] == [1, 2]
        assert catalog.model.is_initial
    assert caplog.text.count(message) == 1


def test_replica_follows_refit_that_client_requested(tmp_path, postgres):
    url = postgres.create_database()
    with (
        Catalog.open(tmp_path / "a", INITIAL_MODEL, database_url=url) as first,
        Catalog.open(tmp_path / "b", INITIAL_MODEL, database_url=url) as second,
        serve_in_thread(first) as service_url,
        Client(service_url) as client,
    ):
        register_classes(client)
        fill_catalog(client, FIRST_REFIT)
        assert client.learn()["up_to_date"]
        digest = first.model.digest
        second.learn()
        assert second.model.digest == digest != INITIAL_MODEL.digest
        assert predict_names(second) == predict_names(client)


def test_scheduler_refits_in_worker_unless_disabled(tmp_path, monkeypatch):
    monkeypatch.setattr(automatic_refit, "WorkerProcess", WorkerProcess)
    monkeypatch.setattr(LearningScheduler, "_poll_for_changes", POLL_FOR_CHANGES)
    monkeypatch.setattr(learning_scheduler, "LEARNING_SCHEDULE", LearningScheduleConfig(debounce_seconds=0.1))
    with (
        Catalog.open(tmp_path / "enabled", INITIAL_MODEL) as scheduled_catalog,
        Catalog.open(tmp_path / "disabled", INITIAL_MODEL, learn=False) as manual_catalog,
    ):
        for catalog in (manual_catalog, scheduled_catalog):
            fill_catalog(catalog, FIRST_REFIT)
        wait_until(lambda: scheduled_catalog.info()["learnt"]["up_to_date"])
        assert not scheduled_catalog.model.is_initial
        assert manual_catalog.model.is_initial
