"""Renders the report's charts as inline SVG and HTML."""

from collections.abc import Sequence
from html import escape

import numpy as np

_MAX_MATRIX_CLASSES = 36  # the columns that fit the page's width
_SHADE_THRESHOLDS = 0.1, 0.25, 0.5  # fractions of a row at which the CSS classes s1, s2 and s3 start


def render_curve(points: np.ndarray, x_label: str, y_label: str, marker: tuple[float, float] | None = None) -> str:
    """Return an SVG line chart of `(points, 2)` percentages with a dot at `marker`, or "" if there are no points."""
    if not len(points):
        return ""

    def to_svg_coordinates(x: float, y: float) -> tuple[str, str]:
        return f"{52 + 4.1 * x:.1f}", f"{260 - 2.5 * y:.1f}"

    elements = []
    for tick in range(0, 101, 20):
        x, y = to_svg_coordinates(tick, tick)
        elements.append(
            f'<path class="grid" d="M{x} 10V260M52 {y}H462"/><text x="{x}" y="277">{tick}</text>'
            f'<text class="end" x="45" y="{y}" dy="4">{tick}</text>'
        )
    vertices = " ".join(",".join(to_svg_coordinates(x, y)) for x, y in points)
    elements.append(f'<polyline points="{vertices}"/>')
    if marker:
        x, y = to_svg_coordinates(*marker)
        elements.append(f'<circle r="5" cx="{x}" cy="{y}"/>')
    elements.append(
        f'<text x="257" y="298">{x_label} (%)</text><text transform="rotate(-90)" x="-135" y="13">{y_label} (%)</text>'
    )
    return f'<svg viewBox="0 0 480 305" role="img" aria-label="{y_label} against {x_label}">{"".join(elements)}</svg>'


def render_confusion_matrix(counts: np.ndarray, class_names: Sequence[str], is_seen: np.ndarray) -> str:
    """Return an HTML table of `(true classes, predicted classes)` `counts`, shaded by their fraction of the row.

    With more than `_MAX_MATRIX_CLASSES` classes, it shows the most confused ones and sums the others in one column.
    """
    row_totals = counts.sum(axis=1)
    fractions = counts / np.maximum(row_totals, 1)[:, None]
    error_mass = fractions.sum(axis=0) + fractions.sum(axis=1) - 2 * fractions.diagonal()
    active_classes = np.flatnonzero(counts.sum(axis=0) + row_totals)
    ranked_classes = active_classes[np.argsort(-error_mass[active_classes], kind="stable")]
    visible_classes = np.sort(ranked_classes[:_MAX_MATRIX_CLASSES])
    is_truncated = len(visible_classes) < len(active_classes)
    headers = {
        index: f'<span class="{"" if is_seen[index] else "unseen"}">{escape(class_names[index])}</span>'
        for index in visible_classes
    }

    def render_cell(count: int, fraction: float, is_correct: bool) -> str:
        if not count:
            return "<td>"
        shade = np.searchsorted(_SHADE_THRESHOLDS, fraction, "right")
        return f'<td class="{"correct" if is_correct else "incorrect"} s{shade}">{count}'

    rows = []
    for label in visible_classes[row_totals[visible_classes] > 0]:
        cells = [
            render_cell(counts[label, index], fractions[label, index], index == label) for index in visible_classes
        ]
        if is_truncated:
            other_count = row_totals[label] - counts[label, visible_classes].sum()
            cells.append(render_cell(other_count, other_count / row_totals[label], is_correct=False))
        rows.append(f"<tr><th>{headers[label]}{''.join(cells)}")
    legend = "".join(
        f'<b class="incorrect s{shade}">{100 * threshold:.0f}%</b>'
        for shade, threshold in enumerate((0, *_SHADE_THRESHOLDS))
    )
    truncation_note = other_header = ""
    if is_truncated:
        truncation_note = (
            f" These are the {len(visible_classes)} of {len(active_classes)} classes that are confused most."
        )
        other_header = "<th><span>Others</span>"
    return (
        f'<p class="key"><b class="correct s2">Correct</b> Incorrect, from this fraction of the row: {legend} '
        f'<span class="unseen">Unseen classes</span> are orange.{truncation_note}</p>'
        f'<div class="scroll"><table class="matrix">'
        f"<thead><tr><td>True class ↓, predicted →<th>{'<th>'.join(headers.values())}{other_header}"
        f"<tbody>{''.join(rows)}</table></div>"
    )
