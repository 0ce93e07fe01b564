"""Ranks the stored items by their probability of belonging to a registered class or a draft."""

import numpy as np

from zerobit.common.names import format_name_list
from zerobit.errors import InvalidInput
from zerobit.model import Model
from zerobit.model.classes import Classes
from zerobit.model.phrases import match_attributes
from zerobit_service.catalog.queries.formatting import HitReader
from zerobit_service.catalog.synchronizer import CatalogSnapshot
from zerobit_service.contract.filters import FilterNode
from zerobit_service.contract.queries import SearchResponse
from zerobit_service.index.arrays import as_code_words
from zerobit_service.index.predictions.predictor import DOMINANT_BACKGROUND_LOGIT
from zerobit_service.index.query_types import ClassMatches, ClassQuery
from zerobit_service.index.segments.rows import hash_class_name

_MAX_SIGMOID_EXPONENT = 100  # prevents overflow in `exp2`


def extract_attributes(model: Model, phrase: str) -> dict[str, bool]:
    """Return the attributes that `phrase` affirms or negates. Raises InvalidInput if it names none."""
    if attributes := match_attributes(model.attribute_names, phrase).attributes:
        return attributes
    raise InvalidInput(
        f"The text names none of the model's attributes, such as {format_name_list(model.attribute_names, 3)}, "
        "and the model has no backbone that reads text."
    )


def find_class_matches(
    snapshot: CatalogSnapshot,
    class_name: str | None,
    draft: Classes | None,
    k: int,
    radius: int | None,
    item_filter: FilterNode | None,
    ignore_other_classes: bool = False,
) -> ClassMatches:
    """Return the top `k` items of the class `class_name`, or of `draft`, a single unsaved class that replaces it.

    `radius` is the maximum Hamming distance from the code of the class's prototype.
    """
    registry = snapshot.registry
    prototype = registry.get_prototype(str(class_name)) if draft is None else draft.prototypes[0]
    code_words = as_code_words(snapshot.model.codes(prototype[None]))[0]
    target_class = registry.predictor.resolve_target_class(class_name, draft)
    target_class = target_class._replace(ignore_other_classes=ignore_other_classes)
    class_hash = hash_class_name(class_name if class_name in registry.entries else None)
    return snapshot.view.search_by_class(ClassQuery(target_class, class_hash, code_words, k, radius, item_filter))


def search_by_class(
    snapshot: CatalogSnapshot,
    class_name: str | None,
    draft: Classes | None,
    k: int,
    radius: int | None = None,
    item_filter: FilterNode | None = None,
) -> SearchResponse:
    """Format `find_class_matches` as hits. The score is `1 / (1 + 2 ** -log_odds)`, or 1 for a confirmed item."""
    matches = find_class_matches(snapshot, class_name, draft, k, radius, item_filter)
    log_odds = matches.log_odds + DOMINANT_BACKGROUND_LOGIT * snapshot.model.multi_label  # see `background_logit`
    inverse_odds = np.exp2(np.minimum(-log_odds, _MAX_SIGMOID_EXPONENT), dtype=float)
    probabilities = np.where(matches.is_confirmed, 1, 1 / (1 + inverse_odds))
    return {"hits": HitReader(snapshot.view, k).read_hits(matches.keys, matches.distances, probabilities, 1)}
