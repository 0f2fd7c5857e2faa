"""Decodes the usual kind of PNG file, no further down or across than a rectangle reaches."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numba
import numpy as np
from isal import isal_zlib

_START = b"\x89PNG\r\n\x1a\n\0\0\0\x0dIHDR"
_FIRST_CHUNK = 8
# Width, height, bit depth, colour type; then the compression, filter and interlace methods.
_HEADER = struct.Struct(">IIBB3s")
# By colour type: grey, RGB, and each with alpha.
_CHANNELS = {0: 1, 2: 3, 4: 2, 6: 4}
_NONE, _SUB, _UP, _AVERAGE, _PAETH = range(5)
_BAND_BYTES = 96 << 10


class Png(NamedTuple):
    height: int
    width: int
    channels: int
    pieces: list[memoryview]
    """The compressed rows."""
    metadata: list[tuple[bytes, memoryview]]
    """The type and the body of each ancillary chunk."""

    def decode(self, out: np.ndarray) -> None:
        """Fill `out` with the top left corner, as RGB. Raise ValueError if the data is damaged."""
        stride, done, rest = 1 + self.width * self.channels, 0, b""
        inflate, pieces, piece = isal_zlib.decompressobj(), iter(self.pieces), memoryview(b"")
        while done < len(out):
            # A band at a time stays in the CPU's cache, and in memory that is reused.
            wanted = min(max(_BAND_BYTES // stride, 1), len(out) - done) * stride
            try:
                band = rest + inflate.decompress(piece, wanted - len(rest))
            except isal_zlib.error as error:  # type: ignore[misc]
                raise ValueError(f"it is damaged ({error})") from None
            if len(band) == wanted:
                piece = memoryview(inflate.unconsumed_tail)
            elif (following := next(pieces, None)) is None or inflate.eof:
                raise ValueError("it is truncated")
            else:
                piece = following
            rows = len(band) // stride
            lines = np.frombuffer(band, np.uint8, rows * stride).reshape(rows, stride)
            _unfilter(lines, self.channels, out.reshape(len(out), -1), done)
            done, rest = done + rows, band[rows * stride :]


def read_png(data: bytes) -> Png | None:
    """Return None unless `data` is a whole, still, 8-bit PNG with no palette or interlacing.

    Every checksum is checked, so damage below a crop is not overlooked.
    """
    if not data.startswith(_START) or len(data) < len(_START) + _HEADER.size:
        return None
    width, height, depth, color, methods = _HEADER.unpack_from(data, len(_START))
    if depth != 8 or color not in _CHANNELS or any(methods):
        return None
    pieces: list[memoryview] = []
    metadata: list[tuple[bytes, memoryview]] = []
    for kind, body, checksum in iter_chunks(data):
        if kind == b"acTL" or isal_zlib.crc32(body, isal_zlib.crc32(kind)).to_bytes(4) != checksum:
            break
        if kind == b"IDAT" and len(body) <= _BAND_BYTES:
            pieces.append(body)
        elif kind == b"IDAT":
            pieces += (body[i : i + _BAND_BYTES] for i in range(0, len(body), _BAND_BYTES))
        elif kind == b"IEND":
            return Png(height, width, _CHANNELS[color], pieces, metadata)
        elif kind != b"IHDR":
            metadata.append((kind, body))
    return None


def iter_chunks(data: bytes) -> Iterator[tuple[bytes, memoryview, bytes]]:
    """Yield the type, body and stored checksum of each chunk, up to IEND or an invalid type."""
    view, offset, kind = memoryview(data), _FIRST_CHUNK, b""
    while kind != b"IEND" and (kind := data[offset + 4 : offset + 8]).isalpha():
        end = offset + 8 + int.from_bytes(data[offset : offset + 4])
        yield kind, view[offset + 8 : end], data[end : end + 4]
        offset = end + 4


@numba.njit(inline="always")
def _predict(kind: int, left: int, above: int, corner: int) -> int:
    if kind == _PAETH:
        # The standard's choice of the nearest neighbour, with a shorter chain of dependencies.
        threshold = 3 * corner - above - left
        low, high = min(left, above), max(left, above)
        nearest = low if high <= threshold else corner
        return high if threshold <= low else nearest
    if kind == _AVERAGE:
        return (left + above) >> 1
    return left if kind == _SUB else above if kind == _UP else 0


@numba.njit
def _unfilter_row(
    kind: int, line: np.ndarray, channels: int, above: np.ndarray, row: np.ndarray
) -> None:
    """Alpha is skipped, since no colour depends on it. Unsigned indices need no wrapping."""
    one, two, three = np.uint64(1), np.uint64(2), np.uint64(3)
    at, gap = np.uint64(0), np.uint64(channels > 2)
    red = green = blue = corner_red = corner_green = corner_blue = 0
    for x in range(np.uint64(0), np.uint64(len(row)), three):
        r, g, b = int(above[x]), int(above[x + one]), int(above[x + two])
        red = line[at] + _predict(kind, red, r, corner_red) & 255
        green = line[at + gap] + _predict(kind, green, g, corner_green) & 255
        blue = line[at + two * gap] + _predict(kind, blue, b, corner_blue) & 255
        row[x], row[x + one], row[x + two] = red, green, blue
        corner_red, corner_green, corner_blue = r, g, b
        at += np.uint64(channels)


@numba.njit(
    (
        numba.types.Array(numba.uint8, 2, "C", readonly=True),
        numba.int64,
        numba.uint8[:, ::1],
        numba.int64,
    ),
    cache=True,
)
def _unfilter(lines: np.ndarray, channels: int, out: np.ndarray, top: int) -> None:
    """Each line is a filter's number and its residues, and becomes a row of `out` from `top`."""
    if top + len(lines) > len(out) or out.shape[1] // 3 * channels >= lines.shape[1]:
        raise ValueError("it decodes to another size than it declares")
    for y in range(top, top + len(lines)):
        kind, above = lines[y - top, 0], out[y - 1] if y else np.zeros_like(out[0])
        if kind > _PAETH:
            raise ValueError("it is damaged (a row has an unknown filter)")
        _unfilter_row(kind, lines[y - top, 1:], channels, above, out[y])
