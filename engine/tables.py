"""Writing rows as JSON lines or as CSV, by the file's suffix."""

import csv
import json
import re
from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path
from typing import Any

from .files import replacing
from .journal import to_json
from .overwrite import has_content, make_overwrite_error
from .tasks import Row

SUFFIXES = (".csv", ".jsonl")
_MAX_FIRST_LINE_BYTES = 16 << 20


def write_table(rows: Iterable[Row], path: Path) -> None:
    """Write `path`. It may exist only as a table with the same fields, as an earlier output is."""
    rows = iter(rows)
    first_rows = list(islice(rows, 1))
    fields = _normalize_fields(_flatten(first_rows[0])) if first_rows else set()
    if has_content(path) and not (fields and read_fields(path) == fields):
        raise make_overwrite_error(path)
    rows = chain(first_rows, rows)
    with (
        replacing(path) as partial,
        partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        if path.suffix == ".jsonl":
            file.writelines(f"{to_json(row)}\n" for row in rows)
            return
        writer = csv.writer(file)
        for number, row in enumerate(map(_flatten, rows)):
            if number == 0:
                writer.writerow(row)
            writer.writerow(map(_as_text, row.values()))


def read_fields(path: Path) -> set[str]:
    """Return the normalized field names of a table, or none if the file is not a table."""
    with path.open("rb") as file:
        line = file.readline(_MAX_FIRST_LINE_BYTES)
    try:
        if path.suffix == ".jsonl":
            return _normalize_fields(_flatten(dict(json.loads(line))))
        return _normalize_fields(next(csv.reader([line.decode()]), []))
    except (ValueError, TypeError, RecursionError, csv.Error):
        return set()


def _normalize_fields(names: Iterable[str]) -> set[str]:
    """Drop the differences that --top and --logits make."""
    return {re.sub(r"_\d+$", "", str(name)) for name in names} - {"logit"}


def _flatten(row: Row) -> Row:
    """Spread each list over numbered columns: class_1, class_2, ..."""
    flat: Row = {}
    for name, value in row.items():
        if isinstance(value, list):
            flat |= {f"{name}_{number}": item for number, item in enumerate(value, 1)}
        else:
            flat[name] = value
    return flat


def _as_text(cell: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running a file or class name as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell
