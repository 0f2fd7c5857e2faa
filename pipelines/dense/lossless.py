"""Exact pixels in tiles that inflate on their own, since a PNG must be decoded from its top."""

import struct
import zlib
from itertools import product

import numba
import numpy as np
from isal import isal_zlib

from ..pictures import Picture, Region, Scratch

LOSSLESS = b"L"
_TILE = 128
_HEADER = struct.Struct("<cII")


def lossless_record(pixels: np.ndarray) -> bytes:
    """Each tile holds its rows' differences from the rows above, deflated."""
    height, width, _ = pixels.shape
    tiles = []
    for top, left in product(range(0, height, _TILE), range(0, width, _TILE)):
        tile = pixels[top : top + _TILE, left : left + _TILE]
        differences = np.diff(tile, axis=0, prepend=np.uint8(0))
        # In a photo's differences, searching for repeats gains little and slows both directions.
        deflate = zlib.compressobj(strategy=zlib.Z_RLE)
        tiles.append(deflate.compress(differences.tobytes()) + deflate.flush())
    bounds = np.cumsum([0, *map(len, tiles)]).astype("<u4")
    return b"".join((_HEADER.pack(LOSSLESS, height, width), bounds.tobytes(), *tiles))


class LosslessPicture(Picture):
    def __init__(self, record: bytes) -> None:
        if len(record) < _HEADER.size:
            raise ValueError("its record is damaged")
        super().__init__(*_HEADER.unpack_from(record)[1:])
        self._across = -(-self.width // _TILE)
        count = self._across * -(-self.height // _TILE)
        self._bounds = np.frombuffer(record, "<u4", count + 1, _HEADER.size)
        self._tiles = memoryview(record)[_HEADER.size + self._bounds.nbytes :]

    def decode(self, top: int, left: int, bottom: int, right: int, scratch: Scratch) -> Region:
        top, left = top - top % _TILE, left - left % _TILE
        bottom = min(bottom + -bottom % _TILE, self.height)
        right = min(right + -right % _TILE, self.width)
        pixels = scratch.pixels(bottom - top, right - left)
        for y, x in product(range(top, bottom, _TILE), range(left, right, _TILE)):
            shape = (min(_TILE, bottom - y), 3 * min(_TILE, right - x))
            differences = self._inflate(y // _TILE * self._across + x // _TILE, shape)
            _add_up(differences, pixels.reshape(len(pixels), -1), y - top, 3 * (x - left))
        return Region(pixels, top, left)

    def _inflate(self, tile: int, shape: tuple[int, int]) -> np.ndarray:
        start, stop = self._bounds[tile : tile + 2].tolist()
        inflate, size = isal_zlib.decompressobj(), shape[0] * shape[1]
        try:
            data = inflate.decompress(self._tiles[start:stop], size + 1)
        except isal_zlib.error:  # type: ignore[misc]
            data = b""
        if len(data) != size or not inflate.eof:
            raise ValueError("its record is damaged")
        return np.frombuffer(data, np.uint8).reshape(shape)


@numba.njit(
    (
        numba.types.Array(numba.uint8, 2, "C", readonly=True),
        numba.uint8[:, ::1],
        *[numba.int64] * 2,
    ),
    cache=True,
)
def _add_up(differences: np.ndarray, out: np.ndarray, top: int, left: int) -> None:
    sums = np.zeros(differences.shape[1], np.uint8)
    for y, row in enumerate(differences):
        line = out[top + y, left : left + len(sums)]
        for x in range(len(sums)):
            sums[x] += row[x]
            line[x] = sums[x]
