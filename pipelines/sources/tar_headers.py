"""Parses the headers of a tar stream, within size limits.

`tarfile` decodes each header block, but its `TarFile` is not used: it treats a damaged header as
the end of the archive, reads extension headers of any size, and parses pax records in quadratic
time.
"""

import os
import tarfile
from collections.abc import Iterator
from tarfile import BLOCKSIZE, ReadError
from typing import IO, NamedTuple

MAX_HEADER_BYTES = 1 << 20
MAX_NAME_LENGTH = 4096

_ZERO_BLOCK = bytes(BLOCKSIZE)
_END_MARKER_BYTES = 2 * BLOCKSIZE
# Writers pad an archive to whole records: tar's default size, or that of a `--blocking-factor`.
_RECORD_SIZES = (tarfile.RECORDSIZE, 126 * BLOCKSIZE, *(1 << shift for shift in range(15, 23)))
_PAX_TYPES = (tarfile.XHDTYPE, tarfile.SOLARIS_XHDTYPE, tarfile.XGLTYPE)
_LONG_NAME_KEYS = {tarfile.GNUTYPE_LONGNAME: b"path", tarfile.GNUTYPE_LONGLINK: b"linkpath"}
_MULTIVOLUME_TYPE = b"M"


class Header(NamedTuple):
    name: str
    type: bytes
    link_name: str
    offset: int
    size: int
    """The stored size, which excludes the holes of a sparse file."""
    sparse_map: tuple[int, ...]
    """Alternating offsets and sizes of a sparse file's data, ending with (file size, 0)."""
    archive_offset: int
    """The start of the member's archive. `cat` puts several archives in one stream."""


def read_headers(stream: IO[bytes], start: int = 0, end: int | None = None) -> Iterator[Header]:
    """Yield the members from `start` to `end` or EOF. The caller may seek between them."""
    position = archive_offset = start
    while True:
        stream.seek(position)
        block = stream.read(BLOCKSIZE)
        if block == _ZERO_BLOCK:
            position, block = _skip_padding(stream, archive_offset, position, end)
            if not block:
                return
            archive_offset = position
        try:
            header = _HeaderParser(stream, position).parse_header(block, archive_offset)
            position = header.offset + _pad_to_block(header.size)
            if position >= (end or 1 << 62):
                raise ValueError(f"{header.name} extends past the end of its archive")
        except (tarfile.HeaderError, ValueError) as error:
            raise ReadError(f"{error} at byte {position:,}") from None
        yield header


def _skip_padding(
    stream: IO[bytes], archive_offset: int, start: int, end: int | None
) -> tuple[int, bytes]:
    """Return the offset and first block of the next archive. The block is empty at the end."""
    position = start + BLOCKSIZE
    while True:
        block = stream.read(BLOCKSIZE if end is None else max(min(BLOCKSIZE, end - position), 0))
        size = position - start
        if not block or block.strip(b"\0") or size > _RECORD_SIZES[-1] + _END_MARKER_BYTES:
            break
        position += len(block)
    is_padding = size == _END_MARKER_BYTES or any(
        (position - archive_offset) % record == 0 and 0 <= size - _END_MARKER_BYTES < record
        for record in _RECORD_SIZES
    )
    is_short_tail = not block and size < tarfile.RECORDSIZE + _END_MARKER_BYTES
    if not (is_padding or is_short_tail):
        raise ReadError(f"zeros that are not an end-of-archive marker at byte {start:,}")
    return position, block


class _HeaderParser:
    """Reads one member's header, with its extension headers and its sparse map."""

    def __init__(self, stream: IO[bytes], position: int) -> None:
        self._stream, self._start, self._position = stream, position, position + BLOCKSIZE

    def parse_header(self, block: bytes, archive_offset: int) -> Header:
        records: list[tuple[bytes, bytes]] = []
        while True:
            info = tarfile.TarInfo.frombuf(block, tarfile.ENCODING, "surrogateescape")
            if info.type in _LONG_NAME_KEYS:
                value = self._read_bytes(info.size).partition(b"\0")[0]
                records.append((_LONG_NAME_KEYS[info.type], value))
            elif info.type in _PAX_TYPES:
                records += _parse_pax_records(self._read_bytes(info.size))
            else:
                break
            block = self._read_bytes(BLOCKSIZE)
        fields = dict(records)
        name = os.fsdecode(fields.get(b"GNU.sparse.name") or fields.get(b"path") or info.name)
        link_name = os.fsdecode(fields.get(b"linkpath") or info.linkname)
        if max(len(name), len(link_name)) > MAX_NAME_LENGTH:
            raise ValueError(f"a name exceeds the limit of {MAX_NAME_LENGTH:,} characters")
        if info.type == _MULTIVOLUME_TYPE or b"GNU.volume.offset" in fields:
            raise ValueError(f"{name} continues from another volume")
        kind = tarfile.REGTYPE if info.isreg() else info.type
        if fields.get(b"path") and block[156] == 0 and not name.endswith("/"):
            kind = tarfile.REGTYPE  # A truncated name that ends in a slash is not a directory.
        has_data = kind == tarfile.REGTYPE or kind not in tarfile.SUPPORTED_TYPES
        size = int(fields.get(b"size") or info.size) if has_data else 0
        if size < 0:
            raise ValueError(f"{name} has the negative size {size}")
        sparse_map: tuple[int, ...] = ()
        if info.type == tarfile.GNUTYPE_SPARSE:
            sparse_map = self._read_gnu_sparse_map(block)
        elif b"GNU.sparse.size" in fields:  # Formats 0.0 and 0.1.
            keys = (b"GNU.sparse.offset", b"GNU.sparse.numbytes", b"GNU.sparse.map")
            numbers = [item for key, value in records if key in keys for item in value.split(b",")]
            sparse_map = (*map(int, numbers), int(fields[b"GNU.sparse.size"]), 0)
        elif b"GNU.sparse.realsize" in fields:  # Format 1.0: the map is part of the data.
            map_offset = self._position
            sparse_map = (*self._read_decimal_map(), int(fields[b"GNU.sparse.realsize"]), 0)
            size -= self._position - map_offset
        if sparse_map:
            _validate_sparse_map(name, sparse_map, size)
        return Header(name, kind, link_name, self._position, size, sparse_map, archive_offset)

    def _read_bytes(self, size: int) -> bytes:
        padded_size = _pad_to_block(size)
        self._position += padded_size
        if size < 0 or self._position - self._start > MAX_HEADER_BYTES:
            raise ValueError(f"a header exceeds the limit of {MAX_HEADER_BYTES:,} bytes")
        if len(data := self._stream.read(padded_size)) < padded_size:
            raise ValueError("truncated header")
        return data[:size]

    def _read_gnu_sparse_map(self, block: bytes) -> tuple[int, ...]:
        entries, is_extended = [block[386:482]], block[482]
        while is_extended:
            extension = self._read_bytes(BLOCKSIZE)
            entries.append(extension[:504])
            is_extended = extension[504]
        text = b"".join(entries)
        cells = [text[start : start + 12] for start in range(0, len(text), 12)]
        numbers = [*filter(any, cells), block[483:495]]
        return (*map(tarfile.nti, numbers), 0)  # type: ignore[attr-defined]

    def _read_decimal_map(self) -> list[int]:
        blocks = [self._read_bytes(BLOCKSIZE)]
        number_count = 2 * int(blocks[0].partition(b"\n")[0])
        line_count = blocks[0].count(b"\n")
        while line_count <= number_count:
            blocks.append(self._read_bytes(BLOCKSIZE))
            line_count += blocks[-1].count(b"\n")
        return [int(line) for line in b"".join(blocks).split(b"\n")[1 : 1 + number_count]]


def _parse_pax_records(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each record is `LENGTH KEY=VALUE` and a newline."""
    start = 0
    while start < len(data) and data[start]:
        digits = data[start : start + 20].partition(b" ")[0]
        end = start + int(digits) if digits.isdigit() else start
        key, separator, value = data[start + len(digits) + 1 : end].partition(b"=")
        if not separator or not value.endswith(b"\n") or end > len(data):
            raise ValueError("invalid pax record")
        yield key, value[:-1]
        start = end


def _validate_sparse_map(name: str, sparse_map: tuple[int, ...], stored_size: int) -> None:
    offsets, sizes = sparse_map[::2], sparse_map[1::2]
    ends = [0, *(offset + size for offset, size in zip(offsets, sizes, strict=False))]
    is_ordered = all(end <= offset for end, offset in zip(ends, offsets, strict=False))
    if len(offsets) != len(sizes) or not is_ordered or min(sizes) < 0 or sum(sizes) != stored_size:
        raise ValueError(f"{name} has an invalid sparse map")


def _pad_to_block(size: int) -> int:
    return size + -size % BLOCKSIZE
