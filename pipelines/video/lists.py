"""Reads lists whose rows have several numbers: a range of frames, several labels, or both."""

import re
from collections import deque
from itertools import islice
from pathlib import Path

import numpy as np

from ..errors import SAMPLE_ERRORS, DataError
from ..sources.base import UNLABELLED
from ..sources.files import list_root
from ..sources.folders import Listing
from ..sources.labels import SPLITS, no_labels, read_labels
from ..sources.list_files import MAX_TITLE_LINES, read_lines, read_list, split_cells
from ..sources.tabular import DELIMITERS, iter_lines
from .files import VIDEO_SUFFIXES
from .index import MAX_FRAMES, build_index
from .list_columns import SNIFFED_LINES, ListRow, find_header, read_named_rows

MAX_LABEL_ENTRIES = 100_000_000
"""The limit on a list's rows times the labels in its longest row."""
_MIN_PRESCAN_BYTES = 1 << 20
# All patterns run in linear time, since a line may have 100,000 characters.
_GAP_CHARACTERS = r"""\s,;|"'\[\]"""
_GAP = f"[{_GAP_CHARACTERS}]"
_NUMBER = re.compile(r"-?\d++(?:\.0*+)?+")
_NUMBERS = re.compile(rf'(?<!{_GAP})(?:{_GAP}++{_NUMBER.pattern}(?![^\s,;|"\]]))++')
_NUMBERS_TO_END = re.compile(rf"(?:{_GAP}++{_NUMBER.pattern})*+{_GAP}*+")
_FILE_END = re.compile(rf"(?:{'|'.join(map(re.escape, VIDEO_SUFFIXES))})(?={_GAP}|$)", re.I)
_SEPARATOR = re.compile(r'[\t;,|"]')
_HMDB51_NAME = re.compile(r".*_test_split\d", re.I)
_HMDB51_ROW = re.compile(r"[^/\s]+\.avi [012] ")


def names_video_files(path: Path) -> bool:
    header = find_header(path)
    lines = islice(read_lines(path), SNIFFED_LINES)
    is_kinetics = header is not None and "youtube_id" in header.columns
    return is_kinetics or any(_FILE_END.search(text) for _, text in lines)


def find_first_directory(path: Path) -> str | None:
    """Return what the first row would name, if this were a list of frame directories."""
    if header := find_header(path):
        return read_named_rows(path, header, (), labelled=False)[0].name
    rows = (_parse_directory_row(*line) for line in islice(read_lines(path), SNIFFED_LINES))
    return next((row.name for row in rows if row), None)


def read_file_list(path: Path, labelled: bool) -> tuple[Listing, np.ndarray | None]:
    """Read rows of `path label ...` or `path first last label ...`.

    Also return each row's first and last frame, inclusive and numbered from 0, if it has them.
    """
    _validate_list_size(path)
    header = find_header(path, lists_files=True)
    if header:
        rows = read_named_rows(path, header, VIDEO_SUFFIXES, labelled)
    elif not (rows := _read_file_rows(path)):
        return read_list(path, VIDEO_SUFFIXES, labelled), None
    listing = _make_listing(path, rows, labelled)
    if (rows[0].first, rows[0].last, rows[0].frame_count) == (None, None, None):
        return listing, None
    ranges = _parse_ranges(path, rows, default_last=MAX_FRAMES)
    if ranges[:, 0].all():  # No row starts at frame 0, so the list counts from 1.
        ranges = np.maximum(ranges - 1, [0, -1])
    return listing, ranges


def read_directory_list(path: Path, labelled: bool) -> tuple[Listing, np.ndarray]:
    """Read rows of `path first last label ...` or `path count label`.

    Also return each row's first and last frame. A first of -1 makes the last a frame count.
    """
    _validate_list_size(path)
    header = find_header(path)
    rows = read_named_rows(path, header, (), labelled) if header else _read_directory_rows(path)
    ranges = _parse_ranges(path, rows, default_last=None)
    return _make_listing(path, rows, labelled), ranges


def _validate_list_size(path: Path) -> None:
    """Apply MAX_LABEL_ENTRIES to a lower bound, since parsing a long list takes many seconds."""
    if path.stat().st_size < _MIN_PRESCAN_BYTES:
        return
    row_count, longest_line, longest_text = 0, 0, ""
    for line, text in enumerate(iter_lines(path), 1):
        row_count += not (text.isspace() or text.startswith("# "))
        if len(text) > len(longest_text) and not text.startswith("# "):
            longest_line, longest_text = line, text
    number_count = max(map(len, map(_NUMBER.findall, _NUMBERS.findall(longest_text))), default=0)
    # One row may be a header, and two numbers a frame range.
    _validate_label_entries(path, longest_line, number_count - 2, row_count - 1, "at least ")


def _validate_label_entries(
    path: Path, line: int, label_count: int, row_count: int, qualifier: str = ""
) -> None:
    if label_count * row_count > MAX_LABEL_ENTRIES:
        raise DataError(
            f"{path}, line {line}: {qualifier}{label_count:,} labels in a list of {qualifier}"
            f"{row_count:,} rows exceed the limit of {MAX_LABEL_ENTRIES:,} label entries"
        )


def _read_file_rows(path: Path) -> list[ListRow]:
    """Return no rows if the list has one label for each file, as lists of images do."""
    rows: list[ListRow] = []
    header, stray, is_hmdb51 = "", None, True
    for line, text in read_lines(path):
        if row := _parse_file_row(line, text):
            rows.append(row)
            is_hmdb51 = is_hmdb51 and bool(_HMDB51_ROW.fullmatch(text))
        elif rows or _FILE_END.search(text):
            stray = stray or (line, text)
        else:
            header = text
    has_flags = rows and all(row.labels in (["0"], ["1"], ["2"]) for row in rows)
    if has_flags and (is_hmdb51 or _HMDB51_NAME.fullmatch(path.stem)) and not header:
        raise DataError(
            f"{path} is an HMDB51 split file: its numbers mean unused (0), train (1) and test (2), "
            "and are not labels. Write a list of `path class` for each split. If the numbers are "
            "labels, add the header row 'path label'"
        )
    headings = re.findall(r"\w+", header.lower())
    says_labels = len(headings) == 2 or headings[-1:] == ["labels"]
    if all(len(row.labels) < 2 for row in rows) or (len(headings) > 2 and not says_labels):
        return []
    if stray:
        raise DataError(
            f"{path}, line {stray[0]}: expected a file and numbers in {stray[1][:200]!r}"
        )
    if not says_labels and all(len(row.labels) == 2 for row in rows):
        _validate_no_frame_counts(path, rows[:3])
    if says_labels or any(len(row.labels) < 3 for row in rows):
        return rows
    bounds = [(_parse_integer(row.labels[0]), _parse_integer(row.labels[1])) for row in rows]
    if {first for first, _ in bounds} not in ({0}, {1}) and any(a > b for a, b in bounds):
        return rows
    if late := next((row for row in rows if _parse_integer(row.labels[0]) > 1), None):
        raise DataError(
            f"{path}, line {late.line}: a range of frames cannot be told from labels. "
            "Add the header row 'path start end label' or 'path labels'"
        )
    return [_split_range(row) for row in rows]


def _validate_no_frame_counts(path: Path, rows: list[ListRow]) -> None:
    """`path count label` has the same form as two labels, so compare with the files."""
    root = list_root(path, rows[0].name)
    for row in rows:
        try:
            frame_count = len(build_index(str(root / row.name)).times)
        except SAMPLE_ERRORS:
            return  # The loader reports it when it reads the sample.
        if frame_count not in map(_parse_integer, row.labels):
            return
    raise DataError(
        f"{path}, line {row.line}: {frame_count} could be a label or the file's frame count. "
        "Add the header row 'path num_frames label' or 'path labels'"
    )


def _read_directory_rows(path: Path) -> list[ListRow]:
    rows: list[ListRow] = []
    for index, (line, text) in enumerate(read_lines(path)):
        row = _parse_directory_row(line, text)
        if row and len(row.labels) > 1:
            _validate_class_name(path, row, text, is_first_row=not rows)
            if rows or [row.name, *row.labels] != [str(n) for n in range(len(row.labels) + 1)]:
                rows.append(row)  # Unless it is the header that pandas generates.
        elif rows or index >= MAX_TITLE_LINES or "/" in text.split()[0].strip("0123456789/"):
            raise DataError(
                f"{path}, line {line}: expected a folder, its first and last frames and a label "
                f"in {text[:200]!r}"
            )
    if not rows:
        raise DataError(f"{path} lists no video files, and no folders with their frame numbers")
    if all(len(row.labels) == 2 for row in rows):
        pairs = [tuple(map(_parse_integer, row.labels)) for row in rows]
        could_be_ranges = all(0 <= first <= last + 1 for first, last in pairs)
        if not (could_be_ranges and any(first <= 1 and first < last for first, last in pairs)):
            return [row._replace(frame_count=row.labels[0], labels=row.labels[1:]) for row in rows]
    return [_split_range(row) for row in rows]


def _split_range(row: ListRow) -> ListRow:
    return row._replace(first=row.labels[0], last=row.labels[1], labels=row.labels[2:])


def _parse_file_row(line: int, text: str) -> ListRow | None:
    """All of the row's numbers are returned as labels."""
    text = text.strip().removeprefix('"')
    last_suffix = deque(_FILE_END.finditer(text), maxlen=1)
    if not last_suffix:
        return None
    name, rest = text[: last_suffix[0].end()], text[last_suffix[0].end() :]
    if re.search(r'[\t;|"]', name) or not _NUMBERS_TO_END.fullmatch(rest):
        return None
    return ListRow(line, name, _NUMBER.findall(rest))


def _parse_directory_row(line: int, text: str) -> ListRow | None:
    """All of the row's numbers, and any class name after them, are returned as labels."""
    text = text.strip().removeprefix('"')
    # With a separator other than a space, a directory's name may end in a number.
    separator = _SEPARATOR.search(text)
    match = separator and _NUMBERS.match(text, len(text[: separator.start()].rstrip(" ")))
    match = match or _NUMBERS.search(text, max(text.rfind("/"), text.rfind("\\"), 0))
    if not (match and match.start()):
        return None
    class_name = text[match.end() :].strip(' \t;,|"]')
    labels = _NUMBER.findall(match[0]) + [class_name] * bool(class_name)
    return ListRow(line, text[: match.start()], labels)


def _validate_class_name(path: Path, row: ListRow, text: str, is_first_row: bool) -> None:
    """Without a header, a further column would become part of the class name."""
    name = row.labels[-1]
    if _NUMBER.fullmatch(name) or text.rstrip(f"{DELIMITERS} ").endswith(f'"{name}"'):
        return
    delimiter = next((each for each in DELIMITERS if each in text[: text.rfind(name)]), None)
    # A split column starts in the first row. Without one, "riding a train" is a class name.
    ends_with_split = is_first_row and SPLITS & {*name.split()[1:][-1:]}
    if len(split_cells(name, delimiter)) > 1 if delimiter else ends_with_split:
        raise DataError(
            f"{path}, line {row.line}: expected one label, not {name[:200]!r}. Add a header row "
            "that names each column, such as 'path,start,end,label,split'"
        )


def _parse_integer(cell: str) -> int:
    """Return -1 for text that is not a whole number of at most 18 digits."""
    return int(cell.partition(".")[0]) if len(cell) <= 18 and _NUMBER.fullmatch(cell) else -1


def _parse_ranges(path: Path, rows: list[ListRow], default_last: int | None) -> np.ndarray:
    ranges = np.empty((len(rows), 2), np.int64)
    for index, row in enumerate(rows):
        location = f"{path}, line {row.line}"
        cells = row.first, row.last, row.frame_count
        first, last, count = (None if cell is None else _parse_integer(cell) for cell in cells)
        for cell, value in zip(cells, (first, last, count), strict=True):
            if cell is not None and value is not None and not 0 <= value < 1 << 31:
                raise DataError(f"{location}: {cell[:200]!r} is not a frame number or count")
        start = 1 if first is None else first
        if last is None:
            last = default_last if count is None else start + count - 1
        elif count is not None and count <= last - start:
            raise DataError(f"{location}: frames {start} to {last} exceed the count of {count}")
        if last is None:
            raise DataError(f"{location}: the header names no last frame and no frame count")
        if start > last + 1:
            raise DataError(f"{location}: frames {start} to {last} are not a range")
        ranges[index] = -1 if first is None else first, last
    return ranges


def _make_listing(path: Path, rows: list[ListRow], labelled: bool) -> Listing:
    """Several labels make a row each, padded with UNLABELLED."""
    names = [row.name.replace("\\", "/") for row in rows]
    if unnamed := next((row for row in rows if not row.name or "\0" in row.name), None):
        raise DataError(f"{path}, line {unnamed.line}: {unnamed.name[:200]!r} is not a path")
    longest = max(rows, key=lambda row: len(row.labels))
    width = len(longest.labels)
    if not width and not labelled:
        return names, *no_labels(len(rows))
    if width < 2:
        texts = [row.labels[0] if row.labels else "" for row in rows]
        return names, *read_labels(texts, lambda at: f"{path}, line {rows[at].line}", labelled)
    _validate_label_entries(path, longest.line, width, len(rows))
    lines = [row.line for row in rows for _ in row.labels]
    texts = [label for row in rows for label in row.labels]
    numbers, classes = read_labels(texts, lambda at: f"{path}, line {lines[at]}")
    labels = np.full((len(rows), width), UNLABELLED)
    labels[np.arange(width) < np.array([len(row.labels) for row in rows])[:, None]] = numbers
    return names, labels, classes
