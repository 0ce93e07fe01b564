"""Random operations on several catalogs, compared with dictionaries. On PostgreSQL they use two replicas."""

import tempfile
from contextlib import ExitStack

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from zerobit_service import Workspace
from zerobit_service.errors import Conflict, NotFound
from zerobit_service.workspace.facade import get_manager

NAMES = st.sampled_from(["a", "A", "b.1"])
REPLICAS = st.integers(0, 1)
ITEM_IDS = st.sampled_from("xyz")


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
def test_catalogs_are_independent(backend, request, model, data):
    class WorkspaceMachine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.directory = tempfile.TemporaryDirectory()
            self.url = request.getfixturevalue("postgres").create_database() if backend == "postgres" else None
            self.resources = ExitStack()
            self.expected = {}  # by catalog name, the dataset row of each item id
            self.reopen_workspace()

        def teardown(self):
            with self.directory, self.resources:
                for name in ("a", "A", "b.1"):
                    self.compare_content(name, 0)

        @initialize()
        def create_first_catalogs(self):
            self.create_catalog("a", 0)
            self.create_catalog("A", 1)

        @rule()
        def reopen_workspace(self):
            self.resources.close()
            workspaces = [
                self.resources.enter_context(Workspace.open(self.directory.name, database_url=self.url, max_loaded=1))
                for _ in range(2 if self.url else 1)
            ]
            self.replicas = workspaces[0], workspaces[-1]

        @rule(replica=REPLICAS)
        def unload_catalogs(self, replica):
            get_manager(self.replicas[replica]).sweep_catalogs()

        @rule(name=NAMES, replica=REPLICAS)
        def create_catalog(self, name, replica):
            with pytest.raises(Conflict) if name in self.expected else ExitStack():
                self.replicas[replica].create_catalog(name, file=model)
            self.expected.setdefault(name, {})

        def expect_catalog(self, name):
            return ExitStack() if name in self.expected else pytest.raises(NotFound)

        @rule(name=NAMES, replica=REPLICAS)
        def delete_catalog(self, name, replica):
            with self.expect_catalog(name):
                self.replicas[replica].delete_catalog(name)
                del self.expected[name]

        @rule(name=NAMES, replica=REPLICAS, rows=st.dictionaries(ITEM_IDS, st.integers(0, 599), min_size=1))
        def upsert_items(self, name, replica, rows):
            with self.expect_catalog(name):
                self.replicas[replica].open_catalog(name).upsert(list(rows), data.features[list(rows.values())])
                self.expected[name] |= rows

        @rule(name=NAMES, replica=REPLICAS, item_id=ITEM_IDS)
        def delete_item(self, name, replica, item_id):
            with self.expect_catalog(name):
                self.replicas[replica].open_catalog(name).delete_items([item_id])
                self.expected[name].pop(item_id, None)

        @rule(name=NAMES, replica=REPLICAS)
        def compare_content(self, name, replica):
            workspace = self.replicas[replica]
            assert [entry["name"] for entry in workspace.list_catalogs()["catalogs"]] == sorted(self.expected)
            with self.expect_catalog(name):
                items = workspace.open_catalog(name).list_items()["items"]
                assert {item["id"]: item["code"] for item in items} == {
                    item_id: model.encode(data.features[row]).tobytes().hex()
                    for item_id, row in self.expected[name].items()
                }

    run_state_machine_as_test(WorkspaceMachine, settings=settings(max_examples=4, stateful_step_count=30))
