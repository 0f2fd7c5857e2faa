"""Reads lists of paths and labels, as people and spreadsheets save them."""

import csv
import re
import sys
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path

from ..errors import DataError
from .columns import (
    LABEL_HEADING,
    SECOND_LABEL_HEADING,
    SPLIT_VALUE,
    find_columns,
    find_label_column,
    find_split_columns,
    is_annotation_heading,
)
from .folders import Listing
from .labels import NUMBER, SPLITS, no_labels, read_labels
from .media import UNSUPPORTED_IMAGE_SUFFIXES
from .tabular import DELIMITERS, Row, iter_lines

MAX_TITLE_LINES = 100

Line = tuple[int, str]
"""A line's number, and its text."""


def read_list(path: Path, suffixes: tuple[str, ...], labelled: bool = True) -> Listing:
    """Each row has a path, told by its suffix, and a class name or a label number."""
    lines = read_lines(path)
    above: list[Line] = []
    for first in islice(lines, MAX_TITLE_LINES + 1):
        if dialect := _dialect(first[1], above[-1][1] if above else "", suffixes):
            break
        above.append(first)
    else:
        scope = f", in its first {len(above)} lines" * (len(above) > MAX_TITLE_LINES)
        raise DataError(f"{path} lists no files that end in {', '.join(suffixes)}{scope}")
    header, split = dialect
    location, first_cells = f"{path}, line {first[0]}", split(first[1])
    width = max(len(first_cells), len(header))
    header = header if len(header) == width else []
    files = [index for index, cell in enumerate(first_cells) if cell.lower().endswith(suffixes)]
    if len(files) != 1:
        raise DataError(f"{location}: expected one column of file names, not {len(files)}")
    path_column = files[0]
    label_column = find_label_column(location, header, first_cells, path_column, labelled)

    def iter_rows() -> Iterator[Row]:
        for number, line in chain([first], lines):
            cells = split(line)
            cells += [""] * (width - len(cells))
            if not cells[path_column].lower().endswith(suffixes) or "\0" in cells[path_column]:
                raise _not_a_row(path, (number, line), suffixes)
            if len(cells) > width:
                raise DataError(f"{path}, line {number}: more columns than line {first[0]} has")
            yield number, cells

    numbers, paths, texts = collect_rows(
        path, header, iter_rows(), path_column, label_column, labelled
    )

    def where(row: int) -> str:
        return f"{path}, line {numbers[row]}"

    _check_titles(path, above, set(texts), suffixes)
    if label_column is None and not labelled:
        return paths, *no_labels(len(paths))
    if not header and label_column == 0 and len({*filter(str.isdecimal, texts)}) == len(texts) > 2:
        raise DataError(
            f"{path}: the first column differs on every line, so it could be a row number or a "
            "label. Add a header row that calls the label's column 'label'"
        )
    labels = read_labels(texts, where, labelled)
    _check_repeats(paths, labels[0].tolist(), where)
    return paths, *labels


def collect_rows(
    file: Path,
    header: Sequence[str],
    rows: Iterable[Row],
    path_column: int,
    label_column: int | None,
    labelled: bool = True,
) -> tuple[Sequence[int], list[str], list[str]]:
    """Each row's line number, path and label text. Mixed splits and second labels are refused."""
    numbers, paths, texts = array("q"), list[str](), list[str]()
    splits: dict[int, set[str]] = {}
    second_columns = find_columns(header, SECOND_LABEL_HEADING) if labelled else []
    class_names: dict[str, str] = {}
    for number, cells in rows:
        if labelled and not paths:
            splits = {i: set() for i in find_split_columns(header, cells) if i != label_column}
        text = "" if label_column is None else sys.intern(cells[label_column])
        numbers.append(number)
        paths.append(cells[path_column].replace("\\", "/"))
        texts.append(text)
        for column, values in splits.items():
            values.add(cells[column].lower())
        for column in second_columns:
            if cells[column] in ("", "[]", text):
                continue
            # Beside label numbers, a column headed `labels` may name each number's class.
            is_name = text.isdecimal() and not re.search(r"^[\d\[]|[,;|]", cells[column])
            is_name = is_name and header[column].lower() == "labels"
            if not is_name or class_names.setdefault(text, cells[column]) != cells[column]:
                raise DataError(
                    f"{file}, line {number}: the column {header[column]!r} holds a second label, "
                    f"{cells[column][:200]!r}. Remove or rename that column to ignore it"
                )
    for column, values in splits.items():
        if len(values) > 1 and any(map(SPLIT_VALUE.fullmatch, values)):
            heading = repr(header[column]) if header else column + 1
            raise DataError(
                f"{file} mixes splits ({', '.join(sorted(values)[:10])}) in column {heading}. "
                "Give each a list of its own, or remove that column to use every row"
            )
    return numbers, paths, texts


def read_lines(path: Path) -> Iterator[Line]:
    """The numbered lines that hold more than separators or a comment."""
    for number, line in enumerate(iter_lines(path), 1):
        if line.strip().strip(f'{DELIMITERS}" ') and not line.startswith("# "):
            yield number, line.strip("\n")


def split_cells(line: str, delimiter: str) -> list[str]:
    """Split one line as a spreadsheet would, without the empty cells at its end."""
    quoted = '"' in line
    cells = csv.reader([line], delimiter=delimiter, skipinitialspace=True) if quoted else None
    stripped = [cell.strip() for cell in (next(cells) if cells else line.split(delimiter))]
    while stripped and not stripped[-1]:
        stripped.pop()
    return stripped


def _dialect(
    line: str, previous: str, suffixes: tuple[str, ...]
) -> tuple[list[str], Callable[[str], list[str]]] | None:
    """If `line` names a file: the header's cells, if any, and how to split a row."""
    for delimiter in sorted(DELIMITERS, key=lambda delimiter: delimiter not in previous):
        cells = split_cells(line, delimiter) if delimiter in line else []
        if any(cell.lower().endswith(suffixes) for cell in cells):
            header = split_cells(previous, delimiter) if delimiter in previous else []
            return header, partial(split_cells, delimiter=delimiter)

    # Paths and class names may hold spaces themselves, so the suffix marks the boundary.
    ending = "|".join(map(re.escape, suffixes))
    path_end = re.compile(rf'.*(?:{ending})"?(?=\s|$)', re.IGNORECASE)
    if not path_end.match(line):
        return None
    header = [cell.strip('"') for cell in previous.split()]
    named = find_columns(header, LABEL_HEADING)
    header = header if named or (len(header) == 2 and is_annotation_heading(header[1])) else []

    # A split column starts in the first row. Without one, "bullet train" is a class name.
    split_names = SPLITS if SPLITS.intersection(line.split()[1:]) else set()

    def is_own_column(word: str) -> bool:
        return word in split_names or bool(NUMBER.fullmatch(word))

    def split(row: str) -> list[str]:
        if len(header) > 2:
            return [cell for cell in split_cells(row.replace("\t", " "), " ") if cell]
        if named == [0]:
            cells = row.split(None, 1)
        else:
            end = found.end() if (found := path_end.match(row)) else len(row)
            words = row[end:].split()
            is_one_name = len(words) < 2 or '"' in row[end:] or not any(map(is_own_column, words))
            cells = [row[:end], " ".join(words)] if is_one_name else [row[:end], *words]
        return [cell.strip().strip('"') for cell in cells if cell]

    return header, split


def _check_titles(
    path: Path, above: list[Line], labels: set[str], suffixes: tuple[str, ...]
) -> None:
    """A mistyped first row must not pass for a title or a header."""
    for number, line in above:
        words = re.findall(r'[^\s,;|"]+', line)
        counts_columns = words == [str(column) for column in range(len(words))]  # From pandas.
        has_file = any(re.search(r"\w\.[a-z]{3,4}$", word, re.IGNORECASE) for word in words[:2])
        has_file |= any(word.lower().endswith(UNSUPPORTED_IMAGE_SUFFIXES) for word in words)
        has_label = len(words) == 2 and (words[1] in labels or words[1].isdecimal())
        if not counts_columns and (has_file or has_label or "/" in words[0].strip("0123456789/")):
            raise _not_a_row(path, (number, line), suffixes)


def _check_repeats(paths: list[str], labels: list[int], where: Callable[[int], str]) -> None:
    last = dict(zip(paths, labels, strict=True))
    for row, (name, label) in enumerate(zip(paths, labels, strict=True)):
        if last[name] != label:
            raise DataError(f"{where(row)}: {name} is listed again below, with another label")


def _not_a_row(path: Path, line: Line, suffixes: tuple[str, ...]) -> DataError:
    return DataError(
        f"{path}, line {line[0]}: expected a file name that ends in "
        f"{', '.join(suffixes[:4])} or the like, in {line[1][:200]!r}"
    )
