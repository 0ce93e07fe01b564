"""Retrains a catalog's model. The Python API, the CLI and `POST /v1/retrain` all call `retrain_catalog`."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from zerobit.common.batching import map_rows
from zerobit.common.devices import get_device_setting, resolve_device, use_device
from zerobit.common.names import format_name_list
from zerobit.common.sources import TUNED_KEY, get_base_source
from zerobit.data.dataset import UNLABELED, Dataset
from zerobit.data.dataset_builders import match_tuned_backbone
from zerobit.data.readers import load_dataset
from zerobit.errors import InvalidInput
from zerobit.evaluation.audit import MIN_EVIDENCE_LABELS
from zerobit.evaluation.comparison import AuditSample, CatalogData, Comparison, compare_on_audit, compare_on_test_rows
from zerobit.evaluation.figures import Estimate
from zerobit.model import Model
from zerobit.model.sketches import FeatureSketches
from zerobit_service.contract.classes import ClassSummary, ListClasses
from zerobit_service.contract.maintenance import Export, Info, ModelFile, Retrain, RetrainResponse, SwapModel
from zerobit_service.contract.request import OperationRequest
from zerobit_service.errors import Conflict
from zerobit_service.retraining.class_renames import (
    apply_renames,
    compose_renames,
    get_catalog_renames,
    rename_dataset_classes,
)
from zerobit_service.retraining.texts import TextLookup
from zerobit_service.retraining.training_data import load_previous_training_data
from zerobit_service.retraining.training_files import TrainingFiles
from zerobit_service.runtime.worker import WorkerProcess, send_progress
from zerobit_service.transfer.dataset_merge import compute_duplicate_mask, merge_datasets
from zerobit_service.transfer.datasets import read_dataset_notes
from zerobit_service.transfer.evidence import RetrainingEvidence, hash_features

HOLDOUT_MODULUS = 5  # without an audit, a confirmed row is a test row if its hash is divisible by this; documented


class RetrainedCandidate(NamedTuple):
    model: Model
    result: RetrainResponse  # its "swap" is None


def retrain_catalog(
    perform_request: Callable[[OperationRequest[Any]], Any],
    run_learning: Callable[[], object],
    options: Retrain,
    data: Dataset | TrainingFiles | None = None,
    temporary_directory: Path | None = None,
    wrap_swap_response: Callable[[Callable[[Any], Any]], AbstractContextManager[Any]] = nullcontext,
) -> RetrainResponse:
    """Train a candidate in one worker process, and swap it in if there is evidence that it is more accurate.

    The swap runs inside `wrap_swap_response(convert)`, where `convert` maps the swap's response to the result. It
    discards the fitted classifier, so a catalog that had one learns again.
    """
    old_model = Model.from_bytes(perform_request(ModelFile(paths=True)))
    if old_model.multi_label:
        raise InvalidInput("A multi-label model is not retrained: `learn` fits its classes to all confirmed items.")
    classes = perform_request(ListClasses())["classes"]
    finetune = old_model.backbone_weights is not None if options.finetune is None else options.finetune
    if finetune and old_model.source.get("items") != "text":
        raise InvalidInput("Fine-tuning needs a catalog of texts, and this one has features or images.")
    with tempfile.TemporaryDirectory(dir=temporary_directory) as directory, closing(WorkerProcess()) as worker:
        export_path = Path(directory, "catalog.npz")
        perform_request(Export(export_path, "dataset", evidence=True))
        new_model, result = worker.call(
            _train_candidate,
            old_model,
            export_path,
            classes,
            data or TrainingFiles(),
            finetune,
            progress=options.progress,
        )
    if (info := perform_request(Info()))["digest"] != old_model.digest:
        raise Conflict("The model was swapped during training. Retrain again.")
    if options.force or result["difference"]["low"] > 0:
        _check_no_class_renamed(classes, perform_request(ListClasses())["classes"])
        same_features = new_model.source.get(TUNED_KEY) == old_model.source.get(TUNED_KEY)
        swap_request = SwapModel(new_model, same_features=same_features, drop=options.drop, progress=options.progress)
        with wrap_swap_response(lambda report: result | {"swap": report}):
            result["swap"] = perform_request(swap_request)
        if info["learnt"]["classes"]:
            run_learning()
    return result


def _check_no_class_renamed(old_classes: Sequence[ClassSummary], current_classes: Sequence[ClassSummary]) -> None:
    """Raise Conflict after a rename: the candidate has the old name, so the swap would split the class in two."""
    old_names = {summary["name"] for summary in old_classes}
    current_names = {summary["name"] for summary in current_classes}
    if old_names - current_names and current_names - old_names:
        removed_names = format_name_list(sorted(old_names - current_names))
        raise Conflict(f"{removed_names} was renamed or replaced during training. Retrain again.")


def _train_candidate(
    old_model: Model, export_path: Path, classes: Sequence[ClassSummary], data: Dataset | TrainingFiles, finetune: bool
) -> RetrainedCandidate:
    """Train and evaluate a candidate, in the worker process. `export_path` is the catalog's dataset export."""
    from zerobit.training import train

    exported, evidence = load_dataset(export_path), RetrainingEvidence.load(export_path)
    catalog_renames = get_catalog_renames(classes)
    previous_dataset, provenance, data_note, data_path = load_previous_training_data(old_model, data, send_progress)
    renames = compose_renames(provenance.class_renames, catalog_renames)
    if previous_dataset is not None:
        previous_dataset, renames = rename_dataset_classes(previous_dataset, old_model, catalog_renames)
        previous_dataset = match_tuned_backbone(previous_dataset, old_model.source)
    old_model = replace(old_model, class_names=apply_renames(old_model.class_names, catalog_renames))
    test_mask = None if evidence.has_audit else _select_test_rows(exported, previous_dataset, old_model)
    dataset = _remove_audit_labels(merge_datasets(previous_dataset, exported, test_mask)[0], evidence.audit_features)
    if lost_names := _find_lost_classes(old_model, dataset, classes):
        raise InvalidInput(
            f"The current model was trained on {format_name_list(lost_names)}, "
            "of which there are now no rows to train on. "
            + (data_note or "Give the earlier training data to `zerobit retrain` with the 'data' option.")
        )
    test_row_count = len(dataset.get_labeled_rows("test_seen")) + len(dataset.get_labeled_rows("test_unseen"))
    if not evidence.has_audit and test_row_count < MIN_EVIDENCE_LABELS:
        raise InvalidInput(
            f"Comparing the two models requires {MIN_EVIDENCE_LABELS} rows that neither trains on, and there are "
            f"{test_row_count}. One confirmed item in {HOLDOUT_MODULUS} is held out for that. "
            "Confirm more items, or an audit." + (f" {data_note}" if data_note else "")
        )
    text_lookup, rejected = TextLookup(evidence, previous_dataset), None
    if finetune or old_model.backbone_weights is not None:
        dataset = replace(dataset, texts=text_lookup.find_texts(dataset.features))
        dataset, rejected = text_lookup.add_rejected_rows(dataset, old_model)
    device, device_note = _select_device(provenance.device)
    new_model = train(
        match_tuned_backbone(dataset, get_base_source(old_model.source)),
        old_model.method,
        old_model.bits,
        old_model.settings["seed"],
        device=device,
        hash="learned" if old_model.settings["hash"] in ("adapted", "random") else old_model.settings["hash"],
        settings=provenance.settings,
        progress=send_progress,
        finetune=finetune,
        rejected=rejected if finetune else None,
    )
    finetuning_note = (
        "Fine-tuning did not help on held-out labels." if finetune and new_model.backbone_weights is None else None
    )

    training_rows = dataset.get_labeled_rows("train")
    confirmed_features = exported.features[exported.labels != UNLABELED]
    is_confirmed = compute_duplicate_mask(dataset.features[training_rows], confirmed_features, exported)
    current = CatalogData(old_model, dataset, training_rows[is_confirmed], evidence.collection_features)
    comparison = _compare_models(current, new_model, evidence, text_lookup, [summary["name"] for summary in classes])
    difference = comparison.difference
    result = RetrainResponse(
        trained_rows=len(training_rows),
        tested_rows=difference["sample_size"],
        old_accuracy=100 * comparison.old_accuracy,
        new_accuracy=100 * comparison.new_accuracy,
        difference=Estimate(
            estimate=round(100 * difference["estimate"], 2),
            low=round(100 * difference["low"], 2),
            high=round(100 * difference["high"], 2),
            sample_size=difference["sample_size"],
        ),
        measured_on=comparison.description,
        data=str(data_path) if data_path else None,
        swap=None,
        notes=[*read_dataset_notes(export_path), *filter(None, (data_note, device_note, finetuning_note))],
    )
    return RetrainedCandidate(new_model.replace_provenance(replace(provenance, class_renames=renames)), result)


def _compare_models(
    old: CatalogData, new_model: Model, evidence: RetrainingEvidence, text_lookup: TextLookup, class_names: list[str]
) -> Comparison:
    new, audit_features = old._replace(model=new_model), evidence.audit_features[evidence.audit_is_counted]
    if (dataset := match_tuned_backbone(old.dataset, new_model.source)) is not old.dataset:
        audit_features = text_lookup.convert_features(audit_features, new_model, dataset)
        new = new._replace(dataset=dataset, collection=text_lookup.convert_features(old.collection, new_model, dataset))
    if not evidence.has_audit:
        return compare_on_test_rows(old, new)
    unscorable_count = int(evidence.audit_unscorable_count)
    audit = AuditSample(audit_features, evidence.audit_labels, evidence.audit_predicted, unscorable_count)
    return compare_on_audit(audit, new, class_names)


def _remove_audit_labels(dataset: Dataset, audit_features: np.ndarray) -> Dataset:
    """Unlabel the training rows that are copies of audited items, which would then no longer count as evidence."""
    rows = dataset.get_labeled_rows("train")
    if not len(audit_features) or not len(rows):
        return dataset
    reference_rows = np.union1d(rows, dataset.unlabeled_rows)
    sketches = FeatureSketches.from_reference(dataset.features, reference_rows).replace_rows(audit_features)
    labels = dataset.labels.copy()
    labels[rows[map_rows(dataset.features, rows, sketches.contains_rows)]] = UNLABELED
    return replace(dataset, labels=labels)


def _select_test_rows(exported: Dataset, previous_dataset: Dataset | None, model: Model) -> np.ndarray:
    """Return the test split as bool `(rows of exported,)`.

    A hash of the row's features decides, so no later retraining tests on a row that this one trains on. Training rows
    of `previous_dataset` and of `model` are excluded, as is a class that would have neither rows nor a description.
    """
    is_test = np.array(hash_features(exported.features), np.uint64) % HOLDOUT_MODULUS == 0
    is_test &= exported.labels != UNLABELED
    if model.training_sketches:  # fine-tuning changes the features, and so their hashes
        is_test[is_test] = ~model.training_sketches.contains_rows(exported.features[is_test])
    training_rows = np.empty(0, np.intp) if previous_dataset is None else previous_dataset.get_labeled_rows("train")
    if (
        previous_dataset is not None
        and len(training_rows)
        and previous_dataset.features.shape[1] == exported.features.shape[1]
    ):
        is_test &= ~compute_duplicate_mask(
            exported.features, np.asarray(previous_dataset.features[training_rows], np.float32), exported
        )
    has_rows = np.isin(np.arange(len(exported.class_names)), exported.labels[~is_test])
    descriptions = exported.attributes if exported.words is None else np.c_[exported.attributes, exported.words]
    has_description = ~np.isnan(descriptions).all(axis=1)
    return is_test & (has_rows | has_description)[exported.labels]


def _find_lost_classes(model: Model, dataset: Dataset, classes: Sequence[ClassSummary]) -> list[str]:
    """Return the catalog's classes for which `model` had labelled rows, and `dataset` has none."""
    had_rows = model.seen if model.class_example_counts is None else model.seen | (model.class_example_counts > 0)
    names = {summary["name"] for summary in classes} & {model.class_names[index] for index in np.flatnonzero(had_rows)}
    return sorted(names - {dataset.class_names[index] for index in np.flatnonzero(dataset.seen)})


def _select_device(device: str | None) -> tuple[str | None, str | None]:
    """Return the model's recorded `device` or None, which leaves the device setting in effect, and an optional note.

    A setting takes precedence. An unavailable recorded device, as a GPU often is on a serving host, gives the note.
    """
    if get_device_setting():
        return None, None
    if device is not None:
        try:
            with use_device(device):
                resolve_device()
        except InvalidInput:
            return None, f"The model's training device {device!r} is unavailable here, so the default was used."
    return device, None
