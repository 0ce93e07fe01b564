"""The confirmed classes of an item in a multi-label catalog, and their stored form."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from zerobit.common.arrays import LIST_TYPES
from zerobit.errors import InvalidInput
from zerobit_service.contract import limits
from zerobit_service.contract.values import NO_CLASS_NAME, as_name, validate_names

SEPARATOR = "\x1f"  # no class name has a control character


class LabelSet(NamedTuple):
    """The classes that apply to an item. It is stored, serialised, wherever a single-label catalog has a class name.

    Each registration of a new class has a higher generation. The set denies the other classes up to its `generation`,
    and leaves those that were registered later undecided.
    """

    names: tuple[str, ...]  # sorted
    generation: int = 0

    @classmethod
    def from_names(cls, names: Iterable[str], generation: int = 0) -> LabelSet:
        return cls(tuple(sorted(set(names))), generation)

    def serialize(self) -> str:
        return SEPARATOR.join(("", str(self.generation), *self.names))

    def has_decided(self, name: str, class_generation: int) -> bool:
        return class_generation <= self.generation or name in self.names


def parse_label_set(value: str | None) -> LabelSet | None:
    """The inverse of `LabelSet.serialize`. Returns None for None or a class name."""
    return _parse_label_set(value) if value and value[0] == SEPARATOR else None


@lru_cache(4_096)
def _parse_label_set(value: str) -> LabelSet:
    _, generation, *names = value.split(SEPARATOR)
    return LabelSet(tuple(names), int(generation))


def as_label_set(names: Iterable[Any]) -> LabelSet:
    """Validate untrusted class `names`."""
    names = list(map(as_name, names))
    validate_names(names, "class name")
    label_set = LabelSet.from_names(map(str, names))
    if (size := len(SEPARATOR.join(label_set.names).encode())) > limits.MAX_LABEL_SET_BYTES:
        raise InvalidInput(f"An item's class names may take {limits.MAX_LABEL_SET_BYTES} bytes in all, got {size}.")
    return label_set


def as_confirmations(classes: Iterable[Any]) -> list[str | None]:
    """Convert an untrusted column of class names, lists of them, and None for an unlabelled item, to stored values."""
    values = list(map(as_name, classes))
    validate_names([value for value in values if value is not None and not isinstance(value, LIST_TYPES)], "class name")
    return [
        as_label_set(value).serialize() if isinstance(value, LIST_TYPES) else value and str(value) for value in values
    ]


def list_confirmed_names(value: str | None) -> tuple[str, ...]:
    """Return the class names in a stored confirmation."""
    if label_set := parse_label_set(value):
        return label_set.names
    return () if value is None or value == NO_CLASS_NAME else (value,)


def format_confirmation(value: str | None, multi_label: bool = False) -> dict[str, Any]:
    """Return the response fields for a stored confirmation."""
    if label_set := parse_label_set(value):
        return {"class": None, "classes": list(label_set.names)} | ({} if label_set.names else {"none": True})
    if value == NO_CLASS_NAME:
        return {"class": None, "none": True}
    return {"class": value, "classes": None} if multi_label else {"class": value}


def make_label_type_error(multi_label: bool) -> InvalidInput:
    if multi_label:
        return InvalidInput(
            'This catalog is multi-label, so an item takes "classes", the list of all that apply, and not one "class".'
        )
    return InvalidInput(
        'This catalog has one "class" for each item, and got a list of "classes". '
        "Create the catalog, or train its model, with the 'multi_label' option."
    )
