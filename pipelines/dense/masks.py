"""Segmentation masks as runs of one label, which are cropped and resized without being expanded."""

import struct
from collections.abc import Callable
from typing import NamedTuple, Self

import numba
import numpy as np
from PIL import Image

from ..bit_depth import get_max_sample
from ..crops import Axis, Size, View, whole
from ..pictures import get_orientation, opened_image
from ..render import COLUMNS_REVERSED, ROWS_REVERSED

IGNORE = 255
_HEADER = struct.Struct("<II")


class Mask(NamedTuple):
    size: Size
    ends: np.ndarray
    """Where each run stops, in pixels counted row by row."""
    labels: np.ndarray

    @classmethod
    def of(cls, pixels: np.ndarray, relabel: Callable[[np.ndarray], np.ndarray] = np.copy) -> Self:
        flat = pixels.ravel()
        ends = np.append(np.flatnonzero(flat[1:] != flat[:-1]) + 1, flat.size)
        labels = relabel(flat[ends - 1])
        last = np.append(labels[1:] != labels[:-1], True)  # Several values may share a label.
        size = (pixels.shape[0], pixels.shape[1])
        return cls(size, ends[last].astype("<u4"), labels[last].astype(np.uint8))

    @classmethod
    def from_record(cls, record: bytes) -> Self:
        runs, rest = divmod(len(record) - _HEADER.size, 5)
        if runs > 0 and not rest:
            height, width = _HEADER.unpack_from(record)
            ends = np.frombuffer(record, "<u4", runs, _HEADER.size)
            if ends[-1] == height * width > 0:
                return cls((height, width), ends, np.frombuffer(record[-runs:], np.uint8))
        raise ValueError("its mask's record is damaged")

    def record(self) -> bytes:
        return _HEADER.pack(*self.size) + self.ends.tobytes() + self.labels.tobytes()

    def pixels(self, size: Size | None = None) -> np.ndarray:
        """The whole mask, at its own size or at another."""
        out = np.empty(size or self.size, np.uint8)
        self.render(whole(self.size, size or self.size), out)
        return out

    def render(self, view: View, out: np.ndarray) -> np.ndarray:
        """Fill `out` with the nearest labels, pad it with IGNORE, and count each label in it."""
        rows, row_range = _nearest(view.rows, self.size[0], out.shape[0])
        columns, column_range = _nearest(view.columns, self.size[1], out.shape[1])
        if (len(rows), len(columns)) != out.shape:
            out.fill(IGNORE)
        mirrored = view.columns.mirrored
        first_column = out.shape[1] - column_range.stop if mirrored else column_range.start
        place = (row_range.start, first_column, mirrored)
        return _paint(self.ends, self.labels, rows * self.size[1], columns, out, *place)


def decode_mask(file: bytes) -> np.ndarray:
    """The upright values of a mask's file: its grey levels, or its indices into a palette."""
    with opened_image(file) as image:
        if image.format in ("JPEG", "MPO") or "jpeg" in str(image.info.get("compression")):
            raise ValueError("it is a JPEG, whose compression blurs the labels. Save it as a PNG")
        orientation = get_orientation(image, file)
        values = _read_samples(image, get_max_sample(image, file))
    values = values.T if orientation > 4 else values
    values = values[::-1] if orientation in ROWS_REVERSED else values
    return values[:, ::-1] if orientation in COLUMNS_REVERSED else values


def _read_samples(image: Image.Image, max_sample: int) -> np.ndarray:
    """The stored samples, without the scaling that Pillow applies for display."""
    values = np.asarray(image)
    if image.mode in ("RGB", "RGBA") and (values[..., 1:3] != values[..., :1]).any():
        raise ValueError("it has colours. Save the class numbers as grey levels or palette indices")
    if values.dtype.kind == "f":
        raise ValueError("it has floating-point values. Save it with 8 or 16 bits")
    if values.ndim == 3 and max_sample > 255:
        raise ValueError("it has several channels of over 8 bits. Save it with one channel")
    values = values[..., 0] if values.ndim == 3 else values
    if image.mode == "1":
        return values.astype(np.uint8)
    scaled_max = 65535 if (image.mode, image.format) == ("I", "PPM") else 255
    is_scaled = image.mode != "P" and max_sample < scaled_max
    return np.rint(values * (max_sample / scaled_max)).astype(np.uint16) if is_scaled else values


def _nearest(axis: Axis, extent: int, size: int) -> tuple[np.ndarray, range]:
    """The source pixel under each output's centre, and the outputs that have one, unmirrored."""
    inside = range(max(-axis.offset, 0), min(axis.resized - axis.offset, size))
    centres = 2 * (np.arange(inside.start, inside.stop) + axis.offset) + 1
    sources = axis.start + centres * axis.length // (2 * axis.resized)
    return sources.clip(0, extent - 1), inside  # `_paint` checks no bounds.


@numba.njit(
    (
        numba.types.Array(numba.uint32, 1, "C", readonly=True),
        numba.types.Array(numba.uint8, 1, "C", readonly=True),
        *[numba.int64[::1]] * 2,
        numba.uint8[:, ::1],
        *[numba.int64] * 2,
        numba.boolean,
    ),
    cache=True,
)
def _paint(
    ends: np.ndarray,
    labels: np.ndarray,
    row_starts: np.ndarray,
    columns: np.ndarray,
    out: np.ndarray,
    top: int,
    left: int,
    mirrored: bool,
) -> np.ndarray:
    counts, width = np.zeros(256, np.int64), len(columns)
    for row, start in enumerate(row_starts):
        line = out[top + row, left : left + width]
        run, x = np.searchsorted(ends, start, side="right"), 0
        while x < width:
            if ends[run] > start + columns[x]:
                stop = np.searchsorted(columns, ends[run] - start)
                if mirrored:
                    line[width - stop : width - x] = labels[run]
                else:
                    line[x:stop] = labels[run]
                counts[labels[run]] += stop - x
                x = stop
            run += 1
    return counts
