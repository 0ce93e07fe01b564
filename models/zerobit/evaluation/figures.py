"""The types of an audit's figures, as responses contain them. Importing them does not load scipy."""

from typing import TypedDict


class Estimate(TypedDict):
    """A measured value with its 95% confidence interval, and the number of labelled items that it was measured on."""

    estimate: float
    low: float
    high: float
    sample_size: int


class CurvePoint(TypedDict):
    """The share of items whose acceptance score is at least `threshold`, and the precision of their predictions."""

    threshold: float
    coverage: float
    precision: Estimate


class LabelBudget(TypedDict):
    """About `labels` more audit labels would narrow the accuracy's interval to plus or minus `margin`."""

    margin: float
    labels: int
