"""The compiled loop of `storage.read_ranges`: `pread` and CRC-32, without the GIL."""

import ctypes
import os
import resource
import time

import llvmlite.binding
import numba
import numpy as np
from isal import isal_zlib
from numba import int32, int64, uint32
from numba.types import Array, ExternalFunction  # type: ignore[attr-defined]

# Numba caches a function that calls a named symbol, but not one that calls a ctypes pointer.
llvmlite.binding.add_symbol(
    "crc32_gzip_refl",
    ctypes.cast(ctypes.CDLL(isal_zlib.__file__).crc32_gzip_refl, ctypes.c_void_p).value,
)
_crc32 = ExternalFunction("crc32_gzip_refl", uint32(uint32, int64, int64))
_pread = ExternalFunction("pread", int64(int32, int64, int64, int64))
_posix_fadvise = ExternalFunction("posix_fadvise", int32(int32, int64, int64, int32))
_clock_gettime = ExternalFunction("clock_gettime", int32(int32, int64))
_getrusage = ExternalFunction("getrusage", int32(int32, int64))

_CLOCK, _RUSAGE_THREAD = time.CLOCK_MONOTONIC, resource.RUSAGE_THREAD
_WILLNEED = os.POSIX_FADV_WILLNEED
# `struct rusage` on 64-bit Linux, as an array of int64.
_RUSAGE_LENGTH, _VOLUNTARY_SWITCHES_INDEX = 18, 16
# A faster read did not wait for a device, so it needs no `getrusage` call.
MIN_BLOCKED_SECONDS = 50e-6
# errno is not available here, so every failure is retried, for the sake of EINTR.
_MAX_FAILURES = 3


@numba.njit(inline="always")
def _get_time(scratch: np.ndarray) -> float:
    _clock_gettime(_CLOCK, scratch.ctypes.data)
    return scratch[0] + scratch[1] * 1e-9


@numba.njit(inline="always")
def _count_context_switches(scratch: np.ndarray) -> int:
    _getrusage(_RUSAGE_THREAD, scratch.ctypes.data)
    return scratch[_VOLUNTARY_SWITCHES_INDEX]


@numba.njit(inline="always")
def _read_range(descriptor: int, row: np.ndarray, buffer: np.ndarray) -> int:
    offset, size, destination, initial_checksum = row[0], row[1], row[2], row[3]
    if size == 0:
        return initial_checksum
    if size < 0 or destination < 0 or destination > len(buffer) - size:
        return -1
    address = int64(buffer.ctypes.data) + destination
    read_size = failure_count = 0
    while read_size < size:
        count = _pread(descriptor, address + read_size, size - read_size, offset + read_size)
        if count > 0:
            read_size += count
        elif count == 0 or (failure_count := failure_count + 1) == _MAX_FAILURES:
            return -1
    return int64(_crc32(initial_checksum, address, size))


@numba.njit(
    (
        int32,
        Array(int64, 2, "C", readonly=True),
        numba.uint8[::1],
        int64[::1],
        numba.float64,
        int64,
    ),
    nogil=True,
    cache=True,
)
def read_until_slow(
    descriptor: int,
    ranges: np.ndarray,
    buffer: np.ndarray,
    checksums: np.ndarray,
    slow_seconds: float,
    max_slow_reads: int,
) -> tuple[int, bool]:
    """Read `ranges` in order, until `max_slow_reads` in a row each block for `slow_seconds`.

    The first read that blocks starts the kernel's readahead for all later ranges. Return the
    number of ranges read, and whether any read was slow. Blocking is measured here because a
    caller would also count its wait for the GIL.
    """
    if ranges.shape[1] != 4 or len(checksums) != len(ranges):
        raise ValueError("ranges must have shape (N, 4), and checksums shape (N,)")
    scratch = np.empty(_RUSAGE_LENGTH, np.int64)
    switch_count = _count_context_switches(scratch)
    is_hinted = any_slow = False
    slow_count = 0
    for index in range(len(ranges)):
        start = _get_time(scratch)
        checksums[index] = _read_range(descriptor, ranges[index], buffer)
        seconds = _get_time(scratch) - start
        has_blocked = False
        if seconds > MIN_BLOCKED_SECONDS:
            previous_count, switch_count = switch_count, _count_context_switches(scratch)
            has_blocked = switch_count > previous_count
        if has_blocked and not is_hinted:
            is_hinted = True
            for row in ranges[index + 1 :]:
                if 0 < row[1] <= len(buffer):
                    _posix_fadvise(descriptor, row[0], row[1], _WILLNEED)
        slow_count = slow_count + 1 if has_blocked and seconds > slow_seconds else 0
        any_slow |= slow_count > 0
        if slow_count == max_slow_reads:
            return index + 1, True
    return len(ranges), any_slow
