"""Tests that the device setting of a catalog and of a command reaches the processes that run networks."""

import pytest
from typer.testing import CliRunner

import zerobit
from tests.support.processes import run_cli
from tests.support.text_networks import TOPICS, generate_sentences, save_sentence_model
from zerobit.common.devices import get_device_setting
from zerobit_service import Catalog, cli
from zerobit_service.runtime.worker import WorkerProcess

UNAVAILABLE_DEVICE = "cuda:99"
TEXTS, LABELS = zip(*generate_sentences(160), strict=True)


class WorkerCalled(Exception):
    """Its argument is the device setting in the worker process."""


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """A directory with two text models of different backbones, their texts, and a catalog of the first."""
    directory = tmp_path_factory.mktemp("devices")
    for seed, name in enumerate(("model", "next")):
        backbone = save_sentence_model(directory / name, seed=seed)
        dataset = zerobit.dataset_of_texts(TEXTS, classes=list(TOPICS), backbone=backbone)
        zerobit.train(dataset, hash="itq").save(directory / f"{name}.zb")
    rows = (f"{text},{label}" for text, label in zip(TEXTS, LABELS, strict=True))
    (directory / "texts.csv").write_text("\n".join(["text,class", *rows]))
    with Catalog.open(directory / "catalog", directory / "model.zb", concurrent=False) as catalog:
        catalog.upsert(range(len(TEXTS)), texts=TEXTS, classes=LABELS)
    return directory


@pytest.fixture
def worker_reports_device(monkeypatch):
    """Make every call to a worker process raise `WorkerCalled`, instead of loading a network."""
    call = WorkerProcess.call

    def report_device(self, *args, **kwargs):
        raise WorkerCalled(call(self, get_device_setting))

    monkeypatch.setattr(WorkerProcess, "call", report_device)


def invoke_command(command):
    """Run `command` in this process, and return its exception."""
    return CliRunner().invoke(cli.app, command.split()).exception


@pytest.mark.parametrize(
    "command",
    [
        "train texts.csv --backbone model/model --out new.zb",
        "evaluate model.zb texts.csv",
        "encode model.zb texts.csv --out codes.npy",
        "classify model.zb texts.csv --out classes.csv",
        "export catalog joined.npz --join texts.csv",
    ],
)
def test_flag_reaches_the_backbone_in_the_command_process(workspace, monkeypatch, command):
    monkeypatch.chdir(workspace)
    monkeypatch.setenv("ZEROBIT_DEVICE", "cpu")
    assert "cannot use the device 'cuda:99'" in str(invoke_command(f"{command} --device {UNAVAILABLE_DEVICE}"))


@pytest.mark.usefixtures("worker_reports_device")
@pytest.mark.parametrize(
    "command",
    [
        "import catalog texts.csv --replace",
        "search catalog --text topic1",
        "swap catalog next.zb",
        "refit catalog",
        "retrain catalog",
    ],
)
@pytest.mark.parametrize(("flag", "expected"), [("--device cuda:1", "cuda:1"), ("", "cuda:2")])
def test_flag_or_environment_reaches_the_worker_process(workspace, monkeypatch, command, flag, expected):
    monkeypatch.chdir(workspace)
    monkeypatch.setenv("ZEROBIT_DEVICE", "cuda:2")
    assert repr(invoke_command(f"{command} {flag}")) == repr(WorkerCalled(expected))


@pytest.mark.usefixtures("worker_reports_device")
def test_catalog_keeps_the_device_that_it_was_opened_with(workspace, monkeypatch):
    monkeypatch.setenv("ZEROBIT_DEVICE", UNAVAILABLE_DEVICE)
    with Catalog.open(workspace / "catalog", device="cpu") as catalog, zerobit.use_device("cuda:1"):
        for operation in (
            lambda: catalog.classify(text="topic1"),
            lambda: catalog.import_file(workspace / "texts.csv", replace=True),
            lambda: catalog.swap_model(workspace / "next.zb"),
            catalog.refit_hash,
            catalog.retrain,
        ):
            with pytest.raises(WorkerCalled, match=r"^cpu$"):
                operation()


def test_server_rejects_unavailable_device_before_it_creates_a_catalog(tmp_path, model_file):
    flags = "--model", model_file, "--port", 0, "--device", UNAVAILABLE_DEVICE
    result = run_cli("serve", tmp_path / "catalog", *flags, check=False, env={"PYTHONPROFILEIMPORTTIME": "1"})
    *import_lines, error_line = result.stderr.splitlines()
    assert result.returncode == 1
    assert "cannot use the device 'cuda:99'" in error_line
    assert "Set --device or ZEROBIT_DEVICE" in error_line
    assert sum(line.split("|")[-1].strip() == "torch" for line in import_lines) == 1  # by the worker alone
    assert not (tmp_path / "catalog").exists()


@pytest.mark.parametrize("command", ["classify absent.zb absent.csv --out result.csv", "search absent --text a"])
def test_invalid_environment_variable_is_reported_first(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ZEROBIT_DEVICE", "gpu")
    assert "got 'gpu'" in str(invoke_command(command))


def test_device_of_a_remote_search_is_rejected():
    assert "the service has its own" in str(invoke_command("search --url http://127.0.0.1:1 --text a --device cpu"))
