"""Requests and responses for the model, imports, exports, backups, compaction and jobs."""

from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, TypedDict

from pydantic import Field

from zerobit.errors import InvalidInput
from zerobit.evaluation.figures import Estimate
from zerobit.model import Model
from zerobit.model.model import SupervisionKind
from zerobit_service.contract import fields
from zerobit_service.contract.learning import LearningStatus
from zerobit_service.contract.request import FILE_MEDIA_TYPE, JobRequest, OperationRequest, Permission, RouteSpec

TAG = "upkeep"

_DropFlag = Annotated[
    bool,
    Field(description="Delete the items, examples and descriptions that the new model cannot use, instead of failing."),
]


class ModelInfo(TypedDict):
    digest: str
    method: str
    start: Annotated[SupervisionKind, Field(description="The supervision that was available in training.")]
    multi_label: Annotated[bool, Field(description="Whether an item may have several classes.")]
    bits: Annotated[int, Field(description="The length of a binary code.")]
    dims: Annotated[int, Field(description="The length of a feature vector.")]
    width: Annotated[int, Field(description="The length of an embedding.")]
    compact_size: int
    seen_classes: int
    unseen_classes: int
    source: dict[str, Any]
    settings: dict[str, Any]
    expected: dict[str, float]
    attribute_names: list[str]
    items: int
    classes: int
    pictures: Annotated[bool, Field(description="Whether the model accepts images.")]
    texts: Annotated[bool, Field(description="Whether the model accepts texts as items.")]
    words: Annotated[bool, Field(description="Whether a text can describe a class or a search.")]
    named_attributes: bool
    role: Annotated[Literal["read", "label", "administer"], Field(description="What the caller may do.")]
    swap_progress: float | None
    learnt: LearningStatus
    refit_at_items: Annotated[
        int | None,
        Field(description="In a catalog that started empty: the size at which learning next refits the model."),
    ]


@dataclass
class Info(OperationRequest[ModelInfo]):
    """Return the model's properties and the catalog's item and class counts."""

    operation_name = "info"
    route = RouteSpec("GET", "/v1/model", Permission.READ, TAG)


@dataclass
class ModelFile(OperationRequest[bytes]):
    """Download the current model file, without the classes that the catalog has added or learnt."""

    operation_name = "model_file"
    route = RouteSpec("GET", "/v1/model/file", Permission.READ, TAG, response_media_type=FILE_MEDIA_TYPE)
    paths: Annotated[bool, Field(description="Include the absolute paths of the training files.")] = False


@dataclass
class ClassifierFile(OperationRequest[bytes]):
    """Download a model file with the catalog's current classes, which predicts what the catalog predicts now."""

    operation_name = "classifier_file"
    route = RouteSpec("GET", "/v1/classifier", Permission.READ, TAG, response_media_type=FILE_MEDIA_TYPE)


class SwapReport(TypedDict):
    model: str
    previous: str
    items: int
    now_seen: Annotated[list[str], Field(description="Classes whose predictions now come from training.")]
    classes_gone: Annotated[
        list[str], Field(description="Classes that only the old model had, or that `drop` left empty.")
    ]
    still_deleted: Annotated[list[str], Field(description="Classes of the new model that remain deleted.")]
    dropped_items: int
    dropped_examples: list[str]
    dropped_descriptions: dict[str, Any]


@dataclass
class SwapModel(JobRequest[SwapReport]):
    """Re-encode all items and classes with a new model, then switch atomically. Reads and writes continue."""

    operation_name = "swap_model"
    route = RouteSpec("PUT", "/v1/model", Permission.WRITE, TAG, body=FILE_MEDIA_TYPE)
    local_fields = "progress", "model"
    model: Annotated[Model | str | Path, Field(description="The new model, or the path of its file.")]
    _: KW_ONLY
    same_features: Annotated[
        bool, Field(description="Skip the check that both models use the same feature extractor.")
    ] = False
    map_attributes: Annotated[
        bool, Field(description="If the attribute columns differ, match them by name. New columns are unknown.")
    ] = False
    drop: _DropFlag = False

    def load_model(self) -> Model:
        return self.model if isinstance(self.model, Model) else Model.load(self.model)


@dataclass
class RefitHash(JobRequest[SwapReport]):
    """Refit the hash function to a sample of the stored items, and swap in the resulting model."""

    operation_name = "refit_hash"
    route = RouteSpec("POST", "/v1/model/refit", Permission.WRITE, TAG)
    seed: Annotated[int, Field(ge=0, lt=2**32, description="The random seed for sampling and fitting.")] = 0
    _: KW_ONLY
    drop: Annotated[bool, Field(description="Delete the items that have no stored features.")] = False


class RetrainResponse(TypedDict):
    trained_rows: int
    tested_rows: Annotated[int, Field(description="The number of test rows. Neither model was trained on them.")]
    old_accuracy: Annotated[float, Field(description="In percent. Without an audit, it is the mean over classes.")]
    new_accuracy: float
    difference: Annotated[Estimate, Field(description="The new accuracy less the old one, in percentage points.")]
    measured_on: str
    data: Annotated[str | None, Field(description="The path of the earlier training data, if it was read from one.")]
    swap: Annotated[SwapReport | None, Field(description="Null if the old model is kept.")]
    notes: list[str]


@dataclass
class Retrain(JobRequest[RetrainResponse]):
    """Train a new model on the server, and swap it in if the whole interval of its gain in accuracy is above zero.

    The training data is the confirmed items, the registered examples and, if its files are on the server, the current
    model's training data.
    """

    operation_name = "retrain"
    route = RouteSpec("POST", "/v1/retrain", Permission.WRITE, TAG)
    drop: _DropFlag = False
    force: Annotated[bool, Field(description="Swap the new model in, whatever the comparison shows.")] = False
    finetune: Annotated[
        bool | None, Field(description="Fine-tune the text backbone. Default: if the current model's is fine-tuned.")
    ] = None


class CompactResponse(TypedDict):
    items: int


@dataclass
class Compact(JobRequest[CompactResponse]):
    """Erase the deleted items, and reclaim their disk space. Searches continue; writes wait until it finishes."""

    operation_name = "compact"
    route = RouteSpec("POST", "/v1/compact", Permission.WRITE, TAG)
    _: KW_ONLY
    erase_history: Annotated[
        bool, Field(description="Also erase all events, with the earlier registrations and models that they keep.")
    ] = False


class TablePreview(TypedDict):
    columns: list[str]
    rows: Annotated[list[list[str]], Field(description="The first rows, with long cells truncated.")]
    text_columns: list[str]
    id_column: str | None
    error: Annotated[str | None, Field(description="Why the columns' roles cannot be inferred with these options.")]


class ImportResponse(TypedDict):
    imported: int
    left_out: NotRequired[
        Annotated[list[str], Field(description="For a table: the first 1,000 unusable rows, each with its reason.")]
    ]
    left_out_count: NotRequired[int]
    warnings: NotRequired[list[str]]
    preview: NotRequired[TablePreview]


type _ColumnOption = Annotated[str, Field(min_length=1, max_length=4_096)] | None


@dataclass
class Import(JobRequest[ImportResponse]):
    """Import the items of a Parquet export atomically or, with `filename`, those of a table of texts or features."""

    operation_name = "import"
    route = RouteSpec("POST", "/v1/import", Permission.WRITE, TAG, body=FILE_MEDIA_TYPE)
    local_fields = "progress", "source"
    source: Any  # an opened import, or the path of an uploaded export
    replace: Annotated[bool, Field(description="Whether the file's ids may overwrite stored items.")] = True
    reset: Annotated[
        bool,
        Field(description="For existing items, drop the labels, metadata and other data that the file omits."),
    ] = False
    _: KW_ONLY
    filename: Annotated[
        Annotated[str, Field(min_length=1, max_length=255)] | None,
        Field(description="The name of the table in the body. Its suffix gives the format."),
    ] = None
    text_column: Annotated[_ColumnOption, Field(description="One name, or several separated by commas.")] = None
    id_column: Annotated[_ColumnOption, Field(description="`none` derives ids from the file's content.")] = None
    class_column: Annotated[_ColumnOption, Field(description="The column of confirmed classes.")] = None
    preview: Annotated[bool, Field(description="Store nothing, and return the table's first rows and roles.")] = False

    def check_constraints(self) -> None:
        if not self.filename and (self.text_column or self.id_column or self.class_column or self.preview):
            raise InvalidInput("The column options and 'preview' apply to a table, so they need 'filename'.")


@dataclass
class DownloadRequest(JobRequest[None]):
    """An operation that writes a consistent snapshot of the catalog to `path`."""

    local_fields = "progress", "path"
    path: Path


@dataclass
class Export(DownloadRequest):
    """Export the items from a consistent snapshot."""

    operation_name = "export"
    route = RouteSpec("GET", "/v1/export", Permission.READ, TAG, response_media_type=FILE_MEDIA_TYPE)
    format: Annotated[
        Literal["parquet", "codes", "csv", "dataset"],
        Field(
            description="`parquet`: all columns. `codes`: Parquet without features and thumbnails. "
            "`csv`: those as text. `dataset`: training data as `.npz`."
        ),
    ] = "parquet"
    evidence: Annotated[
        bool, Field(description="Add to a `dataset` the arrays that retraining compares models on.")
    ] = False

    def check_constraints(self) -> None:
        if self.evidence and self.format != "dataset":
            raise InvalidInput("The 'evidence' option applies only to the format 'dataset'.")


@dataclass
class Backup(DownloadRequest):
    """Download a backup of the whole catalog, including the model."""

    operation_name = "backup"
    route = RouteSpec("GET", "/v1/backup", Permission.READ, TAG, response_media_type=FILE_MEDIA_TYPE)


class ErrorDetail(TypedDict):
    code: str
    message: str


class JobStatus(TypedDict):
    id: str
    kind: str
    state: Literal["running", "done", "failed", "cancelled"]
    started: Annotated[float, Field(description="Unix time in seconds.")]
    stage: str
    progress: Annotated[float, Field(description="The completed fraction of the current stage.")]
    result: Any
    error: ErrorDetail | None


class ListJobsResponse(TypedDict):
    jobs: list[JobStatus]


@dataclass
class ListJobs(OperationRequest[ListJobsResponse]):
    """List running and recently finished jobs, newest first."""

    operation_name = "list_jobs"
    route = RouteSpec("GET", "/v1/jobs", Permission.READ, TAG)


@dataclass
class GetJob(OperationRequest[JobStatus]):
    """Return a job's progress, and its result or error once it has finished."""

    operation_name = "get_job"
    route = RouteSpec("GET", "/v1/jobs/{id}", Permission.READ, TAG)
    id: fields.Id


@dataclass
class CancelJob(OperationRequest[JobStatus]):
    """Cancel a job. It leaves the catalog unchanged, unless it has already committed."""

    operation_name = "cancel_job"
    route = RouteSpec("DELETE", "/v1/jobs/{id}", Permission.WRITE, TAG)
    id: fields.Id
