"""Which sample stands at each position of an epoch, and what chance has in store for it.

Both are pure functions of (seed, epoch, position). So they do not depend on the backend, the
workers or the number of ranks, and a loader resumes from a single counter.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numba
import numpy as np

from .sampling.rng import RandomStreams, compute_epoch_key, hash_uint64

_SUBSET_EPOCH = -1
_SEED_MASK = (1 << 63) - 1


@dataclass(frozen=True, eq=False)
class Plan:
    population: int
    """Samples in the source."""
    samples: int
    """Positions in an epoch. Fewer than the population make a fixed random subset."""
    train: bool
    seed: int
    batch_size: int
    rank: int = 0
    world_size: int = 1
    drop_last: bool = False
    repeats: int = 1
    """Consecutive positions that hold one sample, each with its own crop and augmentation."""
    cumulative_weights: np.ndarray | None = None
    """Draw with replacement, by these weights over the subset, instead of shuffling."""

    @cached_property
    def _seed(self) -> int:
        return int(self.seed) & _SEED_MASK  # Numba takes it as an int64.

    def __len__(self) -> int:
        """This rank's batches in an epoch."""
        whole_batches = self.samples // (self.batch_size * self.world_size)
        has_tail = not self.drop_last and len(self.positions(whole_batches)) > 0
        return whole_batches + has_tail

    def positions(self, batch: int) -> range:
        """This rank's slice of a global batch."""
        start = batch * self.batch_size * self.world_size
        count = min(self.samples - start, self.batch_size * self.world_size)
        if self.train and count:
            # Ranks must take equal steps, so a tail shorter than the ranks wraps round.
            count = max(count, self.world_size)
        first, end = (-(-count * rank // self.world_size) for rank in (self.rank, self.rank + 1))
        return range(start + first, start + end)

    def indices(self, epoch: int, positions: range) -> np.ndarray:
        """The source's index of the sample at each position."""
        indices = np.arange(positions.start, positions.stop) % self.samples // self.repeats
        if self.cumulative_weights is not None:
            draws = _uniform(indices, self._seed, epoch) * self.cumulative_weights[-1]
            indices = self.cumulative_weights[:-1].searchsorted(draws, side="right")
        elif self.train:
            indices = _permute(indices, self.samples, self._seed, epoch)
        return self._in_source(indices)

    def balanced(self, labels: np.ndarray) -> "Plan":
        """This plan with every class equally likely."""
        _, classes, counts = np.unique(
            labels[self.subset()], return_inverse=True, return_counts=True
        )
        return replace(self, cumulative_weights=np.cumsum(1 / counts[classes]))

    def subset(self) -> np.ndarray:
        return self._in_source(np.arange(self.samples))

    def _in_source(self, members: np.ndarray) -> np.ndarray:
        if self.samples == self.population:
            return members
        return _permute(members, self.population, self._seed, _SUBSET_EPOCH)

    def create_streams(self, epoch: int, positions: range, stream: int = 0) -> RandomStreams:
        """Return the random stream of each position. Evaluation ignores `epoch`."""
        return RandomStreams.create(self._seed, positions, epoch * self.train, stream)


@numba.njit((numba.int64[::1], numba.int64, numba.int64), cache=True)
def _uniform(values: np.ndarray, seed: int, epoch: int) -> np.ndarray:
    out = np.empty(len(values))
    for i, value in enumerate(values):
        bits = hash_uint64(compute_epoch_key(seed, epoch) ^ hash_uint64(np.uint64(value)))
        out[i] = (bits >> np.uint64(11)) / 2.0**53
    return out


@numba.njit((numba.int64[::1], numba.int64, numba.int64, numba.int64), cache=True)
def _permute(values: np.ndarray, count: int, seed: int, epoch: int) -> np.ndarray:
    """Look `values` up in a random permutation of range(count) that is never stored.

    A Feistel network permutes the next power of four; it is repeated until it lands in range.
    """
    key = compute_epoch_key(seed, epoch)
    half = 4
    while 1 << 2 * half < count:
        half += 1
    mask = (1 << half) - 1
    out = np.empty_like(values)
    for i, value in enumerate(values):
        while True:
            left, right = value >> half, value & mask
            for round_ in range(8):
                noise = hash_uint64(key ^ np.uint64(round_ << 32 | right))
                left, right = right, left ^ np.int64(noise) & mask
            value = left << half | right
            if value < count:
                break
        out[i] = value
    return out
