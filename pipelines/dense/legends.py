"""What the values in mask files stand for."""

import re
import zlib
from collections.abc import Mapping
from itertools import islice
from pathlib import Path

import numpy as np

from ..errors import DataError
from ..sources.list_files import read_lines
from .masks import IGNORE

CLASSES_FILE = "classes.txt"
_UNKNOWN = -1
_MAX_LINES = IGNORE + 2  # A header, and one class over the limit.
_SEPARATORS = ' \t,;|:="'
_VALUE_AND_NAME = re.compile(rf"(?P<value>\d{{1,9}})[{_SEPARATORS}]++(?P<name>.+)")
_NAME_AND_VALUE = re.compile(rf"(?P<name>.*[^{_SEPARATORS}])[{_SEPARATORS}]++(?P<value>\d{{1,9}})")
_HEADING = r"(class|label|category|pixel)?[ _]?(name|value|id|idx|index)s?|class(es)?|labels?"
_HEADER = re.compile(rf"({_HEADING})([{_SEPARATORS}]+({_HEADING}))?", re.IGNORECASE)
# Cityscapes' label ids of the 19 classes that are scored. The other ids, up to 33, are ignored.
_CITYSCAPES = {
    7: "road",
    8: "sidewalk",
    11: "building",
    12: "wall",
    13: "fence",
    17: "pole",
    19: "traffic light",
    20: "traffic sign",
    21: "vegetation",
    22: "terrain",
    23: "sky",
    24: "person",
    25: "rider",
    26: "car",
    27: "truck",
    28: "bus",
    31: "train",
    32: "motorcycle",
    33: "bicycle",
}


class Legend:
    def __init__(self, names: Mapping[int, str] | None, ignored: range = range(0)) -> None:
        """`names` has each class's value, in class order. Without it, values are class numbers."""
        self.classes = list(names.values()) if names else None
        values = list(names or range(IGNORE))
        self.is_plain = values == list(range(len(values)))
        self._labels = np.full(1 << 16, _UNKNOWN, np.int16)
        self._labels[[*ignored, IGNORE]] = IGNORE
        self._labels[values] = range(len(values))
        self.checksum = zlib.crc32(self._labels.data)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        labels = self._labels[values.astype(np.uint16)]
        if (unknown := (labels == _UNKNOWN) | (values != values.astype(np.uint16))).any():
            classes = f"the {len(self.classes)} classes" if self.classes else "255 classes at most"
            raise ValueError(f"it has the value {values[unknown][0]}, which is none of {classes}")
        return labels


def cityscapes_legend() -> Legend:
    return Legend(_CITYSCAPES, range(34))


def ade20k_legend(root: Path) -> Legend:
    """The classes are 1 to 150, and 0 is ignored. The release's table names them."""
    names = {value: str(value) for value in range(1, 151)}
    if (table := root / "objectInfo150.txt").exists():
        rows = [line.split("\t") for line in _lines(table)[1:151]]
        names |= {value: row[-1].strip() for value, row in enumerate(rows, 1)}
    return Legend(names, range(1))


def listed_legend(file: Path) -> Legend:
    """A name on each line, for the values from 0; or a value and a name on each line."""
    lines = [line.strip(_SEPARATORS) for line in _lines(file)]
    if lines and _HEADER.fullmatch(lines[0]):
        if len(lines) > 1 and not _parse_pairs(lines[1:]):
            raise DataError(
                f"{file}: {lines[0]!r} could be a header or the class with the value 0. "
                "Remove that line, or start each line with its class's value"
            )
        del lines[0]
    pairs = _parse_pairs(lines)
    explicit = bool(pairs)
    if not explicit and 2 * sum(bool(_VALUE_AND_NAME.fullmatch(line)) for line in lines) > len(
        lines
    ):
        line = next(line for line in lines if not _VALUE_AND_NAME.fullmatch(line))
        raise DataError(f"{file}: expected a value and a name, as on most lines, in {line[:200]!r}")
    names = dict(pairs or enumerate(lines))
    if not 0 < len(names) == len(lines) <= IGNORE or max(names) >> 16:
        raise DataError(f"{file} must list from 1 to 255 classes, with distinct 16-bit values")
    legend = Legend(names)
    legend.is_plain = not explicit
    return legend


def _parse_pairs(lines: list[str]) -> list[tuple[int, str]]:
    """Each line's value and name, if all lines have both in the same order."""
    for pattern in (_VALUE_AND_NAME, _NAME_AND_VALUE):
        pairs = [(int(m["value"]), m["name"]) for m in map(pattern.fullmatch, lines) if m]
        # In "grade 1", "grade 2" the number is part of the name.
        is_distinct = pattern is _VALUE_AND_NAME or len({name for _, name in pairs}) == len(pairs)
        if len(pairs) == len(lines) and is_distinct:
            return pairs
    return []


def _lines(file: Path) -> list[str]:
    return [line.strip() for _, line in islice(read_lines(file), _MAX_LINES)]
