"""Images in Parquet files, as Hugging Face's datasets library writes them."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import DataError
from ..pinned_file import PinnedFile
from .base import ImageSource, Names
from .extras import need
from .labels import SPLITS, read_labels
from .plain_pickle import as_text

_LABEL_COLUMNS = ("label", "labels", "fine_label", "class")
_ROWS_AT_A_TIME = 16
_SPLIT_COLUMN = "split"
_MAX_ROWS_WITHOUT_BYTES = 1_000_000


class ParquetImages(ImageSource):
    """Quick only in order, since a row is reached from the start of its row group."""

    random_access = False

    def __init__(self, path: Path, files: Sequence[Path], labelled: bool) -> None:
        self._files = {file: PinnedFile(file) for file in files}
        self._groups: list[tuple[Path, int]] = []
        sizes, names, texts = [0], list[str](), list[str]()
        layouts, splits = [], set[str]()
        for file in files:
            with _opened(self._files[file]) as parquet:
                _validate_row_count(file, parquet.metadata)
                splits |= _read_splits(parquet)
                if len(splits) > 1:
                    raise DataError(
                        f"{file}: the column {_SPLIT_COLUMN!r} mixes splits "
                        f"({', '.join(sorted(splits))}). Write one file per split"
                    )
                layouts.append(_layout(file, parquet.schema_arrow, labelled))
                if layouts[-1] != layouts[0]:
                    raise DataError(f"{file} has other columns or classes than {files[0]}")
                self._column, label, classes = layouts[0]
                for row, (name, text) in enumerate(_catalogue(parquet, self._column, label)):
                    names.append(name or f"{file.name}#{row}")
                    texts.append(sys.intern(text))
                for group in range(parquet.num_row_groups):
                    self._groups.append((file, group))
                    sizes.append(parquet.metadata.row_group(group).num_rows)
        if not names:
            raise DataError(f"{path} has no rows")
        self._starts = np.cumsum(sizes)
        self._cursor: tuple[tuple[int, int], int, Iterator[bytes | None]] | None = None

        def where(index: int) -> str:
            return f"{names[index]} in {self._file(index)}"

        labels, found = read_labels(texts, where, labelled)
        if classes and labels.max() >= len(classes):
            raise DataError(f"{where(int(labels.argmax()))}: its label has no class name")
        super().__init__(path, Names.of(names), labels, found or classes)

    def describe(self, index: int) -> str:
        return f"{self.name(index)} in {self._file(index)}"

    def identity(self, index: int) -> str:
        group = self._group(index)
        return f"{self._groups[group]} {index - self._starts[group]}"

    def stamp(self, index: int) -> str:
        return self._files[self._file(index)].stamp

    def read(self, index: int) -> bytes:
        group = self._group(index)
        owner = (os.getpid(), group)  # A forked process must not use its parent's reader.
        cursor, self._cursor = self._cursor, None  # An error leaves none behind.
        if not cursor or cursor[0] != owner or cursor[1] > index:
            cursor = owner, int(self._starts[group]), self._images(*self._groups[group])
        _, position, images = cursor
        image = next(islice(images, index - position, None), None)
        self._cursor = owner, index + 1, images
        if image is None:
            raise ValueError("its row holds no image bytes")
        return image

    def _images(self, file: Path, group: int) -> Iterator[bytes | None]:
        with _opened(self._files[file]) as parquet:
            for batch in parquet.iter_batches(
                _ROWS_AT_A_TIME, [group], [self._column], use_threads=False
            ):
                self._files[file].validate_unchanged()
                for cell in batch.column(0):
                    yield cell["bytes"].as_py() if cell.is_valid else None

    def _group(self, index: int) -> int:
        return int(self._starts.searchsorted(index, "right")) - 1

    def _file(self, index: int) -> Path:
        return self._groups[self._group(index)][0]


@contextmanager
def _opened(pinned_file: PinnedFile) -> Iterator[Any]:
    file = pinned_file.path
    arrow, parquet = need("pyarrow", file), need("pyarrow.parquet", file)
    try:
        # With a buffer, a row group is read page by page and not all at once.
        with parquet.ParquetFile(
            file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        ) as opened:
            yield opened
    except (arrow.ArrowException, OSError, UnicodeDecodeError, IndexError) as error:
        pinned_file.validate_unchanged()
        raise DataError(f"{file} is not a whole Parquet file: {error}") from None
    pinned_file.validate_unchanged()


def _validate_row_count(file: Path, metadata: Any) -> None:
    """Run-length encoding lets a small file declare more rows than fit in memory."""
    row_count = sum(metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
    if row_count > max(size := file.stat().st_size, _MAX_ROWS_WITHOUT_BYTES):
        raise DataError(f"{file} has {row_count:,} rows in {size:,} bytes, so they hold no images")


def _read_splits(parquet: Any) -> set[str]:
    if _SPLIT_COLUMN not in parquet.schema.names:
        return set()
    batches = parquet.iter_batches(columns=[_SPLIT_COLUMN], use_threads=False)
    rows = (row for batch in batches for row in batch.to_pylist())
    return SPLITS.intersection(str(row.get(_SPLIT_COLUMN)).lower() for row in rows)


def _layout(file: Path, schema: Any, labelled: bool) -> tuple[str, str | None, list[str] | None]:
    """The image column, the label column, and the class names."""
    images = [
        field.name
        for field in schema
        if {"bytes", "path"} == {field.type.field(i).name for i in range(field.type.num_fields)}
    ]
    if len(images) != 1:
        raise DataError(
            f"{file} needs one image column, with 'bytes' and 'path', but has {len(images)} "
            f"among {', '.join(schema.names)}"
        )
    try:
        notes = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        classes = {
            column: [str(name) for name in feature["names"]]
            for column, feature in notes.get("info", {}).get("features", {}).items()
            if isinstance(feature, dict) and "names" in feature and column in schema.names
        }
    except (ValueError, AttributeError, TypeError) as error:
        raise DataError(f"{file}: its description of the columns is damaged: {error}") from None
    candidates = (
        [name for name in schema.names if name == _LABEL_COLUMNS[0]]
        or [name for name in schema.names if name in _LABEL_COLUMNS]
        or [name for name in schema.names if name in classes]
    )
    if labelled and len(candidates) > 1:
        raise DataError(
            f"{file} has several label columns: {', '.join(candidates)}. "
            "Exactly one must be called 'label'"
        )
    if len(candidates) != 1 or schema.field(candidates[0]).type.num_fields:
        if not labelled:
            return images[0], None, None
        raise DataError(
            f"{file} needs a column called 'label' with one number or name in each row, "
            f"but has {', '.join(schema.names)}"
        )
    names = classes.get(candidates[0])
    if names and len(set(names)) < len(names):
        raise DataError(f"{file}: two of its classes have the same name")
    return images[0], candidates[0], names or None


def _catalogue(parquet: Any, image: str, label: str | None) -> Iterator[tuple[str | None, str]]:
    """Each row's file name and label, without reading the images."""
    columns = [f"{image}.path", *([label] if label else [])]
    for batch in parquet.iter_batches(4096, columns=columns, use_threads=False):
        for row in batch.to_pylist():
            value = row.get(label)
            yield row[image] and row[image]["path"], "" if value is None else str(as_text(value))
