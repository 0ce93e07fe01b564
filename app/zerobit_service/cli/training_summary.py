"""Formats the summary that `zerobit train` prints: the data that was used, and the expected accuracy."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from zerobit import Dataset, Model

# When to suggest fine-tuning. Heuristics; not tuned.
MIN_FINETUNING_ROWS = 1_000
MAX_FINETUNING_ACCURACY = 96

_UNSUPERVISED_NOTE = (
    "Without labels, accuracy cannot be estimated. Search works at once. Classes improve as a catalog learns from its "
    "items, and more once you confirm some."
)


def format_training_summary(model: Model, dataset: Dataset, tried_finetuning: bool) -> str:
    """Return a multi-line summary of `model`, which was trained on `dataset`."""
    from zerobit.encoders import create_encoder

    is_unsupervised = model.start == "collection"
    labeled_count = len(dataset.get_labeled_rows("train"))
    unlabeled_count = len(dataset.unlabeled_rows)
    if is_unsupervised:
        lines = [f"fitted to a collection of {labeled_count + unlabeled_count:,} rows."]
        if model.multi_label:
            lines.append("An item may have several classes.")
        if model.classifier:
            lines.append(
                f"The classifier was fitted to {labeled_count:,} labelled rows of {dataset.seen.sum()} classes."
            )
        elif labeled_count:
            lines.append(f"The {labeled_count:,} labelled rows are their classes' examples.")
    else:
        lines = [f"from {labeled_count:,} rows of {model.seen.sum()} classes {_format_supervision(model)}."]
        if model.start == "labels" and dataset.words is not None:
            lines.append("The classes' names do not correlate with their rows, so only the labels were used.")
        if unlabeled_count:
            has_clusters = model.space.cluster_prototypes is not None
            effect = "were used to fit the codes and the search" if has_clusters else "were too few to use"
            lines.append(f"The {unlabeled_count:,} rows without a label {effect}.")
    if model.settings["scaling"] != "direction":
        lines.append(f"The features were treated as measurements, and scaled by: {model.settings['scaling']}.")
    if dataset.attribute_names and not model.attribute_names:
        lines.append("The attributes were ignored, because training with them needs 3 labelled classes.")
    if omitted_class_count := len(dataset.class_names) - len(model.class_names):
        lines.append(f"{omitted_class_count:,} classes were omitted: they have no training rows or usable description.")

    class_sources = ["attributes"] if model.attribute_names else []
    if model.has_text_projection and create_encoder(model.source) is not None:
        class_sources.append("text")
    class_sources.append("examples")
    lines.append(f"It has {len(model.class_names):,} classes. New ones are added by {' or '.join(class_sources)}.")
    if "frozen_accuracy" in model.expected:
        lines.append(
            f"Accuracy before the last round of fine-tuning: {model.expected['accuracy']:.1f}%, against "
            f"{model.expected['frozen_accuracy']:.1f}% without any, measured on "
            f"{model.expected['accuracy_rows']:,.0f} held-out rows."
        )
    elif "micro_f1" in model.expected:
        lines.append(
            f"Cross-validated micro-F1 on the labelled classes: {model.expected['micro_f1']:.1f}%, "
            f"measured on {model.expected['micro_f1_rows']:,.0f} held-out rows."
        )
    elif "accuracy" in model.expected:
        lines.append(
            f"Cross-validated accuracy on the labelled classes: {model.expected['accuracy']:.1f}%, "
            f"measured on {model.expected['accuracy_rows']:,.0f} held-out rows."
        )
    if not is_unsupervised and model.backbone_weights is None:
        lines.append(_format_expected_metrics(model.expected))
    elif is_unsupervised and not model.classifier:
        lines.append(_UNSUPERVISED_NOTE)
    has_enough_texts = len(dataset.texts) >= max(MIN_FINETUNING_ROWS, 10 * len(model.class_names))
    has_errors = len(model.class_names) > 1 and model.expected.get("accuracy", 0) < MAX_FINETUNING_ACCURACY
    if has_enough_texts and has_errors and not (tried_finetuning or model.multi_label):
        lines.append("--finetune would probably add a point or two of accuracy, in minutes on a CPU.")
    return f"{model.method}, {model.bits} bits, " + "\n".join(lines)


def _format_supervision(model: Model) -> str:
    """Return the phrase that follows "from N rows of M classes"."""
    if model.start == "words" and model.has_text_embedding_attributes:
        return "with descriptions in the feature space"
    attribute_count = len(model.attribute_names)
    return {
        "attributes": f"with {attribute_count} attributes",
        "attributes and words": f"with {attribute_count} attributes, and their names or descriptions",
        "words": "and their names or descriptions",
        "labels": "without descriptions",
    }[model.start]


def _format_expected_metrics(expected: Mapping[str, float]) -> str:
    if "zsl" not in expected:
        return "There are too few classes to estimate the accuracy on new ones."

    def format_interval(key: str) -> str:
        return f"({expected[f'{key}_low']:.0f} to {expected[f'{key}_high']:.0f})"

    examples_note = f" of {expected['examples']:.0f} examples each" if "examples" in expected else ""
    text = f"Expect about {expected['zsl']:.0f}% accuracy on new classes{examples_note} {format_interval('zsl')}"
    text += f", choosing among {expected['classes']:.0f}"
    if "harmonic" in expected:
        text += f"; {expected['harmonic']:.0f}% {format_interval('harmonic')} when trained classes compete too"
    text += f"; and {expected['class_map']:.0f}% {format_interval('class_map')} average precision in a search for one"
    return f"{text}. Measured on {expected['held_out_classes']:.0f} classes held out of training."
