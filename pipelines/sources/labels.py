"""Class names and label numbers."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np

from ..errors import DataError
from .base import UNLABELLED, Source
from .label_checks import find_caption, find_joined_names

log = logging.getLogger(__name__)

MAX_LABEL = 10_000_000
SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
NUMBER = re.compile(r"[-+]?\d+(\.\d*)?([eE][-+]\d\d?)?")
# What spreadsheets, R, pandas and databases write in a cell that has no value.
_NO_VALUE = {"", "-", "?", "NA", "N/A", "#N/A", "n/a", "<NA>", "NaN", "nan", "NULL", "null", "\\N"}
_NO_VALUE |= {"#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!"}

Labels = tuple[np.ndarray, list[str] | None]
"""A number for each sample, and the class names if there are any."""


def sorted_classes(names: Iterable[str]) -> list[str]:
    """The distinct names in `sort_names` order. The NFC and NFD forms of one name are one class."""
    spellings: dict[str, str] = {}
    for name in set(names):
        composed = compose_unicode(name)
        # A name with one form keeps it, since checkpoints store the names and their order.
        spellings[composed] = composed if composed in spellings else name
    return sort_names(spellings.values())


def sort_names(names: Iterable[str]) -> list[str]:
    """Text order, as in torchvision; numeric order if all of them are numbers."""
    ordered = sorted(names)
    return sorted(ordered, key=int) if _all_numbers(ordered) else ordered


def number_labels(names: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    indices = {compose_unicode(name): index for index, name in enumerate(classes)}
    numbers = {name: indices[compose_unicode(name)] for name in set(names)}
    return np.fromiter(map(numbers.__getitem__, names), np.int64, len(names))


def is_one_to_one(first: Sequence[Hashable], second: Sequence[Hashable]) -> bool:
    """Whether two labelings group the samples identically."""
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))


def no_labels(count: int) -> Labels:
    return np.full(count, UNLABELLED), None


def read_labels(texts: Sequence[str], where: Callable[[int], str], labelled: bool = True) -> Labels:
    """Each sample's label, from class names or from numbers. `where` names a sample by position."""
    sample_counts = Counter(texts)
    distinct = list(sample_counts)
    if not labelled and distinct in ([""], [str(UNLABELLED)]):  # As test splits have them.
        return no_labels(len(texts))
    numbers = {text: float(text) for text in distinct if NUMBER.fullmatch(text)}
    names = [text for text in distinct if text not in numbers]

    def fault(text: str, cause: str) -> DataError:
        return DataError(f"{where(texts.index(text))}: {cause}")

    if problem := _find_non_class({name: sample_counts[name] for name in names}):
        if labelled:
            raise fault(*problem)
        return no_labels(len(texts))

    spellings: dict[str, str] = {}
    for name in names:
        if name in _NO_VALUE:
            raise fault(name, "it has no label" + (f", only {name!r}" if name else ""))
        words = re.split(r"[\s,;|]+", name)
        if all(map(NUMBER.fullmatch, words)):
            raise fault(name, f"expected one label, not {name!r}")
        if re.search(r"[\0-\x1f]", name):
            raise fault(name, f"the label {name!r} holds a control character")
        if numbers:
            raise fault(
                name,
                f"the label {name!r} is a name, but {where(texts.index(next(iter(numbers))))} has "
                "a number. Use names or numbers throughout",
            )
        other = spellings.setdefault(loosely(name), name)
        if compose_unicode(other) != compose_unicode(name):
            raise fault(
                name,
                f"the class {name!r} looks like another spelling of {other!r}. Spell them alike "
                "or, if they are two classes, use label numbers",
            )
    for text, value in numbers.items():
        if not (value.is_integer() and 0 <= value <= MAX_LABEL):
            raise fault(text, f"the label {text} is not a whole number from 0 to {MAX_LABEL:,}")
    if names:
        classes = sorted_classes(names)
        return number_labels(texts, classes), classes
    return np.fromiter(map(numbers.__getitem__, texts), np.int64, len(texts)), None


def _find_non_class(sample_counts: dict[str, int]) -> tuple[str, str] | None:
    """A text that would wrongly become a class, and the cause."""
    if name := find_caption(sample_counts):
        return name, (
            f"the labels are captions, not class names: most are sentences that occur once, such "
            f"as {name[:200]!r}. If they are classes, use label numbers"
        )
    if name := find_joined_names(sample_counts):
        return name, (
            f"expected one label, not {name[:200]!r}, which joins several. "
            "If it is one class, rename it or use label numbers"
        )
    if sample_counts and SPLITS.issuperset(name.lower() for name in sample_counts):
        return min(sample_counts), (
            f"the labels are split names ({', '.join(sorted(sample_counts))}), not classes"
        )
    return None


def align_labels(
    source: Source, classes: Sequence[str] | None, num_classes: int | None, train: bool
) -> np.ndarray:
    """The source's labels in the numbering of `classes`, checked against `num_classes`."""
    labels, own = np.asarray(source.labels), source.classes
    if (labels == UNLABELLED).all():
        return labels
    if classes is not None and own is None and _all_numbers(classes) and labels.ndim == 1:
        values, labels = np.unique(labels, return_inverse=True)
        own = [str(value) for value in values]
        classes = [str(int(name)) for name in classes]

    if classes is not None and own is not None:
        numbers = {compose_unicode(name): number for number, name in enumerate(classes)}
        aligned = np.array([numbers.get(compose_unicode(name), -1) for name in own])[labels]
        if (aligned < 0).any():
            index = int(aligned.argmin())
            raise DataError(
                f"{source.describe(index)}: its class {own[labels[index]]!r} "
                f"is not one of the {len(classes)} training classes"
            )
        labels = aligned
    elif own is not None and not train and num_classes not in (None, len(own)):
        if not _all_numbers(own):
            raise DataError(
                f"{source.path} names {len(own)} classes, but the network has {num_classes} and "
                "no class names to match them to. Use a list file with label numbers"
            )
        labels = np.array([int(name) for name in own])[labels]

    limit = num_classes or (len(classes) if classes else None)
    if limit is not None and labels.max() >= limit:
        labels = labels.reshape(len(labels), -1).max(1)  # A sample may have several.
        index = int((labels >= limit).argmax())
        raise DataError(
            f"{source.describe(index)}: label {labels[index]} is out of range "
            f"for {limit} classes, which are numbered from 0"
        )
    return labels


def drop_foreign_labels(
    source: Source, classes: Sequence[str] | None, num_classes: int | None, train: bool
) -> None:
    """Where labels are optional, folders such as `2024` or `unknown` are not classes."""
    if source.classes and {*map(compose_unicode, source.classes)}.isdisjoint(
        map(compose_unicode, classes or ())
    ):
        try:
            align_labels(source, classes, num_classes, train)
        except DataError:
            log.warning("%s names no training class, so it is read without labels", source.path)
            source.labels, source.classes = no_labels(len(source))


def _all_numbers(names: Iterable[str]) -> bool:
    return all(name.isdecimal() for name in names)


def compose_unicode(name: str) -> str:
    """macOS writes an accent after its letter, where other systems write one character."""
    return unicodedata.normalize("NFC", name)


def loosely(name: str) -> str:
    """What is left of a name without the differences that people make by accident."""
    visible = re.sub(r"[\u00ad\u200b\u200e\u200f\u2060\ufeff]", "", name)
    return " ".join(unicodedata.normalize("NFKC", visible).casefold().split()).rstrip(".")
