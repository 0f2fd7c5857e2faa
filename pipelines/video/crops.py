"""The crops of the video literature. One view serves all the frames of a clip."""

from dataclasses import dataclass
from typing import Literal

import numba
import numpy as np

from ..crops import (
    LENGTH,
    MIRRORED,
    OFFSET,
    RESIZED,
    SIZE,
    SIZES,
    START,
    Size,
    sample_shifted_crops,
)
from ..errors import DataError
from ..sampling.rng import COUNTERS, RandomStreams, sample_integer

# In quarters of the distance that a crop can move, down and across.
_OFFSETS = np.array([(y, x) for y in range(5) for x in range(5) if (y + x) % 2 == 0])
_CORNERS = np.array([(0, 0), (0, 0), (0, 1), (1, 0), (1, 1)])
"""Indexed by crop number. Crop 0 stays in the center."""


@numba.njit((SIZES, SIZE, numba.float64[::1], COUNTERS), cache=True)
def _sample_multi_scale_crops(
    source_sizes: np.ndarray, size: Size, scales: np.ndarray, counters: np.ndarray
) -> np.ndarray:
    crops = np.zeros((len(source_sizes), 2, 5), np.int64)
    for row, source_size in enumerate(source_sizes):
        # Pairs of equal or adjacent scales, in order: (0, 0), (0, 1), (1, 0), (1, 1), (1, 2), ...
        pair = sample_integer(counters, row, 3 * len(scales) - 2)
        scale_indices = (pair + 1) // 3, pair // 3 + (pair % 3 == 1)
        offsets = _OFFSETS[sample_integer(counters, row, len(_OFFSETS))]
        for axis in range(2):
            side = max(int(source_size.min() * scales[scale_indices[axis]]), 1)
            length = min(size[axis] if abs(side - size[axis]) < 3 else side, source_size[axis])
            crops[row, axis, START] = (source_size[axis] - length) // 4 * offsets[axis]
            crops[row, axis, LENGTH], crops[row, axis, RESIZED] = length, size[axis]
    return crops


@dataclass(frozen=True)
class MultiScaleCrop:
    """TSN's crop: a height and a width of neighbouring scales, at one of 13 places."""

    scales: tuple[float, ...] = (1.0, 0.875, 0.75, 0.66)
    kind: Literal["multi_scale"] = "multi_scale"

    def __post_init__(self) -> None:
        if not (self.scales and all(0 < scale <= 1 for scale in self.scales)):
            raise DataError(f"scales must be within (0, 1], not {self.scales}")

    def sample_crops(self, source_sizes: np.ndarray, size: Size, rng: RandomStreams) -> np.ndarray:
        scales = np.array(self.scales, np.float64)
        return _sample_multi_scale_crops(source_sizes, size, scales, rng.counters)


@dataclass(frozen=True)
class ShortSideJitter:
    """Resize the short side to a random length, then crop at random."""

    sides: tuple[int, int] = (256, 320)
    kind: Literal["short_side"] = "short_side"

    def __post_init__(self) -> None:
        if not 0 < self.sides[0] <= self.sides[1]:
            raise DataError(f"sides must be a rising, positive range, not {self.sides}")

    def sample_crops(self, source_sizes: np.ndarray, size: Size, rng: RandomStreams) -> np.ndarray:
        sides = self.sides[0], self.sides[1]
        return sample_shifted_crops(source_sizes, size, sides, 0, rng.counters)


def spread_crops(crops: np.ndarray, size: Size, numbers: np.ndarray, crop_count: int) -> None:
    """Move center crops, in place, to the positions that their `numbers` select.

    3 crops lie along the long side, 5 add the corners to the center, and 10 add their mirrors.
    """
    limits, positions = crops[..., RESIZED] - size, numbers[:, None] % 5
    if crop_count > 3:
        is_moved, offsets = positions > 0, limits * _CORNERS[numbers % 5]
    else:
        is_long_axis = np.arange(2) == (limits[:, 1:] >= limits[:, :1])
        is_moved, offsets = (positions > 0) & is_long_axis, limits * (positions == 2)
    crops[..., OFFSET] = np.where(is_moved, offsets, crops[..., OFFSET])
    crops[:, 1, MIRRORED] ^= numbers >= 5
