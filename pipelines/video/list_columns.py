"""Reads video lists whose header names a frame range, a frame count or Kinetics' columns."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ..errors import DataError
from ..sources.columns import LABEL_HEADING, find_columns, find_label_column, normalize_heading
from ..sources.labels import SPLITS
from ..sources.list_files import collect_rows, read_lines, split_cells
from ..sources.tabular import DELIMITERS

SNIFFED_LINES = 20
_FRAME = r"(frames?|img|image|f)?(id|idx|index|number|num|no)?"
_ROLES = {
    "path": r"(video|clip|file|frames?|rgb)?(path|name|filename|file|dir|directory|folder)"
    r"|video|clip|(video|clip)id",
    "first": rf"{_FRAME}(first|start|begin|from){_FRAME}",
    "last": rf"{_FRAME}(last|end|stop|to){_FRAME}",
    "count": r"(n|nb|num|numberof|total)?frames|(frame)?(count|len|length|num)",
    "youtube_id": "youtubeid",
}
_SEGMENT_HEADING = re.compile(
    r"(time|t|clip|segment|action|sec|seconds)?(start|begin|end|stop)"
    r"(s|t|ms|sec|secs|seconds?|time|times|timestamp|pts)?"
    r"|(frame|time|start)?(offset|range)|segments?|timestamps?|time|frame(id|idx|index)?"
)
_PATH_FALLBACK = re.compile("id")
_NUMBERED_LABEL_HEADING = re.compile(r"(label|class)\d+")


class ListRow(NamedTuple):
    line: int
    name: str
    labels: list[str]
    first: str | None = None
    last: str | None = None
    frame_count: str | None = None


class Header(NamedTuple):
    line: int
    headings: list[str]
    delimiter: str
    columns: dict[str, int]
    """The index of the column for each role."""


def find_header(path: Path, lists_files: bool = False) -> Header | None:
    """Return the header, if it has a column that selects frames."""
    lines = list(islice(read_lines(path), SNIFFED_LINES))
    for index, (line, text) in enumerate(lines):
        delimiter = next((each for each in DELIMITERS if each in text), " ")
        headings = split_cells(text.strip(), delimiter)
        if any(re.search(r"^-?\d|[/\\]|\.\w+$", heading) for heading in headings):
            return None  # A data row.
        header = Header(line, headings, delimiter, _assign_roles(headings))
        if lists_files and "count" in header.columns and "first" not in header.columns:
            # Except in `path count label`, a bare `length`, `count` or `num` may be seconds,
            # repetitions or a row number.
            counts = find_columns(headings, re.compile(_ROLES["count"]))
            if counts := [column for column in counts if "frame" in headings[column].lower()]:
                header.columns["count"] = counts[0]
            elif "count" not in map(normalize_heading, headings[1:-1][:1]):
                del header.columns["count"]
        selects_frames = header.columns.keys() - {"path"} or _find_segment_columns(header)
        next_text = lines[index + 1][1] if index + 1 < len(lines) else text
        if selects_frames and len(headings) > 1 and not _is_title(header, next_text):
            return header
    return None


def _is_title(header: Header, next_text: str) -> bool:
    """Prose such as "List of video clips to train on" also has the words of a header."""
    unknown_count = len(header.headings) - len(header.columns)
    is_prose = unknown_count > 1 and len(next_text.split()) < len(header.headings)
    is_prose = is_prose and not find_columns(header.headings, LABEL_HEADING)
    return header.delimiter == " " and (is_prose or "path" not in header.columns)


def _assign_roles(headings: list[str]) -> dict[str, int]:
    matches = {role: find_columns(headings, re.compile(rule)) for role, rule in _ROLES.items()}
    return {role: columns[0] for role, columns in matches.items() if columns}


def _find_segment_columns(header: Header) -> list[int]:
    """Return the columns that select frames in a way that is not supported."""
    selectors = (re.compile(_ROLES[role]) for role in ("first", "last"))
    columns = find_columns(header.headings, _SEGMENT_HEADING, *selectors)
    return [column for column in columns if column not in header.columns.values()]


def read_named_rows(
    path: Path, header: Header, suffixes: tuple[str, ...], labelled: bool
) -> list[ListRow]:
    location = f"{path}, line {header.line}"
    table = list(_split_rows(path, header))
    if not table:
        raise DataError(f"{path} has a header, but no rows")
    columns, headings = dict(header.columns), header.headings
    first_cells = table[0][1]
    files = [index for index, cell in enumerate(first_cells) if cell.lower().endswith(suffixes)]
    unsupported = _find_segment_columns(header)
    if "youtube_id" in columns:
        trim = [find_columns(headings, re.compile(name)) for name in ("timestart", "timeend")]
        if all(trim):  # Kinetics' files are already trimmed to these seconds, and named by them.
            unsupported = [column for column in unsupported if [column] not in trim]
            if not files:
                files = [columns["youtube_id"]]
                for _, cells in table:
                    start, end = (cells[column].zfill(6) for column, *_ in trim)
                    cells[files[0]] += f"_{start}_{end}.mp4"
    if unsupported:
        raise DataError(
            f"{location}: the column {headings[unsupported[0]]!r} selects a segment in a way that "
            "is not supported. Give frame numbers in the columns 'start_frame' and 'end_frame'"
        )
    default_column = next(iter(find_columns(headings, _PATH_FALLBACK)), 0)
    path_column = files[0] if files else columns.get("path", default_column)
    # A blank heading keeps a column from being taken for the label.
    used = {path_column, *columns.values(), *find_columns(headings, _SEGMENT_HEADING)}
    visible = ["" if index in used else heading for index, heading in enumerate(headings)]
    numbered = find_columns(headings, _NUMBERED_LABEL_HEADING)
    if len(numbered) > 1 and not find_columns(headings, LABEL_HEADING):
        for _, cells in table:  # `label1`, `label2`, ... are one sample's labels.
            cells.append("|".join(filter(None, (cells[column] for column in numbered))))
        visible = ["" if index in numbered else name for index, name in enumerate(visible)]
        visible.append("label")
    label_column = find_label_column(location, visible, first_cells, path_column, labelled)
    if label_column is not None:
        visible[label_column] = "label"
    lines, names, texts = collect_rows(path, visible, table, path_column, label_column, labelled)
    roles = [columns.get(role) for role in ("first", "last", "count")]
    return [
        ListRow(line, name, _split_labels(text), *(None if c is None else cells[c] for c in roles))
        for line, name, text, (_, cells) in zip(lines, names, texts, table, strict=True)
    ]


def _split_rows(path: Path, header: Header) -> Iterator[tuple[int, list[str]]]:
    width = len(header.headings)
    ends_with_labels = normalize_heading(header.headings[-1]).startswith("label")
    has_spaces = header.delimiter == " "
    path_precedes_number = header.columns.get("path") == 0 and 1 in header.columns.values()
    has_split_column = None
    for line, text in read_lines(path):
        if line <= header.line:
            continue
        cells = split_cells(text.strip(" ").replace("\t", header.delimiter), header.delimiter)
        if has_spaces and path_precedes_number and len(cells) > width:
            end = next((i for i in range(1, len(cells)) if cells[i].isdecimal()), 1)
            cells[:end] = [" ".join(cells[:end])]  # The path has spaces.
        if has_split_column is None:
            has_split_column = not SPLITS.isdisjoint(cells[width:])
        if len(cells) > width:
            is_number = [cell.isdecimal() for cell in cells[width - 1 :]]
            is_name = has_spaces and not (any(is_number) or has_split_column)
            if not (ends_with_labels and (is_name or all(is_number))):
                raise DataError(f"{path}, line {line}: more columns than line {header.line} has")
            cells[width - 1 :] = [" ".join(cells[width - 1 :])]
        yield line, cells + [""] * (width - len(cells))


def _split_labels(text: str) -> list[str]:
    """A cell holds one class name, or any number of label numbers."""
    words = re.findall(r"[^\s,;|'\[\]]+", text)
    return words if all(map(str.isdecimal, words)) else [text]
