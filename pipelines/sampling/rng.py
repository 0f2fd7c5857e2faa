"""A counter-based generator with one independent stream per sample.

It is SplitMix64: the k-th value of a stream is a hash of its key and k. A sample's values therefore
do not depend on the batch that it is in, nor on whether NumPy or compiled code consumes them.
"""

from random import Random
from typing import Self

import numba
import numpy as np
from numpy.typing import ArrayLike

COUNTERS = numba.uint64[::1]
"""The Numba type of `RandomStreams.counters`."""
_INCREMENT = np.uint64(0x9E3779B97F4A7C15)


@numba.njit(inline="always")
def hash_uint64(value: np.uint64) -> np.uint64:
    """Return SplitMix64's next output for the state `value`."""
    value += _INCREMENT
    value = (value ^ value >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ value >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return value ^ value >> np.uint64(31)


@numba.njit(inline="always")
def compute_epoch_key(seed: int, epoch: int) -> np.uint64:
    return hash_uint64(hash_uint64(np.uint64(seed)) ^ np.uint64(epoch))


@numba.njit(cache=True)
def sample_unit(counters: np.ndarray, row: int) -> float:
    """Advance the stream of `row`, and return a uniform value in [0, 1)."""
    bits = hash_uint64(counters[row])
    counters[row] += _INCREMENT
    return (bits >> np.uint64(11)) / 2.0**53  # type: ignore[return-value]


@numba.njit(cache=True)
def sample_integer(counters: np.ndarray, row: int, limit: int) -> int:
    """Advance the stream of `row`, and return a uniform integer in [0, limit)."""
    return int(sample_unit(counters, row) * limit)


@numba.njit((COUNTERS,), cache=True)
def _sample_units(counters: np.ndarray) -> np.ndarray:
    values = np.empty(len(counters))
    for row in range(len(counters)):
        values[row] = sample_unit(counters, row)
    return values


@numba.njit((numba.int64,) * 5, cache=True)
def _create_counters(seed: int, epoch: int, stream: int, start: int, count: int) -> np.ndarray:
    key = hash_uint64(compute_epoch_key(seed, epoch) ^ np.uint64(stream))
    counters = np.empty(count, np.uint64)
    for row in range(count):
        counters[row] = hash_uint64(key ^ hash_uint64(np.uint64(start + row)))
    return counters


class RandomStreams:
    """Each method advances every stream, and returns one value per stream.

    Compiled samplers take `counters`, and advance single streams with `sample_unit`.
    """

    __slots__ = ("counters",)

    def __init__(self, counters: np.ndarray) -> None:
        self.counters = counters

    @classmethod
    def create(cls, seed: int, positions: range, epoch: int = 0, stream: int = 0) -> Self:
        """`stream` separates consumers that sample for the same positions."""
        return cls(_create_counters(seed, epoch, stream, positions.start, len(positions)))

    def __len__(self) -> int:
        return len(self.counters)

    def select_row(self, row: int) -> "RandomStreams":
        """Return a view of one stream: sampling from it advances this object's stream too."""
        return RandomStreams(self.counters[row : row + 1])

    def select_rows(self, rows: np.ndarray) -> "RandomStreams":
        """Return a copy of some streams."""
        return RandomStreams(self.counters[rows])

    def copy(self) -> "RandomStreams":
        return RandomStreams(self.counters.copy())

    def random(self) -> np.ndarray:
        return _sample_units(self.counters)

    def uniform(self, low: ArrayLike, high: ArrayLike) -> np.ndarray:
        return low + np.subtract(high, low) * self.random()

    def integers(self, limit: ArrayLike) -> np.ndarray:
        """Return uniform integers in [0, limit)."""
        return (self.random() * limit).astype(np.int64)

    def normal(self) -> np.ndarray:
        """Return standard normal values, by the Box-Muller transform."""
        return np.sqrt(-2 * np.log1p(-self.random())) * np.cos(2 * np.pi * self.random())


class ScalarRandom(Random):
    """One row of `RandomStreams`, for samplers whose control flow depends on each annotation."""

    def __init__(self, streams: RandomStreams, row: int = 0) -> None:
        self._counters, self._row = streams.counters, row

    def random(self) -> float:
        return sample_unit(self._counters, self._row)
