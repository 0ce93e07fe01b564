"""Handlers that draw audits, report the measured quality, and set the acceptance policy.

The report's module is imported on first use, because it loads scipy.
"""

from collections.abc import Callable
from dataclasses import replace

from zerobit_service.catalog.auditing.drawing import draw_audit_items
from zerobit_service.catalog.auditing.traffic import RecentQueries, build_drift_report
from zerobit_service.catalog.idempotency import record_response
from zerobit_service.catalog.queries.formatting import format_items
from zerobit_service.catalog.synchronizer import CatalogSnapshot, IndexSynchronizer
from zerobit_service.contract import quality as contract
from zerobit_service.contract.request import Permission, handles
from zerobit_service.runtime.actor import check_write_permission, has_permission
from zerobit_service.store.audit_tables import Leakage


def _certify_precision(snapshot: CatalogSnapshot, precision: float | None) -> contract.PolicyStatus:
    from zerobit_service.catalog.auditing.report import build_policy_status

    predictor = snapshot.registry.predictor
    policy = replace(snapshot.audit, precision=precision).certify_policy(predictor)
    return build_policy_status(policy, snapshot.audit.score_evidence(predictor))


class QualityHandlers:
    def __init__(
        self, synchronizer: IndexSynchronizer, recent_queries: RecentQueries, run_learning: Callable[[], object]
    ) -> None:
        self._synchronizer = synchronizer
        self._recent_queries = recent_queries
        self._run_learning = run_learning

    @handles(contract.Audit)
    def draw_audit(self, request: contract.Audit) -> contract.AuditResponse:
        if not has_permission(Permission.WRITE):
            snapshot = self._synchronizer.get_current_snapshot()
            if snapshot.audit.audit is None:
                check_write_permission("draw an audit")
            pending_keys = snapshot.audit.rows.keys[snapshot.audit.is_pending]
            return {"items": format_items(snapshot.view.get_records(pending_keys[: request.size]))}
        with self._synchronizer.begin_write() as (writer, snapshot):
            keys = draw_audit_items(writer, snapshot, request.size, request.seed)
            response = record_response(
                writer, contract.AuditResponse(items=format_items(snapshot.view.get_records(keys)))
            )
            has_fitted_labels = Leakage.FIT in writer.audit.read_rows().leakage
        if has_fitted_labels:
            self._run_learning()
        return response

    @handles(contract.DiscardAudit)
    def discard_audit(self, request: contract.DiscardAudit) -> contract.DiscardAuditResponse:
        with self._synchronizer.begin_write() as (writer, snapshot):
            writer.audit.delete_audit()
            writer.mark_labels_changed(snapshot.audit.rows.keys.tolist())
            released_count = sum(name is not None for name in snapshot.audit.class_names)
            return record_response(writer, contract.DiscardAuditResponse(released=released_count))

    @handles(contract.Quality)
    def report_quality(self, request: contract.Quality) -> contract.QualityReport:
        from zerobit_service.catalog.auditing.report import build_quality_report

        with self._synchronizer.begin_read() as (reader, snapshot):
            drift = build_drift_report(reader, snapshot, self._recent_queries)
            draw = snapshot.audit.counted.draw
            added_count = reader.count_items(draw.next_key, snapshot.catalog_version.next_key) if draw else 0
        return build_quality_report(snapshot, drift, snapshot.view.item_count - added_count, request.classes)

    @handles(contract.GetPolicy)
    def get_policy(self, request: contract.GetPolicy) -> contract.PolicyStatus:
        snapshot = self._synchronizer.get_current_snapshot()
        return _certify_precision(snapshot, snapshot.audit.precision)

    @handles(contract.SetPolicy)
    def set_policy(self, request: contract.SetPolicy) -> contract.PolicyStatus:
        return self._store_precision(request.precision)

    @handles(contract.DeletePolicy)
    def delete_policy(self, request: contract.DeletePolicy) -> contract.PolicyStatus:
        return self._store_precision(None)

    def _store_precision(self, precision: float | None) -> contract.PolicyStatus:
        with self._synchronizer.begin_write() as (writer, snapshot):
            writer.put_precision(precision)
            return record_response(writer, _certify_precision(snapshot, precision))
