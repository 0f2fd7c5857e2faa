"""Reads text files line by line, and CSV, JSON Lines and Parquet tables row by row."""

import csv
import json
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from ..errors import DataError
from .columns import is_annotation_heading
from .extras import need

MAX_LINE = 100_000
DELIMITERS = "\t;,|"

Row = tuple[int, list[str]]
"""A row's line number, and its cells."""


def iter_lines(path: Path) -> Iterator[str]:
    """Lines of UTF-8 text. Concatenated files may have a byte-order mark on any of them."""
    try:
        with path.open(encoding="utf-8") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
                if len(line) > MAX_LINE:
                    raise DataError(f"{path}, line {number}: over {MAX_LINE:,} characters")
                yield line.lstrip("\ufeff")
    except UnicodeDecodeError:
        raise DataError(
            f"{path} is not UTF-8 text, nor another kind of source. Save a list file as UTF-8"
        ) from None


def read_table(path: Path) -> Iterator[Row]:
    """Yield the header, then each row that is not empty, with one cell for each heading."""
    suffix = path.suffix.lower()
    if suffix == ".jsonl":
        return _tabulate_records(path, _read_json_lines(path))
    return _tabulate_records(path, _read_parquet(path)) if suffix == ".parquet" else _read_csv(path)


def _read_csv(path: Path) -> Iterator[Row]:
    lines = iter_lines(path)
    leading = []
    for line in lines:
        is_hint = line.startswith("sep=")  # Excel's declaration of the delimiter.
        leading.append("\n" if is_hint else line)
        if line.strip(f"{DELIMITERS} \n") and not is_hint:
            break
    delimiter = max(DELIMITERS, key="".join(leading[-1:]).count)
    reader = csv.reader(chain(leading, lines), delimiter=delimiter, skipinitialspace=True)
    width = 0
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                width = width or len(cells)
                if any(cells[width:]):
                    raise DataError(f"{path}, line {reader.line_num}: more columns than the header")
                yield reader.line_num, cells[:width] + [""] * (width - len(cells))
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num}: {error}") from None


def _read_json_lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(iter_lines(path), 1):
        if line.strip():
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise DataError(f"{path}, line {number}: invalid JSON ({error})") from None
            if not isinstance(record, dict):
                raise DataError(f"{path}, line {number}: expected a JSON object")
            yield number, record


def _read_parquet(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    pyarrow, parquet = need("pyarrow", str(path)), need("pyarrow.parquet", str(path))
    try:
        batches = parquet.ParquetFile(path).iter_batches(1024)
        yield from enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1)
    except (pyarrow.ArrowException, OSError) as error:
        raise DataError(f"cannot read {path}: {error}") from None


def _tabulate_records(path: Path, records: Iterable[tuple[int, dict[str, Any]]]) -> Iterator[Row]:
    """The first record's keys are the header."""
    header: list[str] = []
    for number, record in records:
        if not header:
            header = list(record)
            yield number, header
        if key := next(filter(is_annotation_heading, record.keys() - header), None):
            raise DataError(f"{path}, line {number}: the first record lacks the key {key!r}")
        yield (
            number,
            ["" if record.get(key) is None else str(record[key]).strip() for key in header],
        )
