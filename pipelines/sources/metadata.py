"""Labels from files inside a source directory, such as a Hugging Face imagefolder's metadata."""

import logging
import posixpath
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path

from ..errors import DataError
from .columns import LABEL_HEADING, find_columns, find_label_candidates, find_label_column
from .labels import Labels, compose_unicode, is_one_to_one, read_labels
from .list_files import collect_rows, read_list
from .tabular import read_table

log = logging.getLogger(__name__)

METADATA_NAMES = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.parquet")
_LIST_NAME = re.compile(r".*(label|annotation|class|truth|train|val|test).*\.(csv|tsv|txt)", re.I)
_PATH_HEADING = re.compile(r"(image)?(file)?(name|path)|image|file")
_FILE_PROPERTY_HEADING = re.compile(
    r"licen[sc]e|author|photographer|copyright|attribution|source|date|timestamp|format|mode"
    r"|channels|(file|image)?size|bytes|hash|md5|sha\d+|checksum"
)


class _SampleLookup:
    """Finds a sample's class directory from a path that may start elsewhere."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = set(map(compose_unicode, names))
        self._max_depth = max(name.count("/") for name in names) + 1

    @cached_property
    def _directories(self) -> dict[str, str | None]:
        """By base name, with and without the suffix. None if several directories have it."""
        directories: dict[str, str | None] = {}
        for name in self._names:
            directory, base = name.partition("/")[0], name.rpartition("/")[2]
            for key in (base, base.rpartition(".")[0]):
                is_unique = directories.get(key, directory) == directory
                directories[key] = directory if is_unique else None
        return directories

    def find_directory(self, path: str) -> str | None:
        parts = posixpath.normpath(compose_unicode(path).replace("\\", "/")).split("/")
        if len(parts) == 1:
            return self._directories.get(parts[0])
        starts = range(max(len(parts) - self._max_depth, 0), len(parts) - 1)
        return next((parts[i] for i in starts if "/".join(parts[i:]) in self._names), None)


def read_metadata_labels(
    root: Path,
    names: Sequence[str],
    other_names: Sequence[str],
    suffixes: tuple[str, ...],
    has_list: bool,
) -> Labels | None:
    """The labels of `names`, if a metadata file in `root`, below it or in its parent has any."""
    files = [root / name for name in other_names if is_metadata(name)]
    files = files or [file for name in METADATA_NAMES if (file := root.parent / name).is_file()]
    if files and all("/" in name for name in names):
        lookup = _SampleLookup(names)
        if all(_agrees_with_directories(file, root, lookup) for file in files):
            return None
    entries: dict[str, tuple[str, Path]] = {}
    for file in files:
        for name, text in _read_entries(file, root, suffixes, has_list):
            first_text, first_file = entries.setdefault(name, (text, file))
            if first_text != text:
                raise DataError(
                    f"{name} has two labels: {first_text!r} in {first_file} and {text!r} in {file}"
                )
    if not entries:
        return None

    keys = [compose_unicode(name) for name in names]
    if unlisted := next((key for key in keys if key not in entries), None):
        raise DataError(f"{root / unlisted} has no label in {next(iter(entries.values()))[1]}")
    if missing := min(entries.keys() - keys, default=None):
        raise DataError(f"{root / missing} is listed in {entries[missing][1]}, but does not exist")
    log.info("The labels of %s come from %s", root, files[0])
    texts = [entries[key][0] for key in keys]
    return read_labels(texts, lambda index: f"{keys[index]} in {entries[keys[index]][1]}")


def _agrees_with_directories(file: Path, root: Path, lookup: _SampleLookup) -> bool:
    """Whether `file` has no label, or only repeats the class directory of each file it finds."""
    rows = read_table(file)
    _, header = next(rows, (0, []))
    path_column = next(iter(find_columns(header, _PATH_HEADING, re.compile("(image)?id"))), None)
    if path_column is None or not file.is_relative_to(root):
        return False
    properties = find_columns(header, _FILE_PROPERTY_HEADING)
    columns = [i for i in find_label_candidates(header, path_column) if i not in properties]
    prefix = "".join(f"{part}/" for part in file.parent.relative_to(root).parts)
    matches = [
        (row, directory)
        for row in rows
        if (directory := lookup.find_directory(prefix + row[1][path_column]))
    ]
    agreeing = [
        column
        for column in columns
        if all(compose_unicode(cells[column]) == directory for (_, cells), directory in matches)
    ]
    if not matches or (columns and not agreeing):
        return False
    # This refuses mixed splits and second labels.
    collect_rows(file, header, (row for row, _ in matches), path_column, next(iter(agreeing), None))
    return True


def validate_inner_lists(
    root: Path, names: Sequence[str], other_names: Sequence[str], suffixes: tuple[str, ...]
) -> None:
    """Raise DataError if a list in `root` gives the files of one class directory several labels."""
    for name in other_names:
        if "/" in name or not _LIST_NAME.fullmatch(name) or "/" not in names[-1]:
            continue
        try:
            paths, labels, _ = read_list(root / name, suffixes)
        except DataError:
            continue  # Not a list of labeled files: class names, boxes or notes.
        directories = list(map(_SampleLookup(names).find_directory, paths))
        # Base names may be another split's, unless they are exactly those of the samples.
        if "/" not in paths[0] and not (len(paths) == len(names) and all(directories)):
            continue
        if directory := _find_mixed_directory(zip(directories, labels.tolist(), strict=True)):
            raise DataError(
                f"{root / name} gives the files in {directory}/ several labels, so the "
                f"directories are not the classes. Give that file as the source, or move it "
                f"out of {root}"
            )


def _find_mixed_directory(pairs: Iterable[tuple[str | None, int]]) -> str | None:
    labels: dict[str, int] = {}
    for directory, label in pairs:
        if directory and labels.setdefault(directory, label) != label:
            return directory
    return None


def is_label_file(name: str) -> bool:
    return is_metadata(name) or bool(_LIST_NAME.fullmatch(name.rpartition("/")[2]))


def is_metadata(name: str) -> bool:
    return name.rpartition("/")[2].lower() in METADATA_NAMES


def _read_entries(
    file: Path, root: Path, suffixes: tuple[str, ...], has_list: bool
) -> Iterable[tuple[str, str]]:
    """Each labeled path below `root`, relative to it, with its label's text."""
    rows = read_table(file)
    _, header = next(rows, (0, []))
    is_inside = file.is_relative_to(root)
    named_columns = find_columns(header, _PATH_HEADING)
    if not (is_inside or named_columns) or (first := next(rows, None)) is None:
        return []
    has_label_heading = bool(find_columns(header, LABEL_HEADING))
    path_columns = [index for index, cell in enumerate(first[1]) if cell.lower().endswith(suffixes)]
    path_columns = [index for index in named_columns if index in path_columns] or path_columns
    if not path_columns:
        if is_inside and has_label_heading:
            raise DataError(f"{file} has labels, but no column of file names with their suffix")
        return []

    path_column = path_columns[0]
    selected, prefix = [], compose_unicode(posixpath.normpath(root)) + "/"
    for number, cells in chain([first], rows):
        path = posixpath.join(file.parent, cells[path_column].replace("\\", "/"))
        path = compose_unicode(posixpath.normpath(path))
        if is_inside or path.startswith(prefix):
            cells[path_column] = path.removeprefix(prefix)
            selected.append((number, cells))
    if not selected or (has_list and not has_label_heading):
        return []

    label_column = None
    directories = [cells[path_column].rpartition("/")[0].partition("/")[0] for _, cells in selected]
    if has_label_heading or not all(directories):
        label_column = find_label_column(str(file), header, first[1], path_column, labelled=True)
    elif (candidates := find_label_candidates(header, path_column)) and not any(
        is_one_to_one(directories, [cells[column] for _, cells in selected])
        for column in candidates
    ):
        raise DataError(
            f"{file}: the labels could be the directories or the column "
            f"{header[candidates[0]]!r}. Rename the label column 'label', or move the file away"
        )
    _, paths, texts = collect_rows(file, header, selected, path_column, label_column)
    return [] if label_column is None else zip(paths, texts, strict=True)
