"""Recognizes label texts that are not class names: several labels in one cell, and captions."""

import re
from collections.abc import Collection, Mapping

# A bar, a list literal, or a separator without the space that prose puts after it.
# Other brackets are part of a name: "[0-10]", "[something] hitting [something]".
_JOINED = re.compile(
    r".\|.|[^\W_][,;][^\W\d_]|^\{.*\}$"
    r"""|^\[(["'\[].*|[\d.]*|[^\]\s,]*[\s,][^\]]*)\]$"""
)
_SENTENCE = re.compile(
    r"^(an?|the|this|there) \w| \w+ \w+[.!?]$|[\u3002\uff01\uff1f]", re.IGNORECASE
)
_MIN_CLASSES_FOR_SHORT_CAPTIONS = 10


def find_joined_names(names: Collection[str]) -> str | None:
    """One of the distinct `names` that consists of several labels."""
    known = set(names)
    for name in names:
        parts = _split_name(name, "[,;/+&]")
        if _JOINED.search(name) or (len(parts) > 1 and known.issuperset(parts)):
            return name

    # Real class names also contain other classes ("ski mask"; "maillot, tank suit"), so these
    # two rules require most of the names with that separator to agree.
    phrases = {name: words for name in names if len(words := name.split()) > 1}
    tags = known | _find_movable_parts(phrases.values())
    composed = [name for name, words in phrases.items() if tags.issuperset(words)]
    if 2 * len(composed) > len(phrases):
        return composed[0]
    lists = {name: parts for name in names if len(parts := _split_name(name, "[,;]")) > 1}
    tags = known | _find_movable_parts(lists.values())
    overlapping = [name for name, parts in lists.items() if not tags.isdisjoint(parts)]
    return overlapping[0] if 2 * len(overlapping) > len(lists) else None


def find_caption(sample_counts: Mapping[str, int]) -> str | None:
    """An example, if most of the distinct labels are sentences that one sample has."""
    min_words = 3 if len(sample_counts) >= _MIN_CLASSES_FOR_SHORT_CAPTIONS else 4
    captions = [
        name
        for name, count in sample_counts.items()
        if count == 1 and (_SENTENCE.search(name) or _count_clause_words(name) >= min_words)
    ]
    return captions[0] if 2 * len(captions) > max(len(sample_counts), 2) else None


def _find_movable_parts(names: Collection[list[str]]) -> set[str]:
    """The parts that start one name and follow another part in some name, as tags do."""
    return {parts[0] for parts in names}.intersection(p for parts in names for p in parts[1:])


def _split_name(name: str, separator: str) -> list[str]:
    return [part.strip() for part in re.split(separator, name) if part]


def _count_clause_words(name: str) -> int:
    """ImageNet's class names are long lists of short synonyms, so commas end a clause."""
    return max(len(clause.split()) for clause in name.split(","))
