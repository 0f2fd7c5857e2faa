"""LMDBs that other programs wrote, with one record for each image or video."""

import os
import sys
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path

import lmdb
import numpy as np
from tqdm import tqdm

from ..errors import DataError
from ..packs import layout
from ..packs.trailer import read_trailer
from ..pinned_file import PinnedFile
from ..storage import MAX_FILE_BYTES
from .base import ImageSource, Names
from .extents import Extents, Index, load_index
from .labels import read_labels
from .pickle_limits import MAX_VALUE_COUNT
from .records import Record, deserialise, read_record

_MAGIC = bytes.fromhex("dec0efbe")
_METADATA_KEYS = _KEYS, _LENGTH = b"__keys__", b"__len__"


class ForeignLmdb(Extents):
    """LMDB is open only while the records are found, so no handle or lock reaches a worker."""

    def __init__(self, path: Path, labelled: bool, videos: bool) -> None:
        file = _data_file(path)
        scan = partial(_scan, file, labelled, videos)
        files = [PinnedFile(file)]
        super().__init__(path, files, load_index(scan, files, labelled, videos))

    def record(self, index: int) -> Record:
        return read_record(self.stored(index))


class ForeignImages(ForeignLmdb, ImageSource):
    def __init__(self, path: Path, labelled: bool) -> None:
        super().__init__(path, labelled, videos=False)

    def read(self, index: int) -> bytes:
        return self.record(index).images[0]


def is_foreign_lmdb(path: Path) -> bool:
    """Whether `path` is an LMDB's folder or file, and not a Headrace pack."""
    file = _data_file(path)
    if not file.is_file() or file.name == layout.PARTIAL_FILE:
        return False
    with file.open("rb") as stream:
        if _MAGIC not in stream.read(32) or read_trailer(stream.fileno()):
            return False
    with _opened(file) as environment, environment.begin() as transaction:
        return not all(transaction.get(name) for name in (layout.RECORDS, layout.TABLES))


def starts_with_video(path: Path) -> bool:
    file = _data_file(path)
    with _opened(file) as environment:
        extents = (row for row in layout.extents(environment, None) if row[0] not in _METADATA_KEYS)
        first = list(islice(extents, 1))
        extents.close()
    with file.open("rb", buffering=0) as stream:
        return any(_read(file, stream.fileno(), *extent).is_video for extent in first)


def _data_file(path: Path) -> Path:
    return path / layout.DATA_FILE if path.is_dir() else path


@contextmanager
def _opened(file: Path) -> Iterator[lmdb.Environment]:
    try:
        with layout.read_environment(file) as environment:
            if file.stat().st_size < layout.used_bytes(environment):
                raise DataError(f"{file} is cut short, as by an interrupted copy")
            yield environment
    except lmdb.Error as error:
        raise DataError(f"{file} is damaged: {error}") from None


def _scan(file: Path, labelled: bool, videos: bool) -> Index:
    """Labels lie inside the records, so each one is read once, in the order of the file."""
    keys, extents = _catalogue(file)
    texts = [""] * len(keys)
    order = np.argsort(extents[:, 1]).data
    with file.open("rb", buffering=0) as stream:
        for row in tqdm(order, f"indexing {file}", unit=" records", delay=2, disable=None):
            _, offset, size = extents[row].tolist()
            record = _read(file, stream.fileno(), keys[row], offset, size)
            if record.is_video != videos:
                held, wanted = ("an image", "a video") if videos else ("a video", "an image")
                raise DataError(f"{_where(file, keys[row])} is {held}, not {wanted}")
            texts[row] = sys.intern(record.label)
    labels = read_labels(texts, lambda row: _where(file, keys[row]), labelled)
    return Index(Names.of(map(_name, keys)), extents, *labels)


def _catalogue(file: Path) -> tuple[list[bytes], np.ndarray]:
    """The samples' keys and extents, in the order of `__keys__` where the store has it."""
    rows: dict[bytes, int] = {}
    extents = array("q")
    with _opened(file) as environment:
        for row, (key, offset, size) in enumerate(layout.extents(environment, None)):
            rows[key] = row
            extents.extend((0, offset, size))
        with environment.begin() as transaction:
            listed = transaction.get(_KEYS)
    try:
        if listed is None:
            keys = [key for key in rows if key != _LENGTH]
        else:
            keys = _parse_keys(listed, len(rows))
        order = [rows[key] for key in keys]
    except KeyError as error:
        raise DataError(f"{file} lists the key {error} in __keys__, but lacks it") from None
    except (ValueError, TypeError) as error:
        raise DataError(f"cannot read {_where(file, _KEYS)}: {error}") from None
    if not keys:
        raise DataError(f"{file} is an LMDB without records")
    return keys, np.frombuffer(extents, np.int64).reshape(-1, 3)[order]


def _parse_keys(data: bytes, entry_count: int) -> list[bytes]:
    keys = deserialise(data, MAX_VALUE_COUNT + 4 * entry_count)
    if not isinstance(keys, list | tuple | dict) or not all(
        isinstance(key, str | bytes) for key in keys
    ):
        raise ValueError("it is not a list of strings")
    return [key.encode() if isinstance(key, str) else key for key in keys]


def _read(file: Path, descriptor: int, key: bytes, offset: int, size: int) -> Record:
    if size > MAX_FILE_BYTES:
        raise DataError(f"{_where(file, key)} is over {MAX_FILE_BYTES:,} bytes")
    try:
        return read_record(os.pread(descriptor, size, offset))
    except ValueError as error:
        raise DataError(
            f"{file} is not a Headrace pack, and its key {_name(key)!r} cannot be read: {error}"
        ) from None


def _where(file: Path, key: bytes) -> str:
    return f"key {_name(key)!r} in {file}"


def _name(key: bytes) -> str:
    return key.decode(errors="backslashreplace")
