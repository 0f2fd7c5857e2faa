"""Reads the marker segments of the JPEG files that every decoder in use reads alike."""

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

BASELINE, EXTENDED, PROGRESSIVE = 0xC0, 0xC1, 0xC2
HUFFMAN_TABLES, END_OF_IMAGE, SCAN, QUANTISATION_TABLES = 0xC4, 0xD9, 0xDA, 0xDB
RESTART_0, RESTART_INTERVAL = 0xD0, 0xDD
JFIF, EXIF, ICC, ADOBE, COMMENT = 0xE0, 0xE1, 0xE2, 0xEE, 0xFE

_FRAMES = (BASELINE, EXTENDED, PROGRESSIVE)
_KNOWN = {*_FRAMES, HUFFMAN_TABLES, SCAN, QUANTISATION_TABLES, RESTART_INTERVAL, COMMENT}
_KNOWN.update(range(JFIF, JFIF + 16))
# 4:4:4, 4:2:2, 4:2:0, 4:4:0 and 4:1:1, as the luma's (horizontal, vertical) nibbles.
LUMA_SAMPLINGS = (0x11, 0x21, 0x22, 0x12, 0x41)
# Subsampled chroma is interpolated from its neighbours, so a decoded pixel depends on others
# up to this far away.
CHROMA_REACH = 2
# Set in the identifier of an AC Huffman table.
AC_TABLE_FLAG = 0x10


class Header(NamedTuple):
    segments: list[tuple[int, bytes]]
    """Each marker and its body, up to and including the first scan's."""
    frame: bytes
    size_offset: int
    """Where the height and width are in the file."""
    scan_offset: int
    height: int
    width: int
    sequential: bool
    """Whether one scan holds the whole image, from top to bottom."""

    def bodies(self, marker: int) -> list[bytes]:
        return [body for found, body in self.segments if found == marker]

    @property
    def luma_sampling(self) -> tuple[int, int]:
        """The luma blocks across and down an MCU. A gray image has one, whatever it declares."""
        return divmod(self.frame[7], 16) if self.frame[5] > 1 else (1, 1)

    @property
    def mcu_components(self) -> list[int]:
        """The component index of each block in an MCU."""
        luma_x, luma_y = self.luma_sampling
        return [0] * (luma_x * luma_y) + list(range(1, self.frame[5]))


# Small images and frames often all start alike, and parsing costs as much as decoding them.
_last: tuple[bytes, Header | None] = (b"", None)


def read_header(data: bytes) -> Header | None:
    """Return None unless `data` is a complete 8-bit grey or YCbCr JPEG of a common sampling."""
    global _last
    start, header = _last
    if not (header and data.startswith(start)):
        if not (header := _parse(data)):
            return None
        _last = data[: header.scan_offset], header
    return header if data.rfind(b"\xff\xd9") >= header.scan_offset else None


def iter_segments(data: bytes, offset: int) -> Iterator[tuple[int, bytes, int]]:
    """Yield (marker, body, end offset) up to a scan header or the first unsupported segment."""
    marker = 0
    while marker != SCAN and offset + 4 <= len(data):
        prefix, marker, length = struct.unpack_from(">BBH", data, offset)
        end = offset + 2 + length
        if prefix != 0xFF or marker not in _KNOWN or length < 2 or end > len(data):
            return
        yield marker, data[offset + 4 : end], end
        offset = end


def encode_segment(marker: int, body: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def parse_huffman_tables(bodies: Iterable[bytes]) -> dict[int, bytes]:
    """Map each table identifier in the DHT `bodies` to its 16 code counts and its symbols."""
    tables = {}
    for body in bodies:
        while body:
            end = 17 + sum(body[1:17])
            tables[body[0]], body = body[1:end], body[end:]
    return tables


def _parse(data: bytes) -> Header | None:
    if data[:2] != b"\xff\xd8":
        return None
    segments: list[tuple[int, bytes]] = []
    frames = []
    at = 2
    for marker, body, end in iter_segments(data, at):
        segments.append((marker, body))
        if marker in _FRAMES:
            frames.append((marker, body, at + 5))
        at = end
    if len(frames) != 1 or segments[-1][0] != SCAN:
        return None
    kind, frame, size_offset = frames[0]
    if len(frame) not in (9, 15) or frame[0] != 8 or frame[5] != len(frame) // 3 - 2:
        return None
    height, width = struct.unpack_from(">HH", frame, 1)
    sequential = kind != PROGRESSIVE and segments[-1][1][:1] == frame[5:6]
    header = Header(segments, frame, size_offset, at, height, width, sequential)
    is_common = _has_common_colours(header) and not _draws_a_warning(header, kind)
    return header if height and width and is_common else None


def _draws_a_warning(header: Header, kind: int) -> bool:
    """Harmless slips, such as Samsung cameras' scan header, that the strict decoder refuses."""
    versions = {body[5:6] for body in header.bodies(JFIF) if body.startswith(b"JFIF\0")}
    # Each part of a colour profile has its own number, from 1, and the count of parts.
    parts = [tuple(body[12:14]) for body in header.bodies(ICC) if body.startswith(b"ICC_PROFILE")]
    return (
        not versions <= {b"\1"}
        or sorted(parts) != [(number + 1, len(parts)) for number in range(len(parts))]
        or (kind != PROGRESSIVE and not header.segments[-1][1].endswith(b"\0\x3f\0"))
    )


def _has_common_colours(header: Header) -> bool:
    names, samplings = header.frame[6::3], header.frame[7::3]
    if len(names) == 1:
        return True
    is_ycbcr = names != b"RGB" and all(body[11:12] == b"\1" for body in header.bodies(ADOBE))
    return is_ycbcr and samplings[0] in LUMA_SAMPLINGS and samplings[1:] == b"\x11\x11"
