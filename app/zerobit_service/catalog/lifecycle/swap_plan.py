"""Determines which classes and items a model swap can migrate to the new model, and which it would drop."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from zerobit.common.names import format_name_list
from zerobit.common.sources import is_same_source
from zerobit.errors import InvalidInput
from zerobit.model import Model
from zerobit_service.catalog.encoder_service import can_embed_input
from zerobit_service.catalog.lifecycle.reencoding import FeatureReencoder
from zerobit_service.catalog.synchronizer import CatalogSnapshot
from zerobit_service.contract.maintenance import SwapModel
from zerobit_service.errors import SwapBlocked
from zerobit_service.store.reader import CatalogReader
from zerobit_service.store.rows import ClassDescription, StoredClass


@dataclass
class SwapPlan:
    """The class rows that a swap stores, and the data that it drops."""

    kept_classes: list[StoredClass] = field(default_factory=list)  # migrated rows, and those of deleted classes
    dropped_descriptions: dict[str, Any] = field(default_factory=dict)  # the original descriptions, by class name
    dropped_examples: list[str] = field(default_factory=list)  # the classes that lose at least one example
    dropped_keys: Sequence[int] | np.ndarray = ()  # the items that have neither reusable features nor a usable text


def build_swap_plan(
    reader: CatalogReader, snapshot: CatalogSnapshot, new_model: Model, options: SwapModel, reencoder: FeatureReencoder
) -> SwapPlan:
    """Plan the swap. Unless `options.drop` is set, raises SwapBlocked with every cause of data loss and its remedy."""
    if new_model.multi_label != snapshot.model.multi_label:
        raise InvalidInput(
            f"Only the {'new model' if new_model.multi_label else 'catalog'} is multi-label, and a swap cannot change "
            "that. Create a catalog with the new model, and import an export of this one."
        )
    plan = SwapPlan(dropped_keys=reader.find_keys_without_sources(reencoder.sources))
    for row in reader.read_classes():
        if row.description is None:
            plan.kept_classes.append(row)
        elif row.is_deleted:
            # A deleted class never blocks a swap, so its losses go to a separate plan. What migrates stays restorable.
            separate_plan = SwapPlan()
            plan_class(reader, row, snapshot.model, new_model, options, reencoder, separate_plan)
            restorable_rows = [
                migrated_row._replace(description=migrated_row.description._replace(is_deleted=True))
                for migrated_row in separate_plan.kept_classes
                if migrated_row.description
            ]
            plan.kept_classes += restorable_rows or [StoredClass(row.name, None)]
        else:
            plan_class(reader, row, snapshot.model, new_model, options, reencoder, plan)
    blockers = _list_blockers(plan, snapshot, new_model, reencoder)
    if blockers and not options.drop:
        raise SwapBlocked(
            "The new model is incompatible with the stored data. "
            + " ".join(f"({number}) {blocker}" for number, blocker in enumerate(blockers, 1))
            + " Or use the 'drop' option to delete the data that cannot be migrated."
        )
    return plan


def plan_class(
    reader: CatalogReader,
    row: StoredClass,
    old_model: Model,
    new_model: Model,
    options: SwapModel,
    reencoder: FeatureReencoder,
    plan: SwapPlan,
) -> None:
    """Migrate the attributes, text and examples of `row`, and add the new row and any losses to `plan`."""
    name, description, examples = row
    assert description is not None
    can_reuse_features = reencoder.sources.can_reuse_features
    new_description = ClassDescription()
    has_loss = False

    if description.attributes is not None or description.base_attributes is not None:
        can_map_columns = _has_compatible_columns(description, old_model, new_model) or options.map_attributes
        # Attributes that are text embeddings are only valid with the same feature source.
        can_migrate = can_map_columns and (can_reuse_features or not old_model.has_text_embedding_attributes)
        migrated_description = _migrate_attributes(description, old_model, new_model) if can_migrate else None
        new_description = migrated_description or new_description
        has_loss = migrated_description is None

    if description.text is not None:
        if can_reuse_features and new_model.has_text_projection:
            new_description = new_description._replace(text=description.text, text_embedding=description.text_embedding)
        elif can_embed_input(new_model, "words"):
            text_embedding = reencoder.embed_texts_cached("words", (description.text,))[0].tolist()
            new_description = new_description._replace(text=description.text, text_embedding=text_embedding)
        else:
            has_loss = True
    if has_loss:
        plan.dropped_descriptions[name] = {
            "attributes": description.attributes,
            "like": description.like,
            "base": description.base_attributes,
        } | ({"text": description.text} if description.text else {})

    if examples is not None and not can_reuse_features:
        example_texts = reader.read_example_texts(description) if reencoder.sources.can_embed_texts else []
        if len(example_texts) < examples.size // old_model.dims:
            plan.dropped_examples.append(name)
        examples = reencoder.embed_texts_cached("text", tuple(example_texts)).ravel() if example_texts else None

    if description.model_class_name in new_model.class_names:
        new_description = new_description._replace(model_class_name=description.model_class_name)
    if np.array_equal(old_model.space.reference_prototypes, new_model.space.reference_prototypes):  # one space
        new_description = new_description._replace(merged_functions=description.merged_functions)
    if examples is not None:
        new_description = new_description._replace(
            example_texts=description.example_texts, example_items=description.example_items
        )
    if examples is not None or new_description != ClassDescription():
        plan.kept_classes.append(
            StoredClass(name, new_description._replace(generation=description.generation), examples)
        )


def _has_compatible_columns(description: ClassDescription, old_model: Model, new_model: Model) -> bool:
    """Return whether the models have the same attributes, or `description` only names attributes of `new_model`."""
    new_names = set(new_model.attribute_names)
    return set(old_model.attribute_names) == new_names or (
        not description.base_attributes
        and isinstance(description.attributes, dict)
        and set(description.attributes) <= new_names
    )


def _migrate_attributes(description: ClassDescription, old_model: Model, new_model: Model) -> ClassDescription | None:
    """Return a description with only the attributes, converted for `new_model`, or None if they are not usable."""
    base_attributes = None
    if description.base_attributes is not None:
        # Base attributes are in the training table's units, which may differ between models, so convert via fractions.
        old_fractions = old_model.fractions(np.array(description.base_attributes, np.float32)).tolist()
        fractions_by_name = dict(zip(old_model.attribute_names, old_fractions, strict=True))
        fractions = _remap_attribute_values(fractions_by_name, old_model, new_model)
        known_fractions = {name: fraction for name, fraction in fractions.items() if not np.isnan(fraction)}
        with suppress(InvalidInput):
            base_attributes = new_model.describe(known_fractions).tolist()
    attributes = _remap_attribute_values(description.attributes, old_model, new_model)
    migrated_description = ClassDescription(attributes, description.like, base_attributes)
    try:
        return None if migrated_description.resolve_attributes(new_model) is None else migrated_description
    except InvalidInput:
        return None


def _remap_attribute_values(values: Any, old_model: Model, new_model: Model) -> Any:
    """Map a dict or list of attribute values to the columns of `new_model`, by name. None is returned unchanged."""
    if isinstance(values, dict):
        return {name: value for name, value in values.items() if name in new_model.attribute_names}
    if not values:
        return values
    values_by_name = dict(zip(old_model.attribute_names, values, strict=True))
    return [values_by_name.get(name) for name in new_model.attribute_names]


def _list_blockers(
    plan: SwapPlan, snapshot: CatalogSnapshot, new_model: Model, reencoder: FeatureReencoder
) -> list[str]:
    """Return one message for each cause of data loss in `plan`."""
    old_model, dropped_keys = snapshot.model, plan.dropped_keys
    blockers = []
    if not reencoder.sources.can_reuse_features and (dropped_keys or plan.dropped_examples):
        text_clause = " that have no text" if reencoder.sources.can_embed_texts else ""
        blockers.append(
            f"It was trained on another feature source ({new_model.dims} values a row, "
            f"{dict(new_model.source) or 'unnamed'}) than that of the {len(dropped_keys)} items "
            f"and the examples of {len(plan.dropped_examples)} classes "
            f"({old_model.dims}, {dict(old_model.source) or 'unnamed'}){text_clause}."
            + _build_same_features_hint(old_model, new_model)
        )
    elif dropped_keys:
        example_ids = snapshot.view.get_ids(np.array(dropped_keys[:5]))
        blockers.append(
            f"{len(dropped_keys)} items have a code but no stored features, such as {format_name_list(example_ids)}. "
            "Upsert them with features."
        )
    text_class_names = [
        name
        for name, description in plan.dropped_descriptions.items()
        if "text" in description and not can_embed_input(new_model, "words")
    ]
    if text_class_names:
        blockers.append(f"It cannot read the texts that describe the classes {format_name_list(text_class_names)}.")
    if attribute_class_names := [name for name in plan.dropped_descriptions if name not in text_class_names]:
        changed_columns = sorted(set(old_model.attribute_names) ^ set(new_model.attribute_names))
        blockers.append(
            f"Its attribute columns differ ({format_name_list(changed_columns) or 'in meaning'}), which affects the "
            f"classes {format_name_list(attribute_class_names)}. "
            "The 'map_attributes' option keeps the values of the columns that remain."
        )
    return blockers


def _build_same_features_hint(old_model: Model, new_model: Model) -> str:
    """Return a sentence, with a leading space, on when the 'same_features' option applies, or "" if it cannot."""
    old_source, new_source = old_model.source, new_model.source
    if old_source.get("decoding") != new_source.get("decoding") and is_same_source(
        {**old_source, "decoding": None}, {**new_source, "decoding": None}
    ):
        return (
            " Only the image decoding version differs. If no stored image has over 8 bits per sample or is "
            "near-white with transparency, use the 'same_features' option."
        )
    if old_model.dims == new_model.dims:
        return " If it is in fact the same extractor, use the 'same_features' option."
    return ""
