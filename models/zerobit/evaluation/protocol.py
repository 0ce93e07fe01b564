"""The evaluation protocol: classification, calibration, retrieval and adaptation metrics on the test rows."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import log_softmax

from zerobit.classifier.fitting import learn_classes
from zerobit.classifier.sample import Sample
from zerobit.common import metrics
from zerobit.common.batching import map_rows
from zerobit.data.dataset import Dataset
from zerobit.data.dataset_builders import match_tuned_backbone
from zerobit.errors import InvalidInput
from zerobit.evaluation.baseline import UntrainedBaseline, compute_untrained_baseline
from zerobit.evaluation.class_join import join_classes
from zerobit.evaluation.logistic import compute_logistic_accuracy
from zerobit.evaluation.multi_label import MultiLabelEvaluation, evaluate_label_sets
from zerobit.evaluation.retrieval import (
    QUERY_SAMPLING,
    QUERY_STRIDE,
    evaluate_class_search,
    evaluate_item_search,
    select_database_rows,
)
from zerobit.model import Model
from zerobit.model.classes import Classes
from zerobit.model.networks import l2_normalize

CURVE_POINT_COUNT = 200  # points kept of the seen-unseen curve; bounds the report's size


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The result of `evaluate`. A metric that the test rows cannot measure is omitted, and such a curve is empty.

    Attributes:
        figures: The metrics by name, in percent, except `ece` and `novelty_auroc`, which range from 0 to 1.
            `accuracy` is over all test rows. `logistic_accuracy` is that of logistic regression on the training rows,
            if every tested class has some. The other accuracies are means over classes:
            `zsl` among unseen classes only; `seen` and `unseen` among all classes, with their
            `harmonic` mean. Retrieval metrics are `class_map`, `map`, `map_reranked` and `precision_at_10`. The suffix
            `_from_code` means from the binary code alone, `_learnt` after adaptation to unlabelled test rows, and
            `_uncalibrated` without calibration. The prefix `baseline_` means without training.
        baseline_method: A description of the classifier behind the `baseline_` metrics.
        class_names: The dataset's classes, in the order of the arrays below.
        seen: bool `(classes,)`: whether the model was trained on the class.
        class_accuracy: `(classes,)` recall among all classes, in percent. NaN for a class without test rows.
        class_precision: `(classes,)` precision, in percent. NaN for a class that is never predicted.
        confusion: int32 `(classes, classes)` row counts, indexed by true class and then by predicted class.
        seen_unseen_curve: `(points, 2)` seen and unseen accuracy in percent, by increasing penalty on seen classes.
        precision_recall: `(points, 2)` precision and recall in percent, by increasing Hamming radius.
    """

    figures: dict[str, float]
    baseline_method: str
    class_names: tuple[str, ...]
    seen: np.ndarray
    class_accuracy: np.ndarray
    class_precision: np.ndarray
    confusion: np.ndarray
    seen_unseen_curve: np.ndarray
    precision_recall: np.ndarray


def evaluate(model: Model, dataset: Dataset) -> Evaluation | MultiLabelEvaluation:
    """Measure a model's classification and retrieval on a dataset's labelled test rows.

    Classes and attributes are matched by name, and a class that the model was not trained on is unseen. An unseen
    class with no description that the model can embed is built from up to five of its rows, which are not tested.

    Args:
        model: The trained model.
        dataset: `(rows, model.dims)` features with labels, and a `split` that marks some rows as `test_seen` or
            `test_unseen`. Its training rows serve only the untrained baseline and as examples.

    Returns:
        An `Evaluation`, or for a `multi_label` model a `MultiLabelEvaluation`, with the metrics in its `figures`.

    Raises:
        InvalidInput: The dataset has no labelled test rows, its features or attributes do not match the model's, or
            a class has neither rows nor a usable description.
    """
    test_rows = np.union1d(dataset.get_labeled_rows("test_seen"), dataset.get_labeled_rows("test_unseen"))
    if not len(test_rows):
        raise InvalidInput(
            "The dataset has no test rows with labels. Mark some rows as test_seen or test_unseen in its `split`."
        )
    dataset = match_tuned_backbone(dataset, model.source)
    if model.multi_label:
        return evaluate_label_sets(model, replace(dataset, multi_label=True), test_rows)
    if dataset.multi_label:
        raise InvalidInput("The data lists several classes for an item, but the model is not multi-label.")
    classes, support_rows = join_classes(model, dataset)
    test_rows = np.setdiff1d(test_rows, support_rows)
    if not len(test_rows):
        raise InvalidInput("Every test row is needed as an example of its class. Add more test rows per class.")
    labels = dataset.labels[test_rows].astype(np.intp)
    is_unseen = ~classes.seen[labels]
    embeddings = map_rows(dataset.features, test_rows, model.embed)
    codes = model.codes(embeddings)

    classification = model.classify(embeddings, classes, k=1)
    predicted = classification.indices[:, 0]
    scores = model.compute_scores(embeddings, classes)
    figures = {"accuracy": 100 * float(np.mean(predicted == labels))} | _compute_accuracies(
        labels, predicted, scores, classes
    )
    figures |= _evaluate_codes(model, codes, labels, classes)

    precision_recall = np.empty((0, 2))
    if is_unseen.any():
        quantized = model.compact(embeddings)
        figures |= evaluate_class_search(
            labels, classes, lambda rows: _compute_log_probabilities(model, quantized[rows], classes)
        )
        item_vectors = l2_normalize(quantized.astype(np.float32))
        search_figures, precision_recall = evaluate_item_search(
            model.rerank_query(embeddings), item_vectors, codes, labels, is_unseen, QUERY_SAMPLING.max_queries
        )
        figures |= search_figures | _evaluate_adaptation(model, embeddings, quantized, labels, classes)
    figures["ece"] = metrics.compute_calibration_error(classification.probabilities[:, 0], predicted == labels)

    curve = np.empty((0, 2))
    if "harmonic" in figures:
        figures["harmonic_uncalibrated"] = _compute_accuracies(labels, scores.argmax(1), scores, classes)["harmonic"]
        novelty = model.classify(embeddings, classes.select(classes.seen), k=1).novelty
        figures["novelty_auroc"] = metrics.compute_auroc(novelty[is_unseen], novelty[~is_unseen])
        curve = 100 * np.stack(metrics.compute_seen_unseen_curve(scores, labels, classes.seen)[1:], axis=1)
        curve = curve[np.linspace(0, len(curve) - 1, CURVE_POINT_COUNT).astype(int)]

    baseline = compute_untrained_baseline(dataset, test_rows, classes.seen, model.bits, support_rows)
    figures |= {f"baseline_{name}": value for name, value in _evaluate_baseline(baseline, labels, classes).items()}

    if dataset.seen.sum() > 1 and dataset.seen[labels].all():
        figures["logistic_accuracy"] = compute_logistic_accuracy(dataset, test_rows)

    confusion = np.zeros((len(classes), len(classes)), np.int32)
    np.add.at(confusion, (labels, predicted), 1)
    return Evaluation(
        figures=figures,
        baseline_method=baseline.method_description,
        class_names=classes.names,
        seen=classes.seen,
        class_accuracy=100 * metrics.compute_class_accuracies(labels, predicted, len(classes)),
        class_precision=100 * metrics.compute_class_accuracies(predicted, labels, len(classes)),
        confusion=confusion,
        seen_unseen_curve=curve,
        precision_recall=precision_recall,
    )


def _compute_accuracies(
    labels: np.ndarray, predicted: np.ndarray, scores: np.ndarray, classes: Classes
) -> dict[str, float]:
    """Return `zsl` from `(rows, classes)` `scores`, and `unseen`, `seen` and `harmonic` from `(rows,)` `predicted`."""
    is_unseen = ~classes.seen[labels]
    figures = {}
    if is_unseen.any():
        zero_shot_predicted = np.where(classes.seen, -np.inf, scores[is_unseen]).argmax(axis=1)
        figures["zsl"] = 100 * metrics.compute_mean_class_accuracy(labels[is_unseen], zero_shot_predicted)
        figures["unseen"] = 100 * metrics.compute_mean_class_accuracy(labels[is_unseen], predicted[is_unseen])
    if not is_unseen.all():
        figures["seen"] = 100 * metrics.compute_mean_class_accuracy(labels[~is_unseen], predicted[~is_unseen])
    if "seen" in figures and "unseen" in figures:
        figures["harmonic"] = float(metrics.compute_harmonic_mean(figures["seen"], figures["unseen"]))
    return figures


def _evaluate_codes(model: Model, codes: np.ndarray, labels: np.ndarray, classes: Classes) -> dict[str, float]:
    """Return the `_from_code` metrics, which classify embeddings that were decoded from `codes`."""
    decoded = model.from_codes(codes)
    predicted = model.classify(decoded, classes, k=1, from_codes=True).indices[:, 0]
    figures = _compute_accuracies(labels, predicted, model.compute_scores(decoded, classes, from_codes=True), classes)
    return {f"{name}_from_code": figures[name] for name in ("zsl", "harmonic") if name in figures}


def _evaluate_adaptation(
    model: Model, embeddings: np.ndarray, quantized: np.ndarray, labels: np.ndarray, classes: Classes
) -> dict[str, float]:
    """Return the `_learnt` metrics: adapt to the collection without its labels, then classify the other test rows."""
    database_rows = select_database_rows(len(labels))
    query_rows = slice(None, None, QUERY_STRIDE)
    adapted_classes = learn_classes(model, classes, Sample.from_quantized(quantized[database_rows]))
    scores = model.compute_scores(embeddings[query_rows], adapted_classes)
    logits = model.calibration.compute_logits(scores, adapted_classes)
    figures = _compute_accuracies(labels[query_rows], logits.argmax(axis=1), logits, classes)
    figures |= evaluate_class_search(
        labels, classes, lambda rows: _compute_log_probabilities(model, quantized[rows], adapted_classes)
    )
    return {f"{name}_learnt": figures[name] for name in ("zsl", "harmonic", "class_map") if name in figures}


def _evaluate_baseline(baseline: UntrainedBaseline, labels: np.ndarray, classes: Classes) -> dict[str, float]:
    """Return the baseline's metrics. Class search takes the better of ranking by score and by margin."""
    is_unseen = ~classes.seen[labels]
    scores = np.zeros((len(labels), len(classes)), np.float32) if baseline.scores is None else baseline.scores
    figures = _compute_accuracies(labels, scores.argmax(axis=1), scores, classes)
    figures["accuracy"] = 100 * float(np.mean(scores.argmax(axis=1) == labels))
    if baseline.scores is None:  # chance accuracy
        figures = {name: 100 / (int((~classes.seen).sum()) if name == "zsl" else len(classes)) for name in figures}
    if is_unseen.any():
        score_figures = evaluate_class_search(labels, classes, lambda rows: scores[rows])
        margin_figures = evaluate_class_search(labels, classes, lambda rows: _compute_margins(scores[rows]))
        figures |= {name: max(score_figures[name], margin_figures[name]) for name in score_figures}
        vectors = baseline.normalized_features
        search_figures, _ = evaluate_item_search(
            vectors, vectors, baseline.codes, labels, is_unseen, QUERY_SAMPLING.min_queries
        )
        figures |= search_figures
    return figures


def _compute_margins(scores: np.ndarray) -> np.ndarray:
    """Return each class's score minus the best other class's. It replaces the log-odds for uncalibrated scores."""
    second_best, best = np.sort(np.c_[scores.min(axis=1), scores], axis=1)[:, -2:].T[..., None]
    return scores - np.where(scores == best, second_best, best)


def _compute_log_probabilities(model: Model, quantized: np.ndarray, classes: Classes) -> np.ndarray:
    """Return `(rows, classes)` log-probabilities as a catalog computes them. They rank rows as the log-odds do."""
    scorer = model.scorer
    logits = np.c_[
        scorer.compute_logits(quantized, classes),
        np.full(len(quantized), scorer.get_background_logit(classes), np.float64),
    ]
    return log_softmax(logits, axis=1)[:, :-1]
