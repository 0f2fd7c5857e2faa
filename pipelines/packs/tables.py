"""Finds, reads and verifies the manifest and the tables of a pack."""

import json
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import lmdb
import numpy as np

from .. import storage
from ..errors import DataError
from ..pinned_file import PinnedFile
from . import layout
from .trailer import Directory, read_trailer

_COMPARED_EXTENT_COUNT = 64


class Tables:
    """A table is copied into memory and verified on first access.

    A mapping would follow an overwrite of the file, and raise SIGBUS after a truncation.
    """

    def __init__(self, path: Path) -> None:
        self.path = path if path.is_dir() else path.parent
        self._file = self.path / layout.DATA_FILE
        if not self._file.exists():
            raise DataError(
                f"{self.path} is unfinished. Run the same pack command again to finish it"
            )
        self.descriptor = os.open(self._file, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self.pinned_file = PinnedFile(self._file, self.descriptor)
        os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        self._cache: dict[bytes, np.ndarray] = {}
        self._checksums: dict[str, int] | None = None
        with self.translate_errors():
            trailer = read_trailer(self.descriptor)
            self._has_trailer = trailer is not None
            self._directory = self._scan_directory() if trailer is None else trailer
            if self._has_trailer or layout.CHECKSUMS in self._directory:
                # Corruption here fails the comparison with another table, so it has no checksum.
                self._checksums = dict(json.loads(self[layout.CHECKSUMS].tobytes()))
            self.manifest: dict[str, Any] = json.loads(self[layout.MANIFEST].tobytes())
            self._validate_version()

    def __getitem__(self, name: bytes) -> np.ndarray:
        """Return a table as a read-only uint8 array. Raise `DataError` if it is damaged."""
        if name not in self._cache:
            with self.translate_errors():
                self._cache[name] = self._read_table(name)
        return self._cache[name]

    def read_extents(self) -> np.ndarray:
        """Return each record's current extent. A tool that rewrites the file moves the records."""
        stored = self[layout.EXTENTS].view(layout.EXTENT)
        if self._has_trailer:
            return stored
        with self._open_environment() as environment:
            if environment.info()["last_txnid"] == self.manifest.get("transaction"):
                # A rewritten version-1 file can end on the same transaction ID by chance.
                leading = islice(
                    layout.extents(environment, layout.RECORDS), _COMPARED_EXTENT_COUNT
                )
                if [row[1:] for row in leading] == stored[:_COMPARED_EXTENT_COUNT].tolist():
                    return stored
            extents = layout.record_extents(environment)
        # A wrong offset fails the record's own checksum.
        if not np.array_equal(extents["size"], stored["size"]):
            raise ValueError("the record sizes in LMDB differ from those in the table 'extents'")
        return extents

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Raise `DataError`, with the pack's path, for errors that its content causes."""
        try:
            yield
        except (lmdb.NotFoundError, lmdb.IncompatibleError):
            raise DataError(f"{self.path} is an LMDB, but not a Headrace pack") from None
        except DataError:
            raise
        except (lmdb.Error, ValueError, KeyError, TypeError) as error:
            raise DataError(f"{self.path} is damaged: {error}") from None

    @contextmanager
    def _open_environment(self) -> Iterator[lmdb.Environment]:
        with layout.read_environment(self._file) as environment:
            yield environment
        # LMDB opens the path, which may no longer be the file of `descriptor`.
        with self._file.open("rb") as stream:
            self.pinned_file.validate_unchanged(stream.fileno())

    def _scan_directory(self) -> Directory:
        with self._open_environment() as environment:
            if os.fstat(self.descriptor).st_size < layout.used_bytes(environment):
                raise DataError(f"{self.path} is cut short, as by an interrupted copy")
            return layout.find_tables(environment)

    def _validate_version(self) -> None:
        version = self.manifest["version"]
        if self.manifest["format"] != layout.FORMAT or version > layout.VERSION:
            raise DataError(
                f"{self.path} has format version {version}, and this release reads up to "
                f"{layout.VERSION}. Upgrade Headrace"
            )
        if version != 1 and self._checksums is None:
            raise ValueError(f"it has format version {version}, but no table 'checksums'")

    def _read_table(self, name: bytes) -> np.ndarray:
        label = name.decode()
        if name not in self._directory:
            raise ValueError(f"the table {label!r} is missing")
        offset, size = self._directory[name]
        if not 0 <= offset <= offset + size <= os.fstat(self.descriptor).st_size:
            self.pinned_file.validate_unchanged()
            raise ValueError(f"the table {label!r} extends past the end of the file")
        table = np.empty(size, np.uint8)
        [checksum] = storage.read_ranges(self.descriptor, np.array([[offset, size, 0, 0]]), table)
        if self._checksums is None:
            self.pinned_file.validate_unchanged()
            if checksum < 0:
                raise ValueError(f"the table {label!r} cannot be read")
        elif checksum != self._checksums.get(label):
            self.pinned_file.validate_unchanged()
            raise ValueError(f"the table {label!r} does not match its checksum")
        table.flags.writeable = False
        return table
