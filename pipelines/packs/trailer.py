"""The table directory that follows LMDB's last page, so that readers need no LMDB library."""

import json
import os
import struct

from isal.isal_zlib import crc32

Directory = dict[bytes, tuple[int, int]]
"""The file offset and size of each table."""

_MAGIC = b"HEADRACE"
# The directory's size and CRC-32, then the magic number.
_FOOTER = struct.Struct("<II8s")
_MAX_DIRECTORY_BYTES = 16 << 20


def encode_trailer(directory: Directory) -> bytes:
    text = json.dumps({name.decode(): extent for name, extent in directory.items()}).encode()
    return text + _FOOTER.pack(len(text), crc32(text), _MAGIC)


def read_trailer(descriptor: int) -> Directory | None:
    """Return None if the file has no valid trailer: it is version 1, or LMDB has copied it."""
    footer_offset = os.fstat(descriptor).st_size - _FOOTER.size
    if footer_offset < 0:
        return None
    size, checksum, magic = _FOOTER.unpack(os.pread(descriptor, _FOOTER.size, footer_offset))
    if magic != _MAGIC or not 0 < size <= min(footer_offset, _MAX_DIRECTORY_BYTES):
        return None
    text = os.pread(descriptor, size, footer_offset - size)
    if crc32(text) != checksum:
        return None
    return {name.encode(): tuple(extent) for name, extent in json.loads(text).items()}
