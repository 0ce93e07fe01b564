"""The command line and the Docker entry point, with a workspace."""

import os
import shlex
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from tests.support.paths import ROOT
from tests.support.thread_server import serve_in_thread
from zerobit import InvalidInput
from zerobit_service import Catalog, Workspace, cli


def invoke_cli(command, **options):
    return CliRunner().invoke(cli.app, shlex.split(command), catch_exceptions=False, **options).stdout


def test_commands_act_on_a_named_catalog(tmp_path, monkeypatch, model_file, data):
    monkeypatch.chdir(tmp_path)
    np.save("items.npy", data.features[:5])
    with pytest.raises(InvalidInput, match="no workspace in"):
        invoke_cli("catalogs list --workspace ws")
    invoke_cli(f"catalogs create birds --from {model_file} --workspace ws")
    assert "Imported 5" in invoke_cli("import items.npy --workspace ws --catalog birds")
    invoke_cli("backup ws birds.backup --catalog birds")
    invoke_cli("restore birds.backup --workspace ws --catalog copy")
    for command, message in [
        ("info --workspace ws", "--catalog"),
        ("info ws", "is a workspace"),
        (f"import ws items.npy --model {model_file}", "is a workspace"),
        ("restore birds.backup ws --catalog copy --overwrite", "--overwrite"),
        ("serve --workspace ws --ray-address 127.0.0.1:1", "cannot use Ray"),
        ("serve other --workspace ws", "not both"),
        ("serve other --catalog birds", "Give --workspace"),
    ]:
        monkeypatch.setattr("signal.signal", lambda *args: None)
        with pytest.raises(InvalidInput, match=message):
            invoke_cli(command)

    with Workspace.open("ws") as workspace, serve_in_thread(workspace) as url:
        assert "Compacted 5" in invoke_cli(f"compact --url {url} --catalog copy")
        assert "Deleted" not in invoke_cli(f"catalogs delete copy --url {url}", input="n\n")
        invoke_cli(f"catalogs delete birds --yes --url {url}")
        assert [line.split()[0] for line in invoke_cli(f"catalogs list --url {url}").splitlines()] == ["copy"]


def test_entrypoint_moves_an_existing_volumes_catalog_into_the_workspace_once(tmp_path, model, data):
    wrapper_path = tmp_path / "zerobit"  # prints `serve` commands, and runs the others
    wrapper_path.write_text(
        f'#!/bin/sh\n[ "$1" = serve ] && exec echo "$@"\nexec "{sys.executable}" -m zerobit_service "$@"\n'
    )
    wrapper_path.chmod(0o755)

    def run_service_role(data_name):
        environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "STATE_DIRECTORY": str(tmp_path), "DATA": data_name}
        command = ["sh", ROOT / "docker" / "entrypoint", "service"]
        return subprocess.check_output(command, env=os.environ | environment, text=True).splitlines()[-1]

    with Catalog.open(tmp_path / "sample" / "catalog", model) as catalog:
        catalog.upsert(["kept"], data.features[:1])
    (tmp_path / "my_birds.npz").mkdir()
    model.save(tmp_path / "my_birds.npz" / "model.zb")
    workspace_directory = tmp_path / "@workspace"
    assert run_service_role("") == f"serve --workspace {workspace_directory} --catalog demo"
    assert run_service_role("my birds.npz").endswith("--catalog my_birds.npz")
    with Workspace.open(workspace_directory) as workspace:
        assert workspace.open_catalog("demo").get_item("kept")["id"] == "kept"
        workspace.delete_catalog("my_birds.npz")
    run_service_role("my birds.npz")
    with Workspace.open(workspace_directory) as workspace:
        assert [entry["name"] for entry in workspace.list_catalogs()["catalogs"]] == ["demo"]
