"""Batches in memory that forked workers fill and the consumer reads without a copy."""

import math
import mmap
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

# Batches that later stages and the caller may hold before the ring starts to hand out copies.
LENDABLE_SLOTS = 4


def shared_array(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Zeros shared with later forks. Being anonymous, they need no room in /dev/shm."""
    count = math.prod(shape)
    memory = mmap.mmap(-1, max(count * np.dtype(dtype).itemsize, 1))
    return np.frombuffer(memory, dtype, count).reshape(shape)


def lease(array: np.ndarray, on_return: Callable[[Any], None], token: Any) -> np.ndarray:
    """The array's memory. Once no array or tensor refers to it, `on_return` gets the token."""
    # Through a memoryview, so that NumPy makes views refer to this array, not to the one behind it.
    owner = np.frombuffer(array.data, array.dtype)
    weakref.finalize(owner, on_return, token)
    return owner.reshape(array.shape)


def narrowed(rows: np.ndarray, row_bytes: int) -> np.ndarray:
    """As many rows, of fewer bytes, packed at the start of the same memory."""
    return rows.reshape(-1)[: len(rows) * row_bytes].reshape(len(rows), row_bytes)


class Ring:
    def __init__(self, depth: int, batch_size: int, row_bytes: int, staging_bytes: int = 0) -> None:
        """`depth` slots can always be reserved, whatever the caller holds on to."""
        slots = depth + LENDABLE_SLOTS
        self.rows = shared_array((slots, batch_size, row_bytes), np.uint8)
        self.staging = shared_array((slots, staging_bytes), np.uint8)
        self._free = deque(range(slots))
        self._lent: set[int] = set()

    def reserve(self) -> int:
        return self._free.pop()  # The most recently used, so that spare slots stay untouched.

    def release(self, slot: int) -> None:
        self._free.append(slot)
        self._lent.discard(slot)

    def lend(self, slot: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """A slot's rows and staging buffer. It is reused once nothing refers to the rows."""
        rows, staging = self.rows[slot, :count], self.staging[slot]
        if len(self._lent) >= LENDABLE_SLOTS:
            rows, staging = rows.copy(), staging.copy()
            self.release(slot)
            return rows, staging
        self._lent.add(slot)
        return lease(rows, self.release, slot), staging
