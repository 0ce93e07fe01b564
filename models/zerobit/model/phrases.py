"""Matches a phrase such as "yellow head, black wings" to attribute names. The matching is lexical, on word stems."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import snowballstemmer

_STOP_WORD_PATTERN = re.compile(
    "an?|the|its?|is|are|has|have|having|of|on|in|to|that|which|they|their|some|mostly|colou?r(ed)?"
)
_NEGATIONS = frozenset(("no", "not", "non", "never", "without", "lacks", "lacking", "doesn't", "isn't", "cannot"))
_STEM_SYNONYMS = {
    **{"gray": "grey", "blu": "blue", "flys": "fli", "bill": "beak", "chest": "breast", "stomach": "belli"},
    **{"bodi": "primari", "eyestrip": "eyelin"},
}
_SUBPARTS = {"head": ("crown", "forehead", "nape"), "cap": ("crown",)}  # a key also matches these body parts
# Body parts and markings, besides those that the attributes' groups name. Any other noun refers to the whole item.
_PART_NOUNS = """
    antler band bar bib cap cheek chin claw collar crest ear eye eyebrow eyeline eyering face feet fin flank flipper
    foot hand head hood hooves horn leg lores malar mane marking mask mouth neck nose patch paw ring rump shoulder side
    snout spot streak stripe tail talon teeth tip toe tuft tusk wing wingbar wingtip
"""
_SIZE_WORDS = frozenset(("big", "large", "medium", "small"))
_PROPERTY_WORDS = ("primary", "size", "shape", "pattern", "length")  # words in a group name that are not body parts
_CLAUSE_END_PATTERN = re.compile(r"[,;.\n]|\b(?:with|but)\b|(?=\bwithout\b)")


class AttributeMatches(NamedTuple):
    attributes: dict[str, bool]  # false where the phrase negates the attribute
    unmatched_words: list[str]


class _ParsedAttribute(NamedTuple):
    name: str
    group_stems: frozenset[str]  # "wing" in "has_wing_color::black"
    value_stems: tuple[str, ...]  # "black" in the same

    @property
    def is_primary(self) -> bool:
        return _stem_word("primary") in self.group_stems


class _AttributeLexicon(NamedTuple):
    attributes_by_stem: dict[str, list[_ParsedAttribute]]  # keyed by the first stem of the value
    part_stems: frozenset[str]  # body parts and markings

    def is_part_noun(self, word: str) -> bool:
        """True for "cap", and false for the adjective "capped"."""
        return _stem_word(word) in self.part_stems and not word.endswith("ed")


def match_attributes(names: Sequence[str], phrase: str) -> AttributeMatches:
    """The attributes among `names` that `phrase` mentions, in the order of `names`, and the words that matched none."""
    lexicon = _build_lexicon(tuple(names))
    values: dict[str, bool] = {}
    unmatched_words: list[str] = []
    for words, shared_words, is_negated in _iter_noun_phrases(phrase, lexicon):
        matched_stems: set[str] = set()
        for attribute in _match_noun_phrase(words, shared_words, lexicon):
            values[attribute.name] = not is_negated
            matched_stems |= {*attribute.group_stems, *attribute.value_stems}
        unmatched_words.extend(word for word in words if not matched_stems & _expand_stems(word))
    index_by_name = {name: index for index, name in enumerate(names)}
    return AttributeMatches(
        {name: values[name] for name in sorted(values, key=index_by_name.__getitem__)}, unmatched_words
    )


def _match_noun_phrase(words: list[str], shared_words: list[str], lexicon: _AttributeLexicon) -> list[_ParsedAttribute]:
    stems = {stem for word in words for stem in _expand_stems(word)}
    context_stems = stems | {stem for word in shared_words for stem in _expand_stems(word)}
    matches: list[_ParsedAttribute] = []
    for index, word in enumerate(words):
        candidates = lexicon.attributes_by_stem.get(_stem_word(word), [])
        if _is_part_modifier([*words, *shared_words], index, lexicon):
            # The attribute's group must name that part. An attribute of no part applies to any, unless it is a size.
            candidates = [
                candidate
                for candidate in candidates
                if candidate.group_stems & context_stems
                or not (candidate.group_stems & lexicon.part_stems or candidate.is_primary or word in _SIZE_WORDS)
            ]
        matches += _select_best_candidates(candidates, stems, context_stems)
    # Within a group the longest match wins: "very large" excludes "large".
    return [
        match
        for match in matches
        if not any(
            match.group_stems == other.group_stems and set(match.value_stems) < set(other.value_stems)
            for other in matches
        )
    ]


def _is_part_modifier(words: list[str], index: int, lexicon: _AttributeLexicon) -> bool:
    """Whether `words[index]` describes a part, as "red" does in "red cap" and "red-capped", and not the whole item."""
    if _stem_word(words[index]) in lexicon.part_stems:
        return False
    if any(map(lexicon.is_part_noun, words)):
        return True
    next_stem = _stem_word(words[index + 1]) if index + 1 < len(words) else ""
    # "Small crested" is two attributes, and "small billed" is one.
    is_separate_size = words[index] in _SIZE_WORDS and next_stem in lexicon.attributes_by_stem
    return next_stem in lexicon.part_stems and not is_separate_size


def _select_best_candidates(
    candidates: Sequence[_ParsedAttribute], stems: set[str], context_stems: set[str]
) -> list[_ParsedAttribute]:
    """Of `candidates`, whose values start with the same stem, those that the noun phrase matches most completely."""
    if not any(candidate.group_stems & context_stems for candidate in candidates):
        # Without a part in the phrase, a value applies to the whole item, or to the only group that has it.
        candidates = [candidate for candidate in candidates if stems >= set(candidate.value_stems)]
        whole_item_candidates = [
            candidate for candidate in candidates if not candidate.group_stems or candidate.is_primary
        ]
        if not whole_item_candidates:
            return list(candidates) if len(candidates) == 1 else []
        candidates = whole_item_candidates

    def score_candidate(candidate: _ParsedAttribute) -> tuple[int, bool, int]:
        value_stems = set(candidate.value_stems)
        return len(candidate.group_stems & context_stems), stems >= value_stems, len(stems & value_stems)

    best_score = max(map(score_candidate, candidates))
    return [candidate for candidate in candidates if score_candidate(candidate) == best_score]


def _iter_noun_phrases(phrase: str, lexicon: _AttributeLexicon) -> Iterator[tuple[list[str], list[str], bool]]:
    """Yield each noun phrase's words, the words that it shares with another conjunct, and whether it is negated.

    A conjunct of one word shares "wings" in "black and white wings" and in "wings are black and white".
    Negation extends over "or".
    """
    for clause in _CLAUSE_END_PATTERN.split(phrase.casefold()):
        conjuncts = [_join_compounds(_split_words(text), lexicon) for text in re.split(r"\band\b|(?=\bor\b)|&", clause)]
        first_words = [word for word in conjuncts[0] if word != "or"]
        last_words = [word for word in conjuncts[-1] if word != "or"]
        shared_words = last_words[1:] or list(filter(lexicon.is_part_noun, first_words[:1]))
        is_negated = False
        for conjunct in conjuncts:
            is_negated = not _NEGATIONS.isdisjoint(conjunct) or (is_negated and "or" in conjunct)
            words = [word for word in conjunct if word != "or" and word not in _NEGATIONS]
            for noun_phrase in _split_noun_phrases(words, lexicon):
                yield noun_phrase, shared_words if len(words) == 1 else [], is_negated


def _join_compounds(words: list[str], lexicon: _AttributeLexicon) -> list[str]:
    """Join adjacent words that spell one attribute, as "long neck" and "eye ring" do."""
    joined_words: list[str] = []
    for word in words:
        if joined_words and _stem_word(joined_words[-1] + word) in lexicon.attributes_by_stem:
            joined_words[-1] += word
        else:
            joined_words.append(word)
    return joined_words


def _split_noun_phrases(words: list[str], lexicon: _AttributeLexicon) -> Iterator[list[str]]:
    """Split "red cap black wings" before "black": a modifier between two nouns belongs to the second."""
    is_noun = [lexicon.is_part_noun(word) or word in ("animal", "bird", "body") for word in words]
    start = 0
    for index in range(2, len(words)):
        if is_noun[index - 1] and not is_noun[index] and not is_noun[0] and any(is_noun[index:]):
            yield words[start:index]
            start = index
    yield words[start:]


def _split_words(text: str) -> list[str]:
    """The case-folded words of `text`, without stop words."""
    return [word for word in re.findall(r"[^\W_]+(?:'t)?", text.casefold()) if not _STOP_WORD_PATTERN.fullmatch(word)]


@lru_cache(maxsize=4_096)
def _stem_word(word: str) -> str:
    # Snowball removes "ed", but keeps the suffixes of "reddish" and "hunter". Its stemmers are not thread-safe.
    stem = snowballstemmer.stemmer("english").stemWord(re.sub(r"(?<=...)(ish|ers?)$", "ed", word))
    return _STEM_SYNONYMS.get(stem, stem)


def _expand_stems(word: str) -> set[str]:
    """The stems of `word` and of its subparts."""
    return {_stem_word(term) for term in (word, *_SUBPARTS.get(_stem_word(word), ()))}


@lru_cache(maxsize=2)
def _build_lexicon(names: tuple[str, ...]) -> _AttributeLexicon:
    attributes_by_stem: dict[str, list[_ParsedAttribute]] = {}
    part_group_stems: set[str] = set()
    for name in names:
        group, _, value = re.sub(r"\(.*?\)", "", name).rpartition(":")
        group_stems = frozenset(map(_stem_word, _split_words(group)))
        if value_stems := tuple(map(_stem_word, _split_words(value))):
            attributes_by_stem.setdefault(value_stems[0], []).append(_ParsedAttribute(name, group_stems, value_stems))
        if re.search(r"[ _]", group.removeprefix("has_")):  # "wing_color" names a part, and "count" does not
            part_group_stems |= group_stems
    part_stems = (part_group_stems - set(map(_stem_word, _PROPERTY_WORDS))) | set(map(_stem_word, _PART_NOUNS.split()))
    return _AttributeLexicon(attributes_by_stem, frozenset(part_stems))
