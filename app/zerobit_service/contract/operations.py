"""The operation methods that `Catalog`, `Client` and `AsyncClient` share, and the list of routed requests."""

from abc import ABC, abstractmethod
from typing import Any, Self

from zerobit.model import Model
from zerobit_service.contract import classes, history, items, learning, maintenance, quality, queries
from zerobit_service.contract.request import OperationRequest, make_operation_method


class OperationMethods:
    """Each method validates its options locally, and passes the request to the subclass's `_execute_request`."""

    encode = make_operation_method(queries.Encode)
    encode_batch = make_operation_method(queries.EncodeBatch)
    classify = make_operation_method(queries.Classify)
    classify_batch = make_operation_method(queries.ClassifyBatch)
    search = make_operation_method(queries.Search)
    search_batch = make_operation_method(queries.SearchBatch)
    search_columns = make_operation_method(queries.SearchColumns)
    duplicates = make_operation_method(queries.Duplicates)

    list_classes = make_operation_method(classes.ListClasses)
    put_classes = make_operation_method(classes.PutClasses)
    put_class = make_operation_method(classes.PutClass)
    get_class = make_operation_method(classes.GetClass)
    delete_class = make_operation_method(classes.DeleteClass)
    reset_class = make_operation_method(classes.ResetClass)
    restore_class = make_operation_method(classes.RestoreClass)
    rename_class = make_operation_method(classes.RenameClass)
    merge_class = make_operation_method(classes.MergeClass)
    list_examples = make_operation_method(classes.ListExamples)
    remove_examples = make_operation_method(classes.RemoveExamples)
    preview = make_operation_method(classes.Preview)
    propose = make_operation_method(classes.Propose)

    upsert = make_operation_method(items.Upsert)
    list_items = make_operation_method(items.ListItems)
    get_item = make_operation_method(items.GetItem)
    update_item = make_operation_method(items.UpdateItem)
    delete_item = make_operation_method(items.DeleteItem)
    delete_items = make_operation_method(items.DeleteItems)
    thumbnail = make_operation_method(items.Thumbnail)

    learn = make_operation_method(learning.Learn)
    discard_learning = make_operation_method(learning.DiscardLearning)
    confirm = make_operation_method(learning.Confirm)
    review = make_operation_method(learning.Review)
    label_issues = make_operation_method(learning.LabelIssues)
    discover = make_operation_method(learning.Discover)

    audit = make_operation_method(quality.Audit)
    discard_audit = make_operation_method(quality.DiscardAudit)
    set_policy = make_operation_method(quality.SetPolicy)
    get_policy = make_operation_method(quality.GetPolicy)
    delete_policy = make_operation_method(quality.DeletePolicy)
    quality = make_operation_method(quality.Quality)

    revert = make_operation_method(history.Revert)
    history = make_operation_method(history.History)

    info = make_operation_method(maintenance.Info)
    classifier_file = make_operation_method(maintenance.ClassifierFile)
    swap_model = make_operation_method(maintenance.SwapModel)
    refit_hash = make_operation_method(maintenance.RefitHash)
    compact = make_operation_method(maintenance.Compact)
    list_jobs = make_operation_method(maintenance.ListJobs)
    get_job = make_operation_method(maintenance.GetJob)
    cancel_job = make_operation_method(maintenance.CancelJob)


class BlockingOperations(OperationMethods, ABC):
    """The base of `Catalog` and `Client`, whose methods block until the response is available."""

    def _get_current_model(self) -> Model:
        return self.model

    @abstractmethod
    def _execute_request[Response](self, request: OperationRequest[Response]) -> Response: ...

    @property
    @abstractmethod
    def model(self) -> Model:
        """The catalog's current model."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


_METHOD_REQUEST_TYPES = [
    method.request_type for method in vars(OperationMethods).values() if hasattr(method, "request_type")
]
# Upsert has no route: clients send it as UpsertItems.
ROUTED_REQUEST_TYPES: list[type[OperationRequest[Any]]] = [
    items.UpsertItems,
    *(request_type for request_type in _METHOD_REQUEST_TYPES if hasattr(request_type, "route")),
    *(maintenance.ModelFile, maintenance.Import, maintenance.Export, maintenance.Backup, maintenance.Retrain),
]
