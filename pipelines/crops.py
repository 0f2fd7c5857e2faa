"""Crop geometry, computed once, in whole pixels, for every backend."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numba
import numpy as np
from numba.extending import register_jitable

from .errors import DataError
from .sampling.rng import COUNTERS, RandomStreams, sample_integer, sample_unit

Size = tuple[int, int]
"""Height and width."""

START, LENGTH, RESIZED, OFFSET, MIRRORED = range(5)
"""A batch of crops is an N×2×5 int64 array: the fields of an `Axis`, for rows and for columns."""

SIZES, SIZE = numba.int64[:, ::1], numba.types.UniTuple(numba.int64, 2)
"""The Numba types of an N×2 array of sizes, and of one `Size`."""
_RANGE = numba.types.UniTuple(numba.float64, 2)


class Axis(NamedTuple):
    """Take `length` pixels from `start`, resize them to `resized`, and read from `offset`.

    Outputs that fall outside the resized pixels are black.
    """

    start: int
    length: int
    resized: int
    offset: int = 0
    mirrored: bool = False

    def mirror(self) -> "Axis":
        return Axis(*self[:4], not self.mirrored)

    def from_far_end(self, extent: int, size: int) -> "Axis":
        """The same output of `size`, from a source of `extent` pixels that is stored reversed."""
        start, offset = extent - self.start - self.length, self.resized - self.offset - size
        return Axis(start, self.length, self.resized, offset, not self.mirrored)


class View(NamedTuple):
    """How an upright picture becomes a sample."""

    rows: Axis
    columns: Axis

    @classmethod
    def from_array(cls, crop: np.ndarray) -> "View":
        rows, columns = crop.tolist()
        return cls(Axis(*rows), Axis(*columns))

    def flip(self) -> "View":
        return View(self.rows, self.columns.mirror())


class Crop(Protocol):
    def sample_crops(self, source_sizes: np.ndarray, size: Size, rng: RandomStreams) -> np.ndarray:
        """Return one crop per row of `source_sizes`, which holds upright heights and widths."""


@numba.njit(cache=True)
def sample_box(
    counters: np.ndarray,
    row: int,
    height: int,
    width: int,
    areas: tuple[float, float],
    ratios: tuple[float, float],
) -> tuple[int, int, int, int]:
    """Return top, left, height and width; zeros if ten samples of area and ratio do not fit."""
    for _ in range(10):
        area = height * width * (areas[0] + (areas[1] - areas[0]) * sample_unit(counters, row))
        ratio = ratios[0] * (ratios[1] / ratios[0]) ** sample_unit(counters, row)
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            top = sample_integer(counters, row, height - rows + 1)
            return top, sample_integer(counters, row, width - columns + 1), rows, columns
    return 0, 0, 0, 0


def whole(source: Size, resized: Size, top: int = 0, left: int = 0) -> View:
    """The whole source, resized, and read from (top, left)."""
    return View(Axis(0, source[0], resized[0], top), Axis(0, source[1], resized[1], left))


@register_jitable
def covering(source: Size, least: Size) -> Size:
    """The smallest size of the source's shape that covers `least`, rounded as torchvision does."""
    height, width = source
    if least[0] * width >= least[1] * height:
        return least[0], least[0] * width // height
    return least[1] * height // width, least[1]


@register_jitable
def _set_axis(axis: np.ndarray, start: int, length: int, resized: int, offset: int) -> None:
    axis[START], axis[LENGTH], axis[RESIZED], axis[OFFSET] = start, length, resized, offset


@numba.njit((SIZES, SIZE, _RANGE, _RANGE, COUNTERS), cache=True)
def _sample_resized_crops(
    source_sizes: np.ndarray,
    size: Size,
    areas: tuple[float, float],
    ratios: tuple[float, float],
    counters: np.ndarray,
) -> np.ndarray:
    crops = np.zeros((len(source_sizes), 2, 5), np.int64)
    for row, (height, width) in enumerate(source_sizes):
        top, left, rows, columns = sample_box(counters, row, height, width, areas, ratios)
        if not rows:
            rows = max(min(height, round(width / ratios[0])), 1)
            columns = max(min(width, round(height * ratios[1])), 1)
            top, left = (height - rows) // 2, (width - columns) // 2
        _set_axis(crops[row, 0], top, rows, size[0], 0)
        _set_axis(crops[row, 1], left, columns, size[1], 0)
    return crops


@numba.njit((SIZES, SIZE, SIZE, numba.int64, COUNTERS), cache=True)
def sample_shifted_crops(
    source_sizes: np.ndarray, size: Size, sides: tuple[int, int], padding: int, counters: np.ndarray
) -> np.ndarray:
    """Resize to cover `size` and a side sampled from `sides`, pad, and crop at a random offset."""
    crops = np.zeros((len(source_sizes), 2, 5), np.int64)
    for row, (height, width) in enumerate(source_sizes):
        side = sides[0] + sample_integer(counters, row, sides[1] - sides[0] + 1)
        resized = covering((height, width), (max(side, size[0]), max(side, size[1])))
        for axis in range(2):
            offset = sample_integer(counters, row, resized[axis] - size[axis] + 2 * padding + 1)
            _set_axis(crops[row, axis], 0, source_sizes[row, axis], resized[axis], offset - padding)
    return crops


@numba.njit((SIZES, SIZE, numba.float64), cache=True)
def _create_center_crops(source_sizes: np.ndarray, size: Size, fraction: float) -> np.ndarray:
    crops = np.zeros((len(source_sizes), 2, 5), np.int64)
    for row, (height, width) in enumerate(source_sizes):
        resized = covering((height, width), (round(size[0] / fraction), round(size[1] / fraction)))
        for axis in range(2):
            offset = round((resized[axis] - size[axis]) / 2)
            _set_axis(crops[row, axis], 0, source_sizes[row, axis], resized[axis], offset)
    return crops


@numba.njit((numba.int64[:, :, ::1], COUNTERS), cache=True)
def flip_at_random(crops: np.ndarray, counters: np.ndarray) -> None:
    for row in range(len(crops)):
        crops[row, 1, MIRRORED] ^= sample_unit(counters, row) < 0.5


@dataclass(frozen=True)
class RandomResizedCrop:
    """A window of random area and aspect ratio, drawn as torchvision draws it."""

    area: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    kind: Literal["random_resized"] = "random_resized"

    def __post_init__(self) -> None:
        if not 0 < self.area[0] <= self.area[1] <= 1:
            raise DataError(f"area must be a rising range within (0, 1], not {self.area}")
        if not 0 < self.ratio[0] <= self.ratio[1]:
            raise DataError(f"ratio must be a rising, positive range, not {self.ratio}")

    def sample_crops(self, source_sizes: np.ndarray, size: Size, rng: RandomStreams) -> np.ndarray:
        areas = float(self.area[0]), float(self.area[1])
        ratios = float(self.ratio[0]), float(self.ratio[1])
        return _sample_resized_crops(source_sizes, size, areas, ratios, rng.counters)


@dataclass(frozen=True)
class PadCrop:
    """Resize to cover the output, pad with black, and crop at random: the CIFAR recipe."""

    padding: int = 4
    kind: Literal["pad"] = "pad"

    def __post_init__(self) -> None:
        if self.padding < 0:
            raise DataError(f"padding must not be negative, but is {self.padding}")

    def sample_crops(self, source_sizes: np.ndarray, size: Size, rng: RandomStreams) -> np.ndarray:
        return sample_shifted_crops(source_sizes, size, (0, 0), self.padding, rng.counters)


@dataclass(frozen=True)
class CenterCrop:
    """Resize so that the output is `fraction` of the short side, then take the centre."""

    fraction: float = 0.875
    kind: Literal["center"] = "center"

    def __post_init__(self) -> None:
        if not 0 < self.fraction <= 1:
            raise DataError(f"fraction must be within (0, 1], not {self.fraction}")

    def sample_crops(self, source_sizes: np.ndarray, size: Size, rng: RandomStreams) -> np.ndarray:
        return _create_center_crops(source_sizes, size, self.fraction)
