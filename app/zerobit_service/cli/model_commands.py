"""The commands that create and apply a model without a catalog: train, evaluate, encode and classify."""

import dataclasses
import json
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import zerobit
from zerobit.common.output_files import check_output_path, check_suffix, write_atomically
from zerobit.io.column_names import ColumnOptions
from zerobit_service.cli.column_options import DATASET_COLUMN_OPTIONS, ITEM_COLUMN_OPTIONS, add_column_options
from zerobit_service.cli.device_option import add_device_option
from zerobit_service.cli.options import ClassTableOption, LabelsOption
from zerobit_service.cli.output import show_progress_bar
from zerobit_service.cli.training_summary import format_training_summary

if TYPE_CHECKING:
    from zerobit.data.feature_readers import FeatureChunk

ModelPathArgument = Annotated[Path, typer.Argument(metavar="MODEL", help="A model file written by `zerobit train`.")]
DataPathArgument = Annotated[
    Path,
    typer.Argument(
        metavar="DATA", help="Texts, a directory of images, a feature file, a dataset .npz or an xlsa17 directory."
    ),
]
FeaturesPathArgument = Annotated[
    Path, typer.Argument(metavar="FEATURES", help="The items: texts, images, or a table or array of features.")
]


class ClassSubsetChoice(StrEnum):
    all = "all"
    seen = "seen"
    unseen = "unseen"


@add_device_option
@add_column_options(DATASET_COLUMN_OPTIONS)
def train_model(
    data: DataPathArgument,
    out: Annotated[Path, typer.Option(metavar="MODEL", help="The model file to write, such as model.zb.")],
    attributes: ClassTableOption = None,
    labels: LabelsOption = None,
    method: Annotated[
        str,
        typer.Option(
            help="The training method: gaussian, eszsl, vsar, vpb, vcb, srs or brs; "
            "or auto, which chooses between the first two by validation."
        ),
    ] = "auto",
    bits: Annotated[int, typer.Option(help="The code length: a multiple of 8 from 16 to 512.")] = 64,
    seed: Annotated[
        int, typer.Option(min=0, help="The random seed. The same seed gives the same model on the same machine.")
    ] = 0,
    unlabelled: Annotated[
        Path | None, typer.Option(metavar="FEATURES", help="Fit the hash to these items, such as those to be indexed.")
    ] = None,
    hash: Annotated[str | None, typer.Option(help="The hash: learned, itq, lsh or sign. Default: learned.")] = None,
    backbone: Annotated[
        str | None,
        typer.Option(help="The hub id or directory of the network that embeds the items, or that made the features."),
    ] = None,
    source: Annotated[
        str | None, typer.Option(help="A name for the feature extractor. The model records it, and a swap compares it.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Fix a hyperparameter of --method, except auto. Repeatable."),
    ] = None,
    finetune: Annotated[
        bool, typer.Option(help="Fine-tune the text backbone on the items, which takes minutes on a CPU.")
    ] = False,
    multi_label: Annotated[
        bool | None,
        typer.Option(help="Let an item have several classes. Default: if a label cell lists several."),
    ] = None,
    *,
    columns: ColumnOptions,
) -> None:
    """Train a model on texts, images or features.

    Training uses whatever labels, class names, descriptions and attributes the data has. It then prints the accuracy
    to expect on new classes, if there are enough labelled classes to estimate it.
    """
    import numpy as np

    from zerobit_service.retraining.training_data import compute_file_records
    from zerobit_service.retraining.training_files import TrainingFiles

    check_suffix(out, ".zb")
    check_output_path(out, data, attributes, labels, unlabelled)
    fixed_settings = _parse_settings(settings or [])
    with show_progress_bar() as progress:
        dataset = zerobit.load_dataset(
            data, attributes, backbone, progress, labels=labels, multi_label=multi_label, **columns
        )
    file_records = compute_file_records(TrainingFiles(data, attributes, labels))
    unlabeled_features = None
    if unlabelled:
        chunks = _iter_feature_chunks(unlabelled, dataset, "Reading unlabelled items", {})
        unlabeled_features = np.concatenate([chunk.features for chunk in chunks])
    if source:
        dataset = dataclasses.replace(dataset, source={**dataset.source, "name": source})
    with show_progress_bar() as progress:
        model = zerobit.train(
            dataset,
            method=method,
            bits=bits,
            seed=seed,
            unlabelled=unlabeled_features,
            settings=fixed_settings,
            finetune=finetune,
            progress=progress,
            **({"hash": hash} if hash else {}),
        )
    model.replace_provenance(dataclasses.replace(model.provenance, files=file_records, columns=columns)).save(out)
    typer.echo(f"Wrote {out}: {format_training_summary(model, dataset, finetune)}")


def _parse_settings(assignments: list[str]) -> dict[str, str]:
    """Parse the KEY=VALUE arguments of `--set`."""
    settings = {}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        if not separator:
            raise zerobit.InvalidInput(f"Expected --set KEY=VALUE, got {assignment!r}.")
        settings[key.strip()] = value.strip()
    return settings


@add_device_option
@add_column_options(DATASET_COLUMN_OPTIONS)
def evaluate_model(
    model_path: ModelPathArgument,
    data: DataPathArgument,
    attributes: ClassTableOption = None,
    labels: LabelsOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the metrics as JSON.")] = False,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Also write a self-contained HTML report with charts.")
    ] = None,
    *,
    columns: ColumnOptions,
) -> None:
    """Measure a model's classification and retrieval on labelled data.

    It uses the test rows, or every row if the data has no split, and compares the model with an untrained baseline.
    """
    from zerobit.evaluation.multi_label import MultiLabelEvaluation
    from zerobit.evaluation.report import (
        describe_test_rows,
        format_baseline_note,
        format_class_rows,
        format_metric_rows,
        render_report,
    )

    if report:
        check_suffix(report, ".html", ".htm")
        check_output_path(report, model_path, data, attributes, labels)
    model = zerobit.Model.load(model_path)
    if report and model.multi_label:
        raise zerobit.InvalidInput("There is no HTML report for a multi-label model. Omit --report.")
    with show_progress_bar() as progress:
        dataset = zerobit.load_dataset(data, attributes, progress=progress, labels=labels, model=model, **columns)
    evaluation = zerobit.evaluate(model, dataset)
    if as_json:
        typer.echo(json.dumps(evaluation.figures, indent=2))
    elif isinstance(evaluation, MultiLabelEvaluation):
        typer.echo(evaluation.format_summary())
    else:
        for label, value, baseline_value in [("", "Model", "Untrained"), *format_metric_rows(evaluation.figures)]:
            typer.echo(f"{value:>7}  {baseline_value:>9}  {label}".rstrip())
        typer.echo(f"{describe_test_rows(evaluation)} {format_baseline_note(evaluation)}")
        typer.echo("\nPrecision  Recall   Rows  Class, the lowest recall first")
        for name, precision, recall, row_count in format_class_rows(evaluation):
            typer.echo(f"{precision:>9}  {recall:>6}  {row_count:>5}  {name}")
    if report and not isinstance(evaluation, MultiLabelEvaluation):
        with write_atomically(report) as temporary_path:
            temporary_path.write_text(render_report(model, dataset, evaluation), encoding="utf-8")
        typer.echo(f"Wrote {report}.", err=True)


@add_device_option
@add_column_options(ITEM_COLUMN_OPTIONS)
def encode_items(
    model_path: ModelPathArgument,
    features: FeaturesPathArgument,
    out: Annotated[
        Path,
        typer.Option(
            metavar="CODES.npy",
            help="The file to write: a uint8 array of shape (rows, bits / 8). "
            "With the suffix .csv, .tsv, .jsonl or .parquet, a table of ids and hexadecimal codes.",
        ),
    ],
    ids_out: Annotated[
        Path | None, typer.Option(metavar="IDS.txt", help="Also write each row's id to this file, one per line.")
    ] = None,
    *,
    columns: ColumnOptions,
) -> None:
    """Write the binary code of every item, in input order."""
    import numpy as np

    from zerobit.io.result_files import RESULT_SUFFIXES, write_results

    check_suffix(out, ".npy", *RESULT_SUFFIXES)
    check_suffix(ids_out or "", ".txt")
    for output_path in filter(None, (out, ids_out)):
        check_output_path(output_path, model_path, features)
    model = zerobit.Model.load(model_path)
    is_table_output = out.suffix.lower() in RESULT_SUFFIXES
    code_chunks, id_chunks = [], []
    for chunk in _iter_feature_chunks(features, model, "Encoding", columns):
        code_chunks.append(model.encode(chunk.features))
        id_chunks.append(chunk.ids if ids_out or is_table_output else [])
    if is_table_output:
        result_chunks = (
            {"id": ids, "code": [code.tobytes().hex() for code in codes]}
            for ids, codes in zip(id_chunks, code_chunks, strict=True)
        )
        write_results(out, result_chunks)
    else:
        with write_atomically(out) as temporary_path, temporary_path.open("wb") as file:
            np.save(file, np.concatenate(code_chunks))
    if ids_out:
        with write_atomically(ids_out) as temporary_path:
            temporary_path.write_text("".join(f"{item_id}\n" for ids in id_chunks for item_id in ids), encoding="utf-8")
    typer.echo(f"Wrote {sum(map(len, code_chunks)):,} codes of {model.bits} bits to {out}.")


@add_device_option
@add_column_options(ITEM_COLUMN_OPTIONS)
def classify_items(
    model_path: ModelPathArgument,
    features: FeaturesPathArgument,
    out: Annotated[
        Path,
        typer.Option(
            metavar="RESULT.csv",
            help="The table of ids, classes, probabilities and novelties to write: .csv, .tsv, .jsonl or .parquet.",
        ),
    ],
    among: Annotated[
        ClassSubsetChoice, typer.Option(help="The candidate classes: all, those seen in training, or the unseen ones.")
    ] = ClassSubsetChoice.all,
    learn: Annotated[
        bool | None,
        typer.Option(help="Adapt the classes to these items first. Default: only if the model has not learnt any."),
    ] = None,
    *,
    columns: ColumnOptions,
) -> None:
    """Write the most probable class of every item, in input order.

    A multi-label model also writes `labels`, all the classes that apply.
    A classifier that was exported from a catalog with a policy also writes whether each prediction is accepted.
    """
    import numpy as np
    import pyarrow as pa

    from zerobit.io.result_files import write_results

    check_output_path(out, model_path, features)
    model = zerobit.Model.load(model_path)
    classes = model.builtin_classes()
    if not len(classes):
        raise zerobit.InvalidInput("The model has no classes. Train it with --classes, or register some in a catalog.")
    if learn and model.policy:
        raise zerobit.InvalidInput("The model's policy is certified for its classes as they are. Omit --learn.")
    if learn and model.multi_label:
        raise zerobit.InvalidInput("A multi-label model learns only from labels. Omit --learn.")
    if learn or (learn is None and not (model.seen.any() or model.classifier or model.multi_label)):
        from zerobit.collection import adapt

        chunks = _iter_feature_chunks(features, model, "Learning", columns, is_quiet=True)
        classes = adapt(model, classes, (chunk.features for chunk in chunks))
    if among != ClassSubsetChoice.all:
        classes = classes.select(classes.seen == (among == ClassSubsetChoice.seen))
    if not len(classes):
        raise zerobit.InvalidInput(
            f"The model has no class to choose from with --among {among}. Add such classes to the training data or "
            "the class table, and train again."
        )

    def classify_chunk(chunk: FeatureChunk) -> dict[str, Any]:
        embeddings = model.embed(chunk.features)
        classification = model.classify(embeddings, classes, k=1)
        names = np.array(classes.names, object)[classification.indices[:, 0]]
        result = {
            "id": chunk.ids,
            **({"text": chunk.texts} if chunk.texts else {}),
            "class": names.tolist(),
            "probability": classification.probabilities[:, 0].astype(float).round(4),
            "novelty": classification.novelty.astype(float).round(4),
        }
        if model.multi_label:
            result["labels"] = pa.array(model.predict_labels(embeddings, classes), pa.list_(pa.string()))
        if model.policy:
            result["accepted"] = np.array([*model.class_names, None])[model.predict_accepted(embeddings)] == names
        return result

    row_count = write_results(out, map(classify_chunk, _iter_feature_chunks(features, model, "Classifying", columns)))
    typer.echo(f"Wrote the classes of {row_count:,} items to {out}.")


def _iter_feature_chunks(
    path: Path, reference: zerobit.Model | zerobit.Dataset, stage: str, columns: ColumnOptions, is_quiet: bool = False
) -> Iterator[FeatureChunk]:
    """Stream the items at `path` as features like those of `reference`, with a progress bar named `stage`.

    At the end, the skipped items and a summary are reported on standard error, unless `is_quiet`.
    """
    from zerobit.data.feature_readers import open_features

    reader = open_features(path, reference, **columns)
    read_count = 0
    with show_progress_bar() as progress:
        for chunk in reader:
            yield chunk
            read_count += len(chunk.ids)
            progress(stage, (read_count + len(reader.skip_messages)) / reader.row_count if reader.row_count else 0.0)
    if not is_quiet:
        for message in reader.skip_messages:
            typer.echo(f"Skipped {message}", err=True)
        reader.log_summary(read_count)
