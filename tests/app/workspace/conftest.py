import pytest

from zerobit_service import Workspace
from zerobit_service.workspace import manager


@pytest.fixture(autouse=True)
def unload_without_delay(monkeypatch):
    monkeypatch.setattr(manager, "MIN_IDLE_SECONDS", 0)


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request):
    return request.getfixturevalue("postgres").create_database() if request.param == "postgres" else None


@pytest.fixture
def workspace(tmp_path, database_url):
    with Workspace.open(tmp_path / "workspace", database_url=database_url) as opened_workspace:
        yield opened_workspace


@pytest.fixture
def sqlite_workspace(tmp_path):
    with Workspace.open(tmp_path / "workspace") as opened_workspace:
        yield opened_workspace
