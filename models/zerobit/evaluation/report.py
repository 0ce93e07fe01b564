"""Renders an `Evaluation` as a self-contained HTML page, and formats its metrics for the command line."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path

import numpy as np

from zerobit.data.dataset import Dataset
from zerobit.evaluation import report_charts as charts
from zerobit.evaluation.protocol import Evaluation
from zerobit.model import Model
from zerobit.model.networks import l2_normalize

_PERCENTAGE_LABELS = {
    "accuracy": "All test rows (overall accuracy)",
    "logistic_accuracy": "The same by logistic regression on the training rows",
    "zsl": "Unseen classes, choosing among unseen classes (ZSL)",
    "unseen": "Unseen classes, choosing among all",
    "seen": "Seen classes, choosing among all",
    "harmonic": "Harmonic mean of seen and unseen (H)",
    "class_map": "Search for an unseen class, among items of all classes (class mAP)",
    "zsl_learnt": "ZSL after learning from unlabelled test items",
    "harmonic_learnt": "H after learning from unlabelled test items",
    "class_map_learnt": "Class mAP after learning from the items searched, unlabelled",
    "harmonic_uncalibrated": "H without calibration",
    "zsl_from_code": "ZSL from the code alone",
    "harmonic_from_code": "H from the code alone",
    "map": "Search by an unseen item, by Hamming distance (mAP)",
    "map_reranked": "mAP after reranking",
    "precision_at_10": "Precision at 10 after reranking, relative to its maximum",
}
_FRACTION_LABELS = {"ece": "Calibration error (0 is best)", "novelty_auroc": "Novelty detection, AUROC (1 is best)"}
# Each comparison maps a row label to the keys of the two metrics in that row.
_BINARY_COMPARISON = {
    "ZSL": ("zsl", "zsl_from_code"),
    "H": ("harmonic", "harmonic_from_code"),
    "mAP": ("map_reranked", "map"),
}
_MAIN_METRIC_LABELS = {"zsl": "ZSL", "harmonic": "H", "class_map": "Class mAP"}
_BASELINE_COMPARISON = {
    label: (key, f"baseline_{key}") for key, label in (_MAIN_METRIC_LABELS | {"map_reranked": "Item mAP"}).items()
}
_ADAPTATION_COMPARISON = {label: (f"{key}_learnt", key) for key, label in _MAIN_METRIC_LABELS.items()}
_MAX_CONFUSED_PAIRS = 15  # rows in the first table
_HIGH_SIMILARITY = 0.5  # from this cosine, two descriptions are reported as too similar; a heuristic
_CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def format_metric_rows(figures: Mapping[str, float]) -> list[tuple[str, str, str]]:
    """Return each metric's label, its formatted value, and the untrained baseline's value if it has one."""

    def format_value(key: str) -> str:
        if key not in figures:
            return ""
        return f"{figures[key]:.3f}" if key in _FRACTION_LABELS else f"{figures[key]:.1f}%"

    labels = _PERCENTAGE_LABELS | _FRACTION_LABELS
    return [
        (label, format_value(key), format_value(f"baseline_{key}")) for key, label in labels.items() if key in figures
    ]


def format_class_rows(evaluation: Evaluation) -> list[tuple[str, str, str, str]]:
    """Return each tested class's name, precision, recall and row count, the lowest recall first."""
    row_counts = evaluation.confusion.sum(axis=1)
    return [
        (
            evaluation.class_names[index],
            _format_precision(evaluation, index),
            f"{evaluation.class_accuracy[index]:.1f}%",
            f"{row_counts[index]:,}",
        )
        for index in np.argsort(evaluation.class_accuracy, kind="stable")
        if row_counts[index]
    ]


def _format_precision(evaluation: Evaluation, class_index: int) -> str:
    precision = evaluation.class_precision[class_index]
    return "-" if np.isnan(precision) else f"{precision:.1f}%"


def format_baseline_note(evaluation: Evaluation) -> str:
    return (
        f"The untrained baseline classifies by {evaluation.baseline_method}. "
        "It compares items by their features' cosine, and its codes are random projections."
    )


def describe_test_rows(evaluation: Evaluation) -> str:
    is_tested, is_seen = evaluation.confusion.sum(axis=1) > 0, evaluation.seen
    return (
        f"Measured on {evaluation.confusion.sum():,} test rows "
        f"of {(is_tested & is_seen).sum()} seen and {(is_tested & ~is_seen).sum()} unseen classes."
    )


def render_report(model: Model, dataset: Dataset, evaluation: Evaluation) -> str:
    """Return the HTML page for `evaluation` of `model` on `dataset`. It has no scripts or external resources."""
    is_seen = evaluation.seen
    summary = f"Model {model.digest[:12]}: {model.method}, {model.bits} bits. {describe_test_rows(evaluation)}"
    if not len(dataset.get_labeled_rows("train")):
        summary += " Every row is tested. Any that the model was trained on inflate the metrics."
    metric_rows = [(escape(label), *values) for label, *values in format_metric_rows(evaluation.figures)]
    sections = [
        _render_section(
            f"{'Descriptions' if dataset.attribute_names or dataset.words is not None else 'Classes'} to improve",
            "The pairs that are confused most, counting both ways. A trained class changes only with its rows.",
            _render_confused_pairs(dataset, evaluation, model.has_named_attributes),
            css_class="wide stacked",
        ),
        _render_section(
            "Figures",
            "After the overall accuracy, accuracies are means over classes.",
            _render_table(("Figure", "Model", "Untrained"), metric_rows),
            "tall",
        ),
        _render_section(
            "What training added",
            format_baseline_note(evaluation),
            _render_comparison(evaluation.figures, _BASELINE_COMPARISON, ("Model", "Untrained")),
        ),
        _render_section(
            "What a collection adds",
            "The classes were adapted to two thirds of the test rows, unlabelled. ZSL and H are on the other third.",
            _render_comparison(evaluation.figures, _ADAPTATION_COMPARISON, ("Learnt", "Described")),
        ),
        _render_section(
            "Expected against measured",
            "What training expected from the seen classes that it held out.",
            _render_expected_metrics(model.expected, evaluation),
        ),
        _render_section(
            "Real-valued against binary",
            f"What is kept when an item is known only by its {model.bits} bits.",
            _render_comparison(evaluation.figures, _BINARY_COMPARISON, ("Real-valued", "Binary")),
        ),
        _render_section(
            "Seen against unseen",
            "Favouring unseen classes costs accuracy on seen ones. The dot is the model's calibrated choice.",
            _render_seen_unseen_curve(evaluation),
        ),
        _render_section(
            "Precision against recall",
            "Retrieval of unseen classes as the Hamming radius grows.",
            charts.render_curve(evaluation.precision_recall[:, ::-1], "Recall", "Precision"),
        ),
        _render_section(
            "Confusion matrix",
            "Each row counts the predictions for one class's test rows.",
            charts.render_confusion_matrix(evaluation.confusion, evaluation.class_names, is_seen),
            css_class="wide",
        ),
        _render_section(
            "Accuracy per class",
            "Choosing among all classes, worst first.",
            _render_class_accuracies(evaluation),
            css_class="wide stacked",
        ),
    ]
    stylesheet = Path(__file__).with_suffix(".css").read_text(encoding="utf-8")
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>zerobit evaluation</title>'
        f'<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">'
        f"<style>{stylesheet}</style>"
        f"<header><h1>zerobit evaluation</h1><p>{escape(summary)}</p></header><main>{''.join(sections)}</main></html>\n"
    )


def _render_section(title: str, note: str, content: str, css_class: str = "") -> str:
    """Return a section around the HTML `content`. A section without content is omitted."""
    if not content:
        return ""
    return f'<section class="{css_class}"><h2>{title}</h2><p>{escape(note)}</p>{content}</section>'


def _render_table(column_names: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table of HTML cells, or "" without rows. Narrow screens label each cell by its `title` attribute."""
    body = "".join(
        "<tr>" + "".join(f'<td title="{name}">{cell}' for name, cell in zip(column_names, row, strict=True))
        for row in rows
    )
    return f"<table><thead><tr><th>{'<th>'.join(column_names)}<tbody>{body}</table>" if body else ""


def _render_bar(percent: float, css_class: str = "") -> str:
    return f'<span class="bar {css_class}"><i style="width:{percent:.0f}%"></i></span> {percent:.1f}%'


def _render_class_name(evaluation: Evaluation, class_index: int) -> str:
    name = escape(evaluation.class_names[class_index]).replace("_", "_<wbr>")
    return name + ("" if evaluation.seen[class_index] else " <small>unseen</small>")


def _render_comparison(
    figures: Mapping[str, float], keys_by_label: Mapping[str, tuple[str, str]], column_names: tuple[str, str]
) -> str:
    rows = [
        (label, _render_bar(figures[first_key]), _render_bar(figures[second_key], "other"))
        for label, (first_key, second_key) in keys_by_label.items()
        if first_key in figures and second_key in figures
    ]
    return _render_table(("Figure", *column_names), rows)


def _render_expected_metrics(expected: Mapping[str, float], evaluation: Evaluation) -> str:
    rows = [
        (
            label,
            f"{expected[key]:.1f}%",
            f"{expected[f'{key}_low']:.0f} to {expected[f'{key}_high']:.0f}%" if f"{key}_low" in expected else "",
            f"{evaluation.figures[key]:.1f}%",
        )
        for key, label in _MAIN_METRIC_LABELS.items()
        if key in expected and key in evaluation.figures
    ]
    if rows:
        rows.append(("Unseen classes at a time", f"{expected['classes']:.0f}", "", str((~evaluation.seen).sum())))
    return _render_table(("Figure", "Expected", "Likely range", "Measured"), rows)


def _render_seen_unseen_curve(evaluation: Evaluation) -> str:
    figures = evaluation.figures
    operating_point = (figures["seen"], figures["unseen"]) if "harmonic" in figures else None
    return charts.render_curve(
        evaluation.seen_unseen_curve, "Accuracy on seen classes", "Accuracy on unseen classes", operating_point
    )


def _render_confused_pairs(dataset: Dataset, evaluation: Evaluation, has_named_attributes: bool) -> str:
    """Return a table of the class pairs with the highest sum of error rates in both directions, with advice."""
    counts = evaluation.confusion
    row_totals = counts.sum(axis=1)
    rates = counts / np.maximum(row_totals, 1)[:, None]
    pair_rates = np.triu(rates + rates.T, 1)
    pairs = np.argwhere(pair_rates > 0)[np.argsort(-pair_rates[pair_rates > 0], kind="stable")]

    descriptions = dataset.attributes if dataset.words is None or has_named_attributes else dataset.words
    has_descriptions = descriptions.size > 0
    is_known = ~np.isnan(descriptions)
    column_means = np.nansum(descriptions, axis=0) / np.maximum(is_known.sum(axis=0), 1)
    centered = np.where(is_known, descriptions - column_means, 0)

    def format_errors(label: int, predicted: int) -> str:
        return f"{counts[label, predicted]} of {row_totals[label]}" if row_totals[label] else "not tested"

    rows = []
    for label, predicted in pairs[:_MAX_CONFUSED_PAIRS].tolist():
        if rates[label, predicted] < rates[predicted, label]:
            label, predicted = predicted, label
        cells = [
            _render_class_name(evaluation, label),
            _render_class_name(evaluation, predicted),
            format_errors(label, predicted),
            format_errors(predicted, label),
        ]
        similarity = float(l2_normalize(centered[label]) @ l2_normalize(centered[predicted]))
        if has_descriptions:
            cells.append(f"{similarity:.2f}")
            if has_named_attributes:
                differences = np.abs(centered[label] - centered[predicted])
                top_columns = np.argsort(-differences)[:2]
                names = [dataset.attribute_names[column] for column in top_columns if differences[column]]
                cells[-1] += f"; they differ most in {escape(', '.join(names)) or 'nothing'}"
        unseen_names = [
            _render_class_name(evaluation, index) for index in (label, predicted) if not evaluation.seen[index]
        ]
        rows.append([*cells, _format_advice(unseen_names, similarity, has_descriptions)])
    similarity_column = ["Similarity of descriptions"] if has_descriptions else []
    return _render_table(("Class", "Predicted as", "Rows", "Reverse", *similarity_column, "What to do"), rows)


def _format_advice(unseen_names: list[str], similarity: float, has_descriptions: bool) -> str:
    """Return the remedy for a confused pair. `unseen_names` has the pair's unseen classes, as HTML."""
    if not unseen_names:
        return "Both were trained on. Check their labels, and add rows."
    subject = unseen_names[0] if len(unseen_names) == 1 else "both"
    if not has_descriptions:
        return f"Give more examples of {subject}."
    if similarity >= _HIGH_SIMILARITY:
        return f"The descriptions are too similar. In {subject}, add what distinguishes them."
    verb = "is" if len(unseen_names) == 1 else "are"
    return f"The descriptions differ, but the items do not show it. Check how {subject} {verb} described."


def _render_class_accuracies(evaluation: Evaluation) -> str:
    rows = []
    for label in np.argsort(evaluation.class_accuracy, kind="stable"):
        error_counts = evaluation.confusion[label].copy()
        test_row_count = error_counts.sum()
        if not test_row_count:
            continue
        error_counts[label] = 0
        accuracy_bar = _render_bar(evaluation.class_accuracy[label], "" if evaluation.seen[label] else "unseen")
        top_error = _render_class_name(evaluation, error_counts.argmax()) if error_counts.any() else ""
        precision = _format_precision(evaluation, label)
        rows.append((_render_class_name(evaluation, label), accuracy_bar, precision, str(test_row_count), top_error))
    return _render_table(("Class", "Recall", "Precision", "Test rows", "Most often confused with"), rows)
