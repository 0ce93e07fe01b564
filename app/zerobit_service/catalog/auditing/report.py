"""Builds the responses that state the measured quality and the policy's status."""

from datetime import UTC, datetime

import numpy as np

from zerobit.classifier.sample import NO_CLASS, UNLABELED
from zerobit.evaluation import quality
from zerobit.evaluation.audit import MIN_EVIDENCE_LABELS, AuditEvidence
from zerobit.evaluation.certification import CERTIFICATION_LEVEL, estimate_missing_labels
from zerobit.evaluation.figures import Estimate
from zerobit.evaluation.intervals import estimate_proportion
from zerobit.model.acceptance import AcceptancePolicy
from zerobit_service.catalog.auditing.leakage import has_unrecorded_training_rows
from zerobit_service.catalog.auditing.state import AuditState
from zerobit_service.catalog.synchronizer import CatalogSnapshot
from zerobit_service.contract.quality import AuditSummary, ClassQuality, DriftReport, PolicyStatus, QualityReport
from zerobit_service.store.audit_tables import Leakage


def _format_percent(fraction: float) -> str:
    return f"{100 * fraction:.4g}%"


def build_policy_status(policy: AcceptancePolicy | None, evidence: AuditEvidence) -> PolicyStatus:
    status = PolicyStatus(
        precision=policy.precision if policy else None,
        certified=bool(policy and policy.threshold is not None),
        threshold=policy.threshold if policy else None,
        coverage=None,
        sample_size=evidence.label_count,
        missing_labels=None,
        message="There is no policy.",
    )
    if policy is None:
        return status
    requirement = f"{_format_percent(policy.precision)} precision"
    if status["certified"]:
        accepted_count = int(policy.accept_scores(evidence.scores).sum())
        status["coverage"] = estimate_proportion(accepted_count, len(evidence.scores) - accepted_count)
        status["missing_labels"] = 0
        status["message"] = (
            f"{requirement} is certified at {CERTIFICATION_LEVEL:.0%} confidence. "
            f"It accepts {accepted_count / len(evidence.scores):.0%} of the {len(evidence.scores):,} audited items."
        )
    elif (missing_count := estimate_missing_labels(evidence, policy.precision)) is None:
        status["message"] = (
            f"Nothing is accepted: on {evidence.label_count:,} audit labels, even the surest predictions fall short of "
            f"{requirement}. Confirm items outside the audit, including some of no class, or require less."
        )
    else:
        status["missing_labels"] = missing_count
        amount = "about" if evidence.label_count else "at least"
        status["message"] = (
            f"Nothing is accepted: certifying {requirement} needs {amount} {missing_count:,} more audit labels."
        )
    return status


def _summarize_audit(state: AuditState, evidence: AuditEvidence, stored_count: int) -> AuditSummary | None:
    draw = state.counted.draw
    return draw and {
        "drawn_at": draw.time,
        "population": round(stored_count * draw.eligible_fraction),
        "size": int(state.is_live.sum()),
        "counted": evidence.label_count,
        "skipped": int(evidence.is_skipped.sum()),
        "pending": int(state.is_pending.sum()),
    }


def _describe_evidence(summary: AuditSummary | None) -> str:
    if summary is None:
        return "Nothing has been measured. Draw an audit, and confirm its items."
    if not summary["counted"]:
        return f"Nothing has been measured: the audit needs {MIN_EVIDENCE_LABELS} labels. Confirm its items in order."
    return (
        f"Measured on {summary['counted']:,} labels that the classifier was not trained on: a uniform random sample of "
        f"{summary['population']:,} items that were stored on {datetime.fromtimestamp(summary['drawn_at'], UTC):%F}."
    )


def _list_notes(snapshot: CatalogSnapshot, evidence: AuditEvidence, drift: DriftReport, stored_count: int) -> list[str]:
    """Return the reasons for caution. `stored_count` is the number of items that remain of the counted draw's."""
    state, draw = snapshot.audit, snapshot.audit.counted.draw
    if draw is None:
        return []
    leakage, added_count = state.rows.leakage[state.is_live], snapshot.view.item_count - stored_count
    counted_rows = state.counted.rows
    deleted_count, skipped_count = np.sum(~state.is_live[counted_rows]), np.sum(state.is_pending[counted_rows])
    trained_count, fitted_count = np.sum(leakage == Leakage.PERMANENT), np.sum(leakage == Leakage.FIT)
    uncounted_count = np.delete(state.is_labeled & ~state.rows.was_labeled, counted_rows).sum()
    excluded_count = round(stored_count * (1 - draw.eligible_fraction))
    consequence = "They count as wrong for the policy, and either way in the intervals."
    counted_notes = (
        (skipped_count, f"audited items were skipped. {consequence} Confirm each, as of no class if need be."),
        (deleted_count, f"more audited items were deleted than chance explains. {consequence}"),
        (trained_count, "audited items were trained on, so they count as skipped. Discard the audit, and draw anew."),
        (fitted_count, "audit labels will count once the catalog has learnt again without them."),
        (uncounted_count, "audit labels do not count yet, because too many items before them have none."),
        (excluded_count, "stored items are not represented, because the model or a class was trained on them."),
        (added_count, "items were stored after the draw, and are not represented. Extend the audit to cover them."),
    )
    notes = [f"{count:,} {note}" for count, note in counted_notes if count > 0]
    if has_unrecorded_training_rows(snapshot.model):
        notes.append(
            "The model does not record its training rows, so items with a label were left out of the draw. "
            "If training rows are stored without their labels, the figures are too high."
        )
    for source, summary in (("queries", drift["queries"]), ("items", drift["items"])):
        if summary and summary["shifted"]:
            notes.append(
                f"The audit no longer represents the traffic: the {summary['size']:,} latest {source} differ "
                f"in their {' and '.join(summary['shifted'])}. The figures and the policy may not hold for them."
            )
    return notes


def _scale_to_count(share: Estimate | None, item_count: float) -> Estimate | None:
    return share and Estimate(
        estimate=round(share["estimate"] * item_count),
        low=round(share["low"] * item_count),
        high=round(share["high"] * item_count),
        sample_size=share["sample_size"],
    )


def build_quality_report(
    snapshot: CatalogSnapshot, drift: DriftReport, stored_count: int, include_classes: bool
) -> QualityReport:
    """`stored_count` is the number of items that remain of those at the time of the counted draw."""
    state, predictor = snapshot.audit, snapshot.registry.predictor
    evidence = state.score_evidence(predictor)
    accuracy, summary = quality.estimate_accuracy(evidence), _summarize_audit(state, evidence, stored_count)
    label_sets = state.score_label_sets(predictor) if snapshot.model.multi_label else None
    classes: list[ClassQuality] = []
    if summary and evidence.label_count and include_classes:
        for index, name in enumerate(predictor.classes.names):
            class_evidence = (evidence, index) if label_sets is None else (label_sets.get_class_evidence(index), 0)
            precision, recall, share = quality.estimate_class_figures(*class_evidence)
            count = _scale_to_count(share, summary["population"])
            classes.append({"class": name, "precision": precision, "recall": recall, "count": count})
    report: QualityReport = {
        "accuracy": accuracy,
        "measured_on": _describe_evidence(summary),
        "no_class": quality.estimate_label_share(evidence, NO_CLASS),
        "classes": classes,
        "curve": quality.compute_precision_coverage_curve(evidence) if evidence.label_count else [],
        "more_labels": quality.estimate_label_budgets(accuracy, evidence.label_count) if accuracy else [],
        "audit": summary,
        "policy": build_policy_status(predictor.policy, evidence),
        "drift": drift,
        "notes": _list_notes(snapshot, evidence, drift, stored_count),
    }
    if label_sets is not None:
        report["exact_match"] = quality.estimate_exact_match(label_sets)
        report["micro_f1"] = quality.estimate_micro_f1(label_sets)
        is_incomplete = (label_sets.label_matrix == UNLABELED).any(axis=1)
        if outdated_count := np.sum(is_incomplete & state.is_labeled[state.counted.rows]):
            report["notes"].append(
                f"{outdated_count:,} audited items were confirmed before a class was registered, so they count as "
                "skipped for that class. Confirm them again."
            )
    return report
