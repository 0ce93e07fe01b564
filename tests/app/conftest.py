"""Shared fixtures of the service's tests: a synthetic dataset, models trained on it, catalogs and servers."""

import dataclasses

import pytest

import zerobit
from tests.support.postgres import TemporaryPostgresServer
from tests.support.processes import ServerProcess
from tests.support.synthetic import make_synthetic_dataset
from tests.support.thread_server import serve_in_thread
from zerobit_service import Catalog, Client
from zerobit_service.catalog.learning_scheduler import LearningScheduler


@pytest.fixture(autouse=True)
def learning_only_on_request(monkeypatch):
    """Disable background learning, so that a catalog learns only when a test calls `learn`."""
    monkeypatch.setattr(LearningScheduler, "_poll_for_changes", lambda self: iter(()))


@pytest.fixture(scope="session")
def data():
    return make_synthetic_dataset()


@pytest.fixture(scope="session")
def model(data):
    """A model with only the seen classes, so that tests can register the unseen ones."""
    rows = data.get_labeled_rows("train")
    seen_count = int(data.seen.sum())
    seen_dataset = dataclasses.replace(
        data,
        features=data.features[rows],
        labels=data.labels[rows],
        class_names=data.class_names[:seen_count],
        attributes=data.attributes[:seen_count],
        split=None,
    )
    return zerobit.train(seen_dataset, "gaussian", hash="itq")


@pytest.fixture(scope="session")
def next_model(data):
    """A model to swap to, with 128-bit codes and all classes seen."""
    return zerobit.train(dataclasses.replace(data, split=None), "gaussian", bits=128, hash="itq")


@pytest.fixture(scope="session")
def model_file(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.zb"
    model.save(path)
    return path


@pytest.fixture(scope="session")
def postgres():
    # The tests crash only its processes. With fsync, its recovery would sync every test's database.
    with TemporaryPostgresServer("-c fsync=off") as postgres_server:
        yield postgres_server


@pytest.fixture
def local(tmp_path, model):
    """An in-process catalog on SQLite."""
    with Catalog.open(tmp_path / "catalog", model) as catalog:
        yield catalog


@pytest.fixture(params=["sqlite", "postgres", "http"])
def catalog(request, tmp_path, model):
    """A catalog on SQLite, on PostgreSQL, or behind the HTTP client. A test must pass with all three."""
    database_url = request.getfixturevalue("postgres").create_database() if request.param == "postgres" else None
    with Catalog.open(tmp_path / "catalog", model, database_url=database_url) as local_catalog:
        if request.param == "http":
            with serve_in_thread(local_catalog) as url, Client(url) as client:
                yield client
        else:
            yield local_catalog


@pytest.fixture
def server(tmp_path, model_file):
    with ServerProcess(tmp_path / "served", "--model", model_file, "--no-learn") as server_process:
        yield server_process
