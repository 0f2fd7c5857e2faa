"""Assigns the columns of a list or a metadata file: path, label and split."""

import re
from collections.abc import Sequence

from ..errors import DataError
from .labels import SPLITS

LABEL_HEADING = re.compile(r"(labels?|class|target|category)(id|idx|index|name)?|synset|wnid")
SECOND_LABEL_HEADING = re.compile(
    r"labels|(label|class|category)(\d+|b)|(second|secondary|other|extra|additional)labels?"
)
SPLIT_HEADING = re.compile(
    r"(data|dataset)?(split|set|subset|partition)|usage|train(ing)?(test|val)(split)?"
    r"|is(train|training|val|valid|validation|test)(image|img)?"
)
SPLIT_VALUE = re.compile(
    r"(.*[^a-z]|public|private|mini|pre|e)?(train|val|test).*|dev|true|false|yes|no|[tfyn]|\d+(\.0)?"
)
TEXT_HEADING = re.compile(
    r"(image|alt)?(caption|text|description|prompt|sentence|transcription|comment)s?\d*|tags"
)
_OTHER_HEADING = re.compile(r"|(image|row)?(id|idx|index|url)|unnamed0|fold|width|height")


def normalize_heading(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).lower()


def is_annotation_heading(heading: str) -> bool:
    patterns = (LABEL_HEADING, SPLIT_HEADING, TEXT_HEADING)
    return any(pattern.fullmatch(normalize_heading(heading)) for pattern in patterns)


def find_columns(header: Sequence[str], *patterns: re.Pattern[str]) -> list[int]:
    """The indices of the headings that match one of `patterns`."""
    return [
        index
        for index, heading in enumerate(map(normalize_heading, header))
        if any(pattern.fullmatch(heading) for pattern in patterns)
    ]


def find_label_candidates(header: Sequence[str], path_column: int) -> list[int]:
    """The columns headed `label`, else those with a similar heading, else the unrecognized ones."""
    reserved = find_columns(header, _OTHER_HEADING, SPLIT_HEADING, TEXT_HEADING)
    for columns in (
        find_columns(header, re.compile("label")),
        find_columns(header, LABEL_HEADING),
        sorted(set(range(len(header))).difference(reserved)),
    ):
        if candidates := [column for column in columns if column != path_column]:
            return candidates
    return []


def find_label_column(
    location: str, header: Sequence[str], cells: Sequence[str], path_column: int, labelled: bool
) -> int | None:
    """`cells` is the first row, and `header` is empty or has a heading for each cell."""
    if header:
        candidates = find_label_candidates(header, path_column)
    else:
        candidates = [index for index, cell in enumerate(cells) if cell and index != path_column]
    if len(candidates) > 1:
        raise DataError(
            f"{location}: several columns could hold the label. "
            "Add a header row that calls one of them, and only one, 'label'"
        )
    if labelled and not candidates and (text_columns := find_columns(header, TEXT_HEADING)):
        raise DataError(
            f"{location}: it has no label. The column {header[text_columns[0]]!r} holds captions "
            "or other free text. If it holds one class name for each file, rename it 'label'"
        )
    return candidates[0] if candidates else None


def find_split_columns(header: Sequence[str], cells: Sequence[str]) -> list[int]:
    by_value = (index for index, cell in enumerate(cells) if cell.lower() in SPLITS)
    return sorted({*find_columns(header, SPLIT_HEADING), *by_value})
