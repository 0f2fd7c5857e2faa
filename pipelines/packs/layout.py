"""What the writer and the readers of a pack agree on."""

import ctypes
import mmap
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Lock

import lmdb
import numpy as np

FORMAT, VERSION = "headrace-pack", 2
DATA_FILE, PARTIAL_FILE = "data.mdb", "partial.mdb"
SPOOL_FOLDER = "spool"
RECORDS, TABLES, JOURNAL = b"records", b"tables", b"journal"
SUMMARIES = b"summaries"
MANIFEST, CHECKSUMS = b"manifest", b"checksums"
NAME_TEXT, NAME_BOUNDS, LABELS = b"name_text", b"name_bounds", b"labels"
SPANS, EXTENTS = b"spans", b"extents"
RECORD_CHECKSUMS, IMAGE_HEADERS = b"record_checksums", b"image_headers"

EXTENT = np.dtype([("offset", "<i8"), ("size", "<u4")])
SPAN = np.dtype([("first", "<i8"), ("count", "<u4")])

# LMDB 0.9's file format: a node's header precedes its key, and a page's header its content.
_NODE, _PAGE_NUMBER = struct.Struct("<IHH"), struct.Struct("<Q")
_PAGE_HEADER_BYTES, _ON_OVERFLOW_PAGES, _HAS_DUPLICATES = 16, 1, 4

# py-lmdb refuses to open one file twice in a process.
_open_lock = Lock()


def record_key(number: int) -> bytes:
    return number.to_bytes(8, "big")


@contextmanager
def read_environment(file: Path) -> Iterator[lmdb.Environment]:
    """Open an LMDB file for a moment, without writing or locking anything."""
    with (
        _open_lock,
        lmdb.open(
            str(file), subdir=False, readonly=True, lock=False, readahead=False, max_dbs=3
        ) as environment,
    ):
        yield environment


def used_bytes(environment: lmdb.Environment) -> int:
    return (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]


def extents(environment: lmdb.Environment, name: bytes | None) -> Iterator[tuple[bytes, int, int]]:
    """Each key of a database, with the offset and size of its value in the file.

    Readers use them to fetch a record with one `pread`, where LMDB's map would fault in its pages
    one by one. Asking LMDB for a value touches all those pages, so this reads the key's node.
    """
    page_size = environment.stat()["psize"]
    # Other programs' stores may be LMDB 1's, which has longer page headers and pads its keys.
    header_bytes, padding = (24, 1) if environment.lib_version()[0] else (_PAGE_HEADER_BYTES, 0)
    database = environment.open_db(name, create=False)
    map_address = 0
    with environment.begin(database, buffers=True) as transaction:
        for key in transaction.cursor().iternext(values=False):
            address = np.frombuffer(key, np.uint8).ctypes.data
            size, flags, key_size = _NODE.unpack(ctypes.string_at(address - _NODE.size, _NODE.size))
            if flags & _HAS_DUPLICATES:
                raise lmdb.Error(f"the key {bytes(key)!r} has several values (MDB_DUPSORT)")
            map_address = map_address or _find_map_address(environment, address + key_size)
            value_address = address + key_size + (key_size & padding)
            if flags & _ON_OVERFLOW_PAGES:
                yield bytes(key), _read_page_number(value_address) * page_size + header_bytes, size
            else:
                yield bytes(key), value_address - map_address, size


def _find_map_address(environment: lmdb.Environment, key_end: int) -> int:
    """Return the address of LMDB's memory map, given the address of the end of a key.

    The map is aligned to this host's page size, and the file's pages have the writing host's. So
    the key's page can start at several addresses. It is the one that matches the file.
    """
    page_size, last_page = environment.stat()["psize"], environment.info()["last_pgno"]
    step = min(page_size, mmap.PAGESIZE)
    with Path(environment.path()).open("rb") as stream:
        for start in range((key_end - 1) // step * step, key_end - page_size - 1, -step):
            page, size = _read_page_number(start), key_end - start
            stored = os.pread(stream.fileno(), size, min(page, last_page) * page_size)
            if size > _PAGE_HEADER_BYTES and stored == ctypes.string_at(start, size):
                return start - page * page_size
    raise lmdb.CorruptedError("a page's header does not hold its page number")


def _read_page_number(address: int) -> int:
    return _PAGE_NUMBER.unpack(ctypes.string_at(address, _PAGE_NUMBER.size))[0]


def find_tables(environment: lmdb.Environment) -> dict[bytes, tuple[int, int]]:
    return {name: (offset, size) for name, offset, size in extents(environment, TABLES)}


def record_extents(environment: lmdb.Environment) -> np.ndarray:
    return np.fromiter((extent[1:] for extent in extents(environment, RECORDS)), EXTENT)
