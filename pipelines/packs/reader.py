"""Random access to the records of a pack."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np
from isal.isal_zlib import crc32
from numpy.typing import ArrayLike

from .. import storage
from ..errors import DataError, SourceChangedError
from ..sources.base import Names, Source
from . import layout
from .checksums import compute_fingerprint
from .columns import Columns
from .image_headers import IMAGE_HEADER, TILED_HEADER, parse_image_headers
from .tables import Tables


def is_pack(path: Path) -> bool:
    """Whether `path` is the folder of an LMDB, finished or not, or its data file."""
    files = (layout.DATA_FILE, layout.PARTIAL_FILE)
    return path.name in files or any((path / name).is_file() for name in files)


class Pack(Source):
    """It holds a file descriptor and no LMDB handle or lock, so workers can fork with it."""

    kind: ClassVar[str] = ""
    """What it must hold. A bare Pack opens any kind."""

    def __init__(self, path: Path) -> None:
        self.tables = tables = Tables(path)
        self.manifest = tables.manifest
        self.version: int = self.manifest["version"]
        self.file = tables.descriptor if self.version > 1 else tables.pinned_file
        """The argument for `storage`. Without checksums, only the file's status shows a change."""
        with tables.translate_errors():
            if self.kind and self.manifest["kind"] != self.kind:
                raise DataError(
                    f"{tables.path} is a pack of {self.manifest['kind']}, not of {self.kind}"
                )
            self._spans = tables[layout.SPANS].view(layout.SPAN)
            self.extents = tables.read_extents()
            self.record_checksums = (
                tables[layout.RECORD_CHECKSUMS].view("<u4") if self.version > 1 else None
            )
            """The CRC-32 of each record. `record` verifies nothing while this is None."""
            names = Names(tables[layout.NAME_TEXT], tables[layout.NAME_BOUNDS].view("<i8"))
            labels = tables[layout.LABELS].view("<i8").reshape(self.manifest["label_shape"]).copy()
            super().__init__(tables.path, names, labels, self.manifest["classes"])

    def __reduce__(self) -> tuple:
        return _reopen_pack, (type(self), self.path, self.fingerprint)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the content. For version 1 it covers the records' sizes, not their bytes."""
        if self.version > 1:
            return self.manifest["fingerprint"]
        names = (layout.NAME_TEXT, layout.NAME_BOUNDS, layout.LABELS, layout.SPANS)
        tables = {name: self.tables[name] for name in names}
        return compute_fingerprint(self.manifest, tables | {b"sizes": self.extents["size"].copy()})

    @cached_property
    def columns(self) -> Columns:
        return Columns.read_tables(self.tables)

    def identity(self, index: int) -> str:
        return f"{index} {self.name(index)}"  # Samples with different content may share a name.

    def stamp(self, index: int) -> str:
        return self.tables.pinned_file.stamp

    def record(self, index: int, part: int = 0) -> bytes:
        """One of a sample's records. Raise ValueError if it does not match its checksum."""
        number = self._find_record(index, part)
        record = storage.read(self.file, *self.extents.item(number))
        checksums = self.record_checksums
        if checksums is not None and crc32(record) != checksums.item(number):
            self.tables.pinned_file.validate_unchanged()
            raise ValueError(f"the pack is damaged: record {number} does not match its checksum")
        return record

    def advise_records(self, index: int, parts: Iterable[int]) -> None:
        for part in parts:
            storage.advise(self.file, *self.get_extent(index, part))

    def count_records(self, index: int) -> int:
        return self._spans.item(index)[1]

    def get_extent(self, index: int, part: int) -> tuple[int, int]:
        """Return the file offset and size of one of a sample's records."""
        return self.extents.item(self._find_record(index, part))

    def find_records(self, indices: ArrayLike, parts: ArrayLike) -> np.ndarray:
        """Return the record number of each (sample, part), or -1 if the tables have none."""
        spans, parts = self._spans.take(np.asarray(indices, np.int64)), np.asarray(parts, np.int64)
        numbers = spans["first"] + parts
        is_valid = (parts >= 0) & (parts < spans["count"]) & self._has_records(numbers)
        return np.where(is_valid, numbers, -1)

    def read_image_headers(self, records: np.ndarray) -> np.ndarray:
        """Return an `IMAGE_HEADER` for each record number. That of record -1 is all zeros."""
        if self.version > 1:
            headers = (
                self.tables[layout.IMAGE_HEADERS].view(IMAGE_HEADER).take(records, mode="clip")
            )
        else:
            headers = self._read_record_headers(records.ravel()).reshape(records.shape)
        headers[~self._has_records(records)] = 0
        return headers

    def _read_record_headers(self, records: np.ndarray) -> np.ndarray:
        extents = self.extents.take(records, mode="clip")
        prefixes = np.zeros(len(records), TILED_HEADER)
        ranges = np.zeros((len(records), 4), np.int64)
        ranges[:, 0] = extents["offset"]
        ranges[:, 1] = np.minimum(extents["size"], TILED_HEADER.itemsize)
        ranges[:, 2] = np.arange(len(records)) * TILED_HEADER.itemsize
        is_read = storage.read_ranges(self.file, ranges, prefixes.view(np.uint8)) >= 0
        return parse_image_headers(prefixes, extents["size"] * is_read)

    def _has_records(self, numbers: np.ndarray) -> np.ndarray:
        return (numbers >= 0) & (numbers < len(self.extents))

    def _find_record(self, index: int, part: int) -> int:
        """The scalar form of `find_records`, without the overhead of array operations."""
        first, count = self._spans.item(index)
        if not (0 <= part < count and 0 <= first + part < len(self.extents)):
            raise ValueError("the pack's tables are damaged")
        return first + part


def _reopen_pack(pack_type: type[Pack], path: Path, fingerprint: str) -> Pack:
    pack = pack_type(path)
    if pack.fingerprint != fingerprint:
        raise SourceChangedError(f"{path} was replaced or modified while it was in use")
    return pack
