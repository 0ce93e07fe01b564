"""Converts `PutClass` requests to class rows.

`embed_registrations` runs the backbone, outside any transaction. `build_class_row` then validates a request against
the database and the registry, inside the caller's transaction.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from zerobit.common.names import convert_name_to_text, format_name_list
from zerobit.errors import InvalidInput
from zerobit.model import Model
from zerobit_service.catalog.classes.registry import ClassRegistry
from zerobit_service.catalog.encoder_service import EncoderService, can_embed_input
from zerobit_service.catalog.queries.class_search import extract_attributes
from zerobit_service.catalog.queries.query_resolver import make_item_not_found_error
from zerobit_service.contract import limits
from zerobit_service.contract.classes import PutClass
from zerobit_service.contract.values import as_feature_matrix, to_json
from zerobit_service.store.reader import CatalogReader
from zerobit_service.store.rows import ClassDescription, StoredClass, hash_text, split_rows


class EmbeddedRegistration(NamedTuple):
    """The backbone's outputs for one `PutClass` request."""

    text: str | None
    text_embedding: list[float] | None
    example_features: list[np.ndarray]  # a float32 (examples, dims) matrix for the images, and one for the texts


class _InheritedExamples(NamedTuple):
    """What a registration takes from the class that its `examples_from` option names."""

    features: np.ndarray | None  # float32 (examples, dims)
    description: ClassDescription  # supplies `example_texts` and `example_items`
    model_class_name: str | None  # the built-in class whose trained prototype or examples are inherited


def embed_registrations(
    encoder_service: EncoderService, model: Model, requests: Sequence[PutClass]
) -> list[EmbeddedRegistration]:
    """Embed each request's class text, example images and example texts."""
    class_texts = [_resolve_class_text(model, request) for request in requests]
    present_texts = list(filter(None, class_texts))
    text_embeddings = iter(
        encoder_service.embed_inputs(model, "words", present_texts)[0].tolist() if present_texts else ()
    )
    embedded_registrations = []
    for request, text in zip(requests, class_texts, strict=True):
        examples_by_type: dict[str, Sequence[bytes | str]] = {
            "image": request.images or (),
            "text": request.texts or (),
        }
        check_example_count(sum(map(len, examples_by_type.values())))
        example_features = [
            encoder_service.embed_inputs(model, input_type, examples)[0]
            for input_type, examples in examples_by_type.items()
            if examples
        ]
        text_embedding = None if text is None else next(text_embeddings)
        embedded_registrations.append(EmbeddedRegistration(text, text_embedding, example_features))
    return embedded_registrations


def build_class_row(
    reader: CatalogReader, registry: ClassRegistry, request: PutClass, embedded: EmbeddedRegistration
) -> StoredClass:
    """Validate `request` and return the row to store. Inherited examples come first, followed by the new ones."""
    model = registry.model
    item_features, item_references = _read_item_examples(reader, request.items) if request.items else (None, [])
    inherited = _read_inherited_examples(reader, registry, request)
    example_texts = _append_new_values(inherited.description.example_texts or [], request.texts or ())
    example_items = _append_new_values(inherited.description.example_items or [], item_references)
    try:
        description = registry.build_description(request.attributes, request.like, request.base)._replace(
            text=embedded.text,
            text_embedding=embedded.text_embedding,
            example_texts=example_texts or None,
            example_items=example_items or None,
            model_class_name=inherited.model_class_name,
            generation=_select_generation(reader, registry, request),
        )
        example_matrices = [
            as_feature_matrix(features, model.dims, "examples")
            for features in (request.examples, *embedded.example_features, item_features)
            if features is not None
        ]
        if inherited.features is not None:  # an example that is both inherited and sent again counts once
            inherited_rows = set(split_rows(inherited.features))
            new_matrices = [
                matrix[[row not in inherited_rows for row in split_rows(matrix)]] for matrix in example_matrices
            ]
            example_matrices = [inherited.features, *new_matrices]
        example_count = sum(map(len, example_matrices))
        has_attributes = description.resolve_attributes(model) is not None
        if not has_attributes and embedded.text is None and not example_count and inherited.model_class_name is None:
            raise _make_empty_registration_error(model)
        check_example_count(example_count)
    except InvalidInput as error:
        raise InvalidInput(f"Class {request.name!r:.60}: {error}") from None
    return StoredClass(request.name, description, np.concatenate(example_matrices).ravel() if example_count else None)


def _select_generation(reader: CatalogReader, registry: ClassRegistry, request: PutClass) -> int | None:
    """Return a new generation for a new class of a multi-label catalog, which no stored label set has decided."""
    if not registry.model.multi_label or registry.is_trained(request.name):
        return None
    if request.name in registry.entries:
        return registry.entries[request.name].generation or None
    if request.keep_labels and reader.read_classes([request.name]):
        return None
    return reader.catalog_version.number + 1


def _resolve_class_text(model: Model, request: PutClass) -> str | None:
    """Return the text that describes the class. A request with only a name uses that name, if the model embeds text."""
    if request.text is not None and model.has_named_attributes and not can_embed_input(model, "words"):
        raise InvalidInput(
            f"Class {request.name!r:.60}: this model reads attributes, not text. If the text means "
            f"{to_json(extract_attributes(model, request.text)).decode()}, send that as its attributes."
        )
    naming_options = "name", "replace", "keep_labels", "if_version"
    has_only_name = all(value is None for option, value in vars(request).items() if option not in naming_options)
    if has_only_name and request.name.strip() and can_embed_input(model, "words"):
        return convert_name_to_text(request.name)
    return request.text


def _read_item_examples(reader: CatalogReader, item_ids: Sequence[str]) -> tuple[np.ndarray, list[list[int]]]:
    """Return the items' `(items, dims)` features, and the `example_items` references of those that have a text."""
    keys_by_id = reader.read_keys_by_id(item_ids)
    if missing_ids := [item_id for item_id in item_ids if item_id not in keys_by_id]:
        raise make_item_not_found_error(missing_ids[0])
    check_example_count(len(keys_by_id))
    features = reader.read_features(list(keys_by_id.values()))
    if keys_without_features := set(keys_by_id.values()) - set(features.keys):
        id_list = format_name_list(item_id for item_id, key in keys_by_id.items() if key in keys_without_features)
        raise InvalidInput(f"An example needs stored features, which {id_list} lack. Confirm such items instead.")
    return features.matrix, [[key, hash_text(text)] for key, text in reader.read_texts(features.keys).items()]


def _read_inherited_examples(reader: CatalogReader, registry: ClassRegistry, request: PutClass) -> _InheritedExamples:
    """Resolve `request.examples_from`. With or without it, a trained class stays linked to its built-in class."""
    current_entry = registry.entries.get(request.name)
    model_class_name = current_entry.model_class_name if current_entry and current_entry.seen else None
    if request.examples_from is None:
        return _InheritedExamples(None, ClassDescription(), model_class_name)
    _, description, examples = reader.read_class(request.examples_from)
    if description is None:
        registry.check_class_exists(request.examples_from)
    source_name = description.model_class_name if description else request.examples_from
    builtin_entries = registry.model_registry.entries
    if not model_class_name and source_name in builtin_entries and builtin_entries[source_name].example_count:
        model_class_name = source_name
    features = None if examples is None else examples.reshape(-1, registry.model.dims)
    return _InheritedExamples(features, description or ClassDescription(), model_class_name)


def _append_new_values[Value](existing_values: list[Value], values: Sequence[Value]) -> list[Value]:
    return existing_values + [value for value in values if value not in existing_values]


def check_example_count(example_count: int) -> None:
    if example_count > limits.MAX_EXAMPLES_PER_CLASS:
        raise InvalidInput(
            f"A class may have {limits.MAX_EXAMPLES_PER_CLASS} examples. Store more as items with a confirmed class."
        )


def _make_empty_registration_error(model: Model) -> InvalidInput:
    """Build the error for a request that defines no prototype. It lists the options that `model` supports."""
    alternatives = ["attributes, a class that it is like"] if model.attribute_names else []
    if can_embed_input(model, "words"):
        alternatives.append("a text")
    return InvalidInput(f"Give {', '.join(alternatives)}, or examples." if alternatives else "Give examples.")
