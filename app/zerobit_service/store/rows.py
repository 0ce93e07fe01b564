"""The row types that the store reads and writes, and conversions between matrices and stored bytes."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson
import xxhash

from zerobit.model import Model
from zerobit_service.contract.label_sets import LabelSet, list_confirmed_names, parse_label_set
from zerobit_service.contract.values import to_json

MAX_BATCH_BYTES = 32 << 20  # of the rows of one batch; bounds memory
INITIAL_VERSION = 1  # of a class of the model, and of an item or class that was stored before catalogs had versions

# The columns of the `head` table, in the order of CatalogVersion's fields.
VERSION_COLUMNS = (
    "version",
    "stamp",
    "next_key",
    "generation",
    "digest",
    "learnt",
    "changed",
    "learnt_from",
    "audit_version",
)
# The keys of the JSON in `classes.description`, by ClassDescription's field. Stored keys never change.
DESCRIPTION_KEYS = {
    "attributes": "attributes",
    "like": "like",
    "base_attributes": "base",
    "text": "text",
    "text_embedding": "words",
    "example_texts": "example_texts",
    "example_items": "example_items",
    "model_class_name": "origin",
    "is_deleted": "deleted",
    "merged_functions": "merged",
    "generation": "generation",
}


class CatalogVersion(NamedTuple):
    """A catalog's version and counters, as stored in the `head` table."""

    number: int  # every write increments it
    version_id: str  # random for each version, which distinguishes the history of a restored or replaced database
    next_key: int  # the key of the next inserted item
    model_generation: int  # the number of model swaps
    model_digest: str
    learning_version: int  # how often the classifier was fitted or discarded
    change_count: int  # the number of item writes, plus CLASS_CHANGE_WEIGHT for each write that edits a class
    learned_change_count: int  # `change_count` at the version that the classifier was fitted to
    audit_version: int = 0  # how often the audit or the policy has changed

    @property
    def unlearned_change_count(self) -> int:
        return self.change_count - self.learned_change_count


class ChangeSet(NamedTuple):
    """The changes since an earlier version. Inserted items are not listed: their keys start at its `next_key`."""

    keys: np.ndarray  # int64, sorted: the deleted or replaced items
    class_names: list[str]


class ClassDescription(NamedTuple):
    """A class's definition as the user registered it, which is independent of the model's units."""

    attributes: list[float | None] | dict[str, Any] | None = None
    like: str | None = None  # the template class, which supplies the attributes that are not named
    base_attributes: list[float | None] | None = None  # the attributes of `like` at the time of registration
    text: str | None = None
    text_embedding: list[float] | None = None  # of `text`, by the model's backbone
    example_texts: list[str] | None = None  # the examples that were texts, so that a later backbone can embed them
    # [key, hash_text(text)] of each example that is an item's text. Deleting the item deletes the only copy.
    example_items: list[list[int]] | None = None
    model_class_name: str | None = None  # the model class whose trained prototype or examples it inherits
    is_deleted: bool = False  # a soft deletion: the row is kept so that the class can be restored
    # The affine score functions of the classes that were merged into this one. They are valid in one embedding space.
    merged_functions: list[list[float]] | None = None
    generation: int | None = None  # in a multi-label catalog; see `LabelSet`. A class of the model has none

    @classmethod
    def from_json(cls, text: str) -> ClassDescription:
        document = orjson.loads(text)
        return cls(**{field: document[key] for field, key in DESCRIPTION_KEYS.items() if key in document})

    def to_json(self) -> str:
        return to_json({DESCRIPTION_KEYS[field]: value for field, value in self._asdict().items()}).decode()

    def resolve_attributes(self, model: Model) -> np.ndarray | None:
        """Return the `(attributes,)` vector in the units of `model`, or None for a class without attributes."""
        base = None if self.base_attributes is None else np.array(self.base_attributes, np.float32)
        return base if self.attributes is None else model.describe(self.attributes, base)


class StoredClass(NamedTuple):
    """A row of the `classes` table."""

    name: str
    description: ClassDescription | None  # None marks a deleted class
    examples: np.ndarray | None = None  # float32 (examples * dims,): the examples' features, flattened

    @property
    def is_deleted(self) -> bool:
        return self.description is None or self.description.is_deleted

    @property
    def is_rename_only(self) -> bool:
        """Whether the row holds nothing but `model_class_name`, and any merged classes."""
        description = self.description
        return (
            description is not None
            and description._replace(merged_functions=None)
            == ClassDescription(model_class_name=description.model_class_name)
            and self.examples is None
        )


class Annotation(NamedTuple):
    """An item's positive label and its negative labels."""

    confirmed: str | None  # a class name, NO_CLASS_NAME, or a serialised `LabelSet`
    rejected: tuple[str, ...]

    def get_class_names(self) -> set[str]:
        return {*list_confirmed_names(self.confirmed), *self.rejected}

    def replace_name(self, old_name: str, new_name: str | None) -> Annotation:
        """Change the label `old_name` to `new_name`, or remove it. A confirmation takes precedence over a rejection."""
        confirmed = new_name if self.confirmed == old_name else self.confirmed
        if label_set := parse_label_set(confirmed):
            names = filter(None, (new_name if name == old_name else name for name in label_set.names))
            confirmed = LabelSet.from_names(names, label_set.generation).serialize()
        rejected = {new_name if name == old_name else name for name in self.rejected}
        rejected.difference_update(list_confirmed_names(confirmed))
        return Annotation(confirmed, tuple(sorted(filter(None, rejected))))


NO_LABELS = Annotation(None, ())


class ClassFit(NamedTuple):
    """One class's part of a `FittedClassifier`. That of `NO_CLASS_NAME` has an empty `update`."""

    update: np.ndarray  # float32 (update size,)
    components: np.ndarray | None  # float32 (components * (width + 1),)
    novelty_bias: float = 0.0
    logit_scale: float | None = None  # only for NO_CLASS_NAME
    label_order: int = -1  # the class's labels up to this one were fitted


class EncodedItems(NamedTuple):
    """The binary codes and quantized embeddings that a model computes for items."""

    codes: np.ndarray  # uint8 (items, bits / 8)
    quantized: np.ndarray  # int8 (items, model.compact_size)
    code_only: np.ndarray  # bool (items,): the quantized embedding is only an estimate from the code


class StoredItems(NamedTuple):
    """Items as columns, sorted by key. A key is an item's sequence number in insertion order."""

    keys: Sequence[int]
    ids: Sequence[str]
    classes: Sequence[str | None]
    rejected: Sequence[tuple[str, ...]]
    metadata: Sequence[str]  # JSON
    encoded: EncodedItems
    texts: Sequence[str | None]
    versions: Sequence[int]

    def slice_rows(self, rows: slice) -> StoredItems:
        columns = self.keys[rows], self.ids[rows], self.classes[rows], self.rejected[rows], self.metadata[rows]
        encoded = EncodedItems(*(column[rows] for column in self.encoded))
        return StoredItems(*columns, encoded, self.texts[rows], self.versions[rows])


class ClassFeedback(NamedTuple):
    """What adapts some classes: their fits by name, and the items whose labels of them have not been fitted."""

    fits: dict[str, ClassFit]
    items: list[StoredItems]  # with only those labels


class StoredFeatures(NamedTuple):
    """The features of the requested items that have any."""

    keys: Sequence[int]
    matrix: np.ndarray  # float32 (len(keys), dims), or (0, 0)


class ReencodingSources(NamedTuple):
    """The stored data from which a new model can re-encode items."""

    can_reuse_features: bool
    can_embed_texts: bool


class StoredResponse(NamedTuple):
    """The response to a write that had an idempotency key."""

    fingerprint: str  # of the request
    body: str  # JSON


def hash_text(text: str) -> int:
    return xxhash.xxh32_intdigest(text.encode())


def split_rows(matrix: np.ndarray) -> list[bytes]:
    """Return the bytes of each row of a 2-D array."""
    rows = np.ascontiguousarray(matrix)
    return rows.view(f"V{rows.shape[1] * rows.itemsize}")[:, 0].tolist() if len(rows) else []


def join_rows(rows: Sequence[bytes], dtype: Any) -> np.ndarray:
    """The inverse of `split_rows`: a read-only `(len(rows), width)` array of `dtype`."""
    if len(set(map(len, rows))) > 1:
        raise ValueError("stored rows differ in length")
    return np.frombuffer(b"".join(rows), dtype).reshape(len(rows), -1 if rows else 0)


def split_by_byte_size(sizes: Sequence[int]) -> Iterator[slice]:
    """Split rows of the given byte `sizes` into consecutive slices of about MAX_BATCH_BYTES at most."""
    batch_indices = np.cumsum(sizes, dtype=np.int64) // MAX_BATCH_BYTES
    starts = np.flatnonzero(np.diff(batch_indices, prepend=-1)).tolist()
    return map(slice, starts, [*starts[1:], len(sizes)], strict=False)
