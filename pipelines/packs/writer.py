"""Writes a pack so that an interruption loses at most one transaction."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import lmdb
import numpy as np
from isal.isal_zlib import crc32

from ..errors import DataError
from ..sources.base import Names
from . import layout
from .checksums import RECORD_SUMMARY, compute_fingerprint, order_by_sample, summarize_records
from .destination import Destination
from .trailer import encode_trailer

log = logging.getLogger(__name__)

_FIRST_MAP_BYTES = 1 << 20
_COMMIT_BYTES, _COMMIT_SAMPLES = 32 << 20, 4096


class Entry(NamedTuple):
    """The journal's note of a sample that is stored."""

    first_record: int
    record_count: int
    stamp: str
    figures: dict[str, float]


class PackWriter:
    """Builds `partial.mdb`, and renames it to `data.mdb` when it is whole."""

    def __init__(self, directory: Path, overwrite: bool) -> None:
        self._file = directory / layout.PARTIAL_FILE
        with self._translate_errors(), ExitStack() as stack:
            self._destination = Destination(directory, overwrite)
            stack.callback(self._destination.close)
            self._open()
            stack.callback(lambda: self._environment.close())
            if len(self._read_summaries()) != self._record_count:
                log.info("%s has another format version: starting over", self._file)
                self.start_over()
            self.close = stack.pop_all().close

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (lmdb.Error, OSError) as error:
            cause = getattr(error, "strerror", None) or str(error).removeprefix(f"{self._file}: ")
            # LMDB reports a short write as EIO.
            if self._file.parent.is_dir() and not shutil.disk_usage(self._file.parent).free:
                cause = "No space left on device. Free some, and run the command again to continue"
            raise DataError(f"cannot write {self._file}: {cause}") from None

    def _open(self) -> None:
        is_new = not self._file.exists()
        try:
            self._open_databases()
        except lmdb.Error:
            if is_new:  # A file with incomplete meta pages could not be resumed.
                self._file.unlink(missing_ok=True)
            raise
        self._record_count = self._count(layout.RECORDS)
        self._pending: list[tuple[bytes, bytes, bytes]] = []
        self._pending_bytes = 0

    def _open_databases(self) -> None:
        self._environment = lmdb.open(
            str(self._file),
            map_size=_FIRST_MAP_BYTES,
            subdir=False,
            lock=False,
            readahead=False,
            max_dbs=4,
            mode=0o666,
            lib_version=0,
        )
        self._grow()
        names = (layout.RECORDS, layout.TABLES, layout.JOURNAL, layout.SUMMARIES)
        # One transaction, since `Destination` recognizes the file by these names.
        with self._environment.begin(write=True) as transaction:
            self._databases = {name: self._environment.open_db(name, transaction) for name in names}

    def start_over(self) -> None:
        self._environment.close()
        with self._translate_errors():
            self._destination.validate_unmoved()
            self._file.unlink()
            self._open()

    @property
    def stored_samples(self) -> int:
        return self._count(layout.JOURNAL)

    def entry(self, identity: str) -> Entry | None:
        with self._environment.begin(self._databases[layout.JOURNAL]) as transaction:
            found = transaction.get(_journal_key(identity))
        return None if found is None else Entry(*json.loads(found))

    def add(
        self, identity: str, stamp: str, records: Iterable[bytes], figures: dict[str, float]
    ) -> Entry:
        first = self._record_count
        for record in records:
            if self._pending_bytes > 2 * _COMMIT_BYTES:  # A long video need not fit in memory.
                self.commit()
            self._pending.append((layout.RECORDS, layout.record_key(self._record_count), record))
            self._record_count += 1
            self._pending_bytes += len(record)
        entry = Entry(first, self._record_count - first, stamp, figures)
        self._pending.append((layout.JOURNAL, _journal_key(identity), json.dumps(entry).encode()))
        if self._pending_bytes > _COMMIT_BYTES or len(self._pending) > 2 * _COMMIT_SAMPLES:
            self.commit()
        return entry

    def commit(self) -> None:
        # Summaries are committed with their records, so that `finish` rereads no record.
        summaries = []
        if records := [value for name, _, value in self._pending if name == layout.RECORDS]:
            key = layout.record_key(self._record_count - len(records))
            summaries.append((layout.SUMMARIES, key, summarize_records(records).tobytes()))
        with self._translate_errors():
            while True:
                try:
                    with self._environment.begin(write=True) as transaction:
                        for name, key, value in self._pending + summaries:
                            append = name == layout.RECORDS
                            transaction.put(key, value, append=append, db=self._databases[name])
                    break
                except lmdb.MapFullError:
                    self._grow()
        self._pending, self._pending_bytes = [], 0

    def finish(
        self,
        names: Names,
        labels: np.ndarray,
        spans: np.ndarray,
        manifest: dict[str, Any],
        own_tables: dict[bytes, bytes],
    ) -> int:
        """Write the tables and publish the pack. Return its size in bytes."""
        self.commit()
        self._destination.validate_unmoved()
        extents, summaries = layout.record_extents(self._environment), self._read_summaries()
        manifest = {
            "format": layout.FORMAT,
            "version": layout.VERSION,
            **manifest,
            "label_shape": labels.shape,
        }
        tables = own_tables | {
            layout.NAME_TEXT: names.text.tobytes(),
            layout.NAME_BOUNDS: names.bounds.astype("<i8").tobytes(),
            layout.LABELS: labels.astype("<i8").tobytes(),
        }
        record_contents = {
            b"record_counts": spans["count"].tobytes(),
            b"record_sizes": order_by_sample(extents["size"], spans),
            layout.RECORD_CHECKSUMS: order_by_sample(summaries["checksum"], spans),
        }
        manifest["fingerprint"] = compute_fingerprint(manifest, tables | record_contents)
        tables |= {
            layout.MANIFEST: json.dumps(manifest).encode(),
            layout.SPANS: spans.tobytes(),
            layout.EXTENTS: extents.tobytes(),
            layout.RECORD_CHECKSUMS: summaries["checksum"].tobytes(),
            layout.IMAGE_HEADERS: summaries["image_header"].tobytes(),
        }
        checksums = {name.decode(): crc32(table) for name, table in tables.items()}
        tables[layout.CHECKSUMS] = json.dumps(checksums).encode()
        self._pending = [(layout.TABLES, key, value) for key, value in tables.items()]
        self.commit()
        return self._publish_file()

    def _publish_file(self) -> int:
        """Append the trailer and rename the file. Return its size in bytes."""
        self._destination.validate_unmoved()
        trailer = encode_trailer(layout.find_tables(self._environment))
        with self._translate_errors():
            # LMDB may leave its last pages unwritten, and readers reject a short file.
            os.truncate(self._file, layout.used_bytes(self._environment))
            with self._file.open("ab") as stream:
                stream.write(trailer)
                stream.flush()
                os.fsync(stream.fileno())
                size = stream.tell()
            self._destination.publish_file()
        return size

    def _read_summaries(self) -> np.ndarray:
        with self._environment.begin(self._databases[layout.SUMMARIES]) as transaction:
            return np.frombuffer(
                b"".join(transaction.cursor().iternext(keys=False)), RECORD_SUMMARY
            )

    def _count(self, name: bytes) -> int:
        with self._environment.begin() as transaction:
            return transaction.stat(self._databases[name])["entries"]

    def _grow(self) -> None:
        self._environment.set_mapsize(2 * self._environment.info()["map_size"])


def _journal_key(identity: str) -> bytes:
    # With the version in the key, a release that writes another version resumes from no entry.
    return hashlib.blake2b(os.fsencode(f"{layout.VERSION} {identity}"), digest_size=16).digest()
