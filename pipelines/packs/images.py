"""Image records, and the packs that hold one for each sample."""

import struct
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from isal.isal_zlib import crc32

from ..jpeg.splice import TiledJpeg, Tiling
from ..pictures import Picture, TiledPicture, open_picture
from ..sources.base import ImageSource
from .image_headers import AS_IS, TILED_HEADER, TILED_V1, TILED_V2
from .reader import Pack

_AS_IS = bytes([AS_IS])
# For one record, struct is faster than NumPy.
_TILED_HEADER = struct.Struct(
    "<" + "".join(TILED_HEADER[name].char for name in TILED_HEADER.names or ())
)


def as_is_record(file: bytes) -> bytes:
    return _AS_IS + file


def tiled_record(jpeg: TiledJpeg, orientation: int) -> bytes:
    header = _TILED_HEADER.pack(TILED_V2, orientation, *jpeg.tiling)
    return b"".join((header, jpeg.lengths.data, _compute_row_checksums(jpeg), jpeg.data.data))


def upgrade_record(record: bytes) -> bytes:
    """Return an image record in the current format, with the same JPEG bytes."""
    picture = None if record[:1] == _AS_IS else record_picture(record)
    if not isinstance(picture, TiledPicture):
        return record
    return tiled_record(picture.jpeg, picture.orientation)


def _count_rows(tiling: Tiling) -> int:
    return -(-tiling.height // tiling.tile_height)


def _compute_row_checksums(jpeg: TiledJpeg) -> bytes:
    """Running values, so that one CRC-32 verifies any run of consecutive tile rows."""
    row_sizes = jpeg.lengths.reshape(_count_rows(jpeg.tiling), -1).sum(1)
    data, checksums = jpeg.data.data, [0]
    for start, stop in pairwise(np.cumsum([jpeg.tiling.scan_offset, *row_sizes.tolist()]).tolist()):
        checksums.append(crc32(data[start:stop], checksums[-1]))
    return np.array(checksums[1:], "<u4").tobytes()


def record_picture(record: bytes) -> Picture:
    if record[:1] == _AS_IS:
        return open_picture(record[1:])
    if len(record) < _TILED_HEADER.size or record[0] not in (TILED_V1, TILED_V2):
        raise ValueError("its record is damaged")
    kind, orientation, *fields = _TILED_HEADER.unpack_from(record)
    tiling = Tiling(*fields)
    if not (tiling.tile_height and tiling.tile_width and 1 <= orientation <= 8):
        raise ValueError("its record is damaged")
    lengths = np.frombuffer(record, np.uint16, tiling.tiles, _TILED_HEADER.size)
    checksum_bytes = 4 * _count_rows(tiling) if kind == TILED_V2 else 0
    data = np.frombuffer(record, np.uint8, -1, _TILED_HEADER.size + lengths.nbytes + checksum_bytes)
    return TiledPicture(TiledJpeg(tiling, lengths, data), orientation)


def record_file(record: bytes) -> bytes:
    """The record's image as an ordinary file, with its orientation."""
    picture = None if record[:1] == _AS_IS else record_picture(record)
    if not isinstance(picture, TiledPicture):
        return record[1:]
    jpeg = picture.jpeg.data.tobytes()
    if picture.orientation == 1:
        return jpeg
    exif = b"Exif\0\0MM\0*" + struct.pack(">IHHHIH6x", 8, 1, 0x112, 3, 1, picture.orientation)
    return jpeg[:2] + struct.pack(">HH", 0xFFE1, len(exif) + 2) + exif + jpeg[2:]


class ImagePack(Pack, ImageSource):
    kind = "images"

    def picture(self, index: int) -> Picture:
        return record_picture(self.record(index))

    def read(self, index: int) -> bytes:
        return record_file(self.record(index))

    def advise(self, indices: Sequence[int]) -> None:
        for index in indices:
            self.advise_records(index, (0,))
