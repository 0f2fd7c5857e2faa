"""Samples that are byte ranges of a few large files, and the index that finds them."""

import hashlib
import json
import os
import tempfile
import time
import zipfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np

from ... import __version__
from .. import storage
from ..pinned_file import PinnedFile
from .base import Names, Source, cache_folder, file_stamp

WORTH_KEEPING_SECONDS = 2.0
# Increment it when a scan of the same files gives another index.
_INDEX_VERSION = 2


class Index(NamedTuple):
    names: Names
    extents: np.ndarray
    """For each sample: which file, the offset in it, and the size."""
    labels: np.ndarray
    classes: list[str] | None
    sparse_maps: Mapping[int, Sequence[int]] = {}
    """By sample index, for the sparse members of a tar."""


class Extents(Source):
    """Reads use `pread`, so forked workers can share the descriptors."""

    max_open_files: ClassVar[int] = 16
    """With more files, each read opens its file, so thousands of shards cost no descriptors."""

    def __init__(self, path: Path, files: Sequence[PinnedFile], index: Index) -> None:
        super().__init__(path, index.names, index.labels, index.classes)
        self._files, self._extents = files, index.extents
        if len(files) <= self.max_open_files:
            for file in files:
                file.keep_open()

    def describe(self, index: int) -> str:
        return f"{self.name(index)} in {self._extent(index)[0].path}"

    def identity(self, index: int) -> str:
        file, offset, size = self._extent(index)
        return str((file.path, offset, size))

    def stamp(self, index: int) -> str:
        return self._extent(index)[0].stamp

    def advise(self, indices: Sequence[int]) -> None:
        for index in indices:
            storage.advise(*self._extent(index))

    def stored(self, index: int) -> bytes:
        return storage.read(*self._extent(index))

    def _extent(self, index: int) -> tuple[PinnedFile, int, int]:
        file, offset, size = self._extents[index].tolist()
        return self._files[file], offset, size


def load_index(scan: Callable[[], Index], files: Sequence[PinnedFile], *settings: object) -> Index:
    """Run `scan`, unless the cache directory has its result for these files as they are now."""
    paths = [Path(file.path).resolve() for file in files]
    stamps = [(path, file_stamp(path), path.stat().st_ctime_ns) for path in paths]
    versions = __version__, _INDEX_VERSION
    key = hashlib.blake2b(repr((versions, stamps, settings)).encode(), digest_size=16)
    entry = cache_folder() / "indexes" / f"{key.hexdigest()}.npz"
    # A missing or corrupt entry is rebuilt. The zip format has a CRC-32 for each array.
    with suppress(OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile):
        return _load(entry)
    started = time.monotonic()
    try:
        index = scan()
    finally:
        for file in files:
            file.validate_unchanged()
    if time.monotonic() - started >= WORTH_KEEPING_SECONDS:
        with suppress(OSError):  # Without a cache, the next start is only slower.
            _save(index, entry)
    return index


def _load(entry: Path) -> Index:
    with entry.open("rb") as file, np.load(file) as saved:
        names, classes = Names(saved["text"], saved["bounds"]), json.loads(saved["classes"][()])
        sparse_maps = dict(json.loads(saved["sparse_maps"][()]))
        return Index(names, saved["extents"], saved["labels"], classes, sparse_maps)


def _save(index: Index, entry: Path) -> None:
    entry.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=entry.parent) as folder:
        partial = Path(folder, entry.name)
        with partial.open("wb") as file:
            np.savez(
                file,
                text=index.names.text,
                bounds=index.names.bounds,
                extents=index.extents,
                labels=index.labels,
                classes=json.dumps(index.classes),
                sparse_maps=json.dumps(list(index.sparse_maps.items())),
            )
            file.flush()
            os.fsync(file.fileno())
        partial.replace(entry)
