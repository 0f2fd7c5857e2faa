"""Reads from storage, with enough reads in flight to hide its latency.

A hint to the kernel is the cheapest way. But on a network disk even opening a file waits, and some
ignore hints. So when calls wait one after another, threads do the advised reads for a while.
"""

import math
import os
import resource
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from queue import SimpleQueue
from typing import TypeVar

import numpy as np

from .errors import SAMPLE_ERRORS
from .pinned_file import PinnedFile
from .range_reads import MIN_BLOCKED_SECONDS, read_until_slow

T = TypeVar("T")
File = str | int | PinnedFile
"""A path, a descriptor that stays open, or a file that must not change."""
_Span = tuple[File, int, int]
_Reply = SimpleQueue[bytes | None]

MAX_FILE_BYTES = 1 << 30
WHOLE = -1
_SLOW_CALL_SECONDS, _STAYS_SLOW_SECONDS = 1e-3, 2.0
_WAITS_BEFORE_THREADS, _THREADS = 3, 64
# Together these bound the memory of reads that wait to be taken. Larger ones are only hinted at.
_MAX_PENDING, _MAX_PENDING_BYTES = 512, 2 << 20
_WARM_BYTES = 8 << 20
_OPEN_FLAGS = os.O_RDONLY | os.O_NONBLOCK  # Opening a named pipe would block.


class _Reads:
    """This process's. A fork starts afresh, since it inherits no threads."""

    def __init__(self) -> None:
        self.requests: SimpleQueue[tuple[Callable, _Span, _Reply]] = SimpleQueue()
        self.threads = 0
        self.pending: dict[_Span, _Reply | None] = {}
        """The advised reads. None stands for one that no thread has been given."""
        self.hinted_until = self.slow_until = self.threaded_until = self.seconds = 0.0
        self.waits_in_a_row = 0


def _start_afresh() -> None:
    global _reads
    _reads = _Reads()


_reads = _Reads()
os.register_at_fork(after_in_child=_start_afresh)


def is_slow() -> bool:
    """Whether a call has had to wait of late, so that reads should be advised earlier."""
    return time.monotonic() < _reads.slow_until


def seconds_spent() -> float:
    """How long this process has stood in calls to storage."""
    return _reads.seconds


def read(file: File, offset: int = 0, size: int = WHOLE) -> bytes:
    if pending := _reads.pending.pop((file, offset, size), None):
        start = time.monotonic()
        data = pending.get()
        _reads.seconds += time.monotonic() - start
        if data is not None:
            return data
    return _watched(_read, file, offset, size)


def read_ranges(file: int | PinnedFile, ranges: np.ndarray, buffer: np.ndarray) -> np.ndarray:
    """Read many ranges of a file into the uint8 `buffer`, and return the CRC-32 of each.

    A row of the C-contiguous int64 `ranges` is a file offset, a size, an offset in `buffer` and
    the CRC-32 to continue from. The result is -1 for a failed or short read, and for a range
    outside `buffer`.
    """
    return _opened(lambda descriptor, *_: _read_ranges(descriptor, ranges, buffer), file, 0, 0)


def _read_ranges(descriptor: int, ranges: np.ndarray, buffer: np.ndarray) -> np.ndarray:
    start = time.monotonic()
    checksums = np.empty(len(ranges), np.int64)
    read_count, was_slow = 0, False
    if start >= _reads.threaded_until:
        read_count, was_slow = read_until_slow(
            descriptor, ranges, buffer, checksums, _SLOW_CALL_SECONDS, _WAITS_BEFORE_THREADS
        )
    if was_slow:
        _reads.slow_until = time.monotonic() + _STAYS_SLOW_SECONDS
    if read_count < len(ranges):
        if was_slow:
            _reads.threaded_until = _reads.slow_until
        _read_ranges_in_threads(descriptor, ranges[read_count:], buffer, checksums[read_count:])
    _reads.seconds += time.monotonic() - start
    return checksums


def advise(file: File, offset: int = 0, size: int = WHOLE) -> None:
    """Start fetching what `read` will soon be asked for. Errors are left for it to report."""
    if (span := (file, offset, size)) in _reads.pending:
        return
    if len(_reads.pending) >= _MAX_PENDING:
        del _reads.pending[next(iter(_reads.pending))]
    if (now := time.monotonic()) < _reads.threaded_until:
        _start(span)
        return
    _reads.pending[span] = None
    if now < _reads.hinted_until:
        with suppress(*SAMPLE_ERRORS):
            _watched(_hint, *span)


def warm(file: str) -> None:
    """Bring the start of a file into the page cache, for a library that does its own reading."""
    if is_slow():
        _submit(_read, (file, 0, _WARM_BYTES))
    else:
        with suppress(OSError):
            _watched(_read, file, 0, 1)


def forget() -> None:
    """Drop what was advised and not read. It may be out of date by the time it is asked for."""
    _reads.pending.clear()


def check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES:,} bytes")


def _watched(call: Callable[[int, int, int], T], file: File, offset: int, size: int) -> T:
    start, sleeps = time.monotonic(), _sleeps()
    result = _opened(call, file, offset, size)
    end = time.monotonic()
    _reads.seconds += end - start
    # A call can also take long because another process had the core.
    has_blocked = end - start > MIN_BLOCKED_SECONDS and _sleeps() > sleeps
    if has_blocked:
        _enable_hints(end)
    waited = has_blocked and end - start > _SLOW_CALL_SECONDS
    _reads.waits_in_a_row = _reads.waits_in_a_row + 1 if waited else 0
    if waited:
        _reads.slow_until = end + _STAYS_SLOW_SECONDS
    if _reads.waits_in_a_row >= _WAITS_BEFORE_THREADS:
        _reads.threaded_until = _reads.slow_until
        for span in [span for span, pending in _reads.pending.items() if not pending]:
            _start(span)
    return result


def _enable_hints(now: float) -> None:
    """Hints for cached data only cost time, so they are sent only after a call has blocked."""
    were_disabled = now >= _reads.hinted_until
    _reads.hinted_until = now + _STAYS_SLOW_SECONDS
    if were_disabled:
        for span in [span for span, reply in _reads.pending.items() if not reply]:
            with suppress(*SAMPLE_ERRORS):
                _watched(_hint, *span)


def _read_ranges_in_threads(
    descriptor: int, ranges: np.ndarray, buffer: np.ndarray, checksums: np.ndarray
) -> None:
    def read_slice(descriptor: int, start: int, stop: int) -> bytes:
        read_until_slow(descriptor, ranges[start:stop], buffer, checksums[start:stop], math.inf, 1)
        return b""

    bounds = np.linspace(0, len(ranges), min(len(ranges), _THREADS) + 1, dtype=int).tolist()
    spans = [(descriptor, start, stop) for start, stop in pairwise(bounds)]
    replies = [_submit(read_slice, span) for span in spans]
    for span, reply in zip(spans, replies, strict=True):
        if reply.get() is None:
            read_slice(*span)  # Raises the thread's exception in the caller.


def _start(span: _Span) -> None:
    _reads.pending[span] = _submit(_read_if_small, span)


def _submit(call: Callable[[int, int, int], bytes | None], span: _Span) -> _Reply:
    """Bare queues, since an executor's futures cost more than the read of a small record."""
    if _reads.threads < _THREADS:
        _reads.threads += 1
        threading.Thread(target=_serve, args=(_reads.requests,), daemon=True).start()
    _reads.requests.put((call, span, reply := _Reply()))
    return reply


def _serve(requests: SimpleQueue) -> None:
    while True:
        call, span, reply = requests.get()
        try:
            reply.put(_opened(call, *span))
        except Exception:
            reply.put(None)  # The reader tries for itself, and so meets the error.
        del reply


def _sleeps() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def _opened(call: Callable[[int, int, int], T], file: File, offset: int, size: int) -> T:
    pinned_file, handle = (file, file.handle) if isinstance(file, PinnedFile) else (None, file)
    descriptor = handle if isinstance(handle, int) else _open_path(handle, pinned_file)
    try:
        result = call(descriptor, offset, size)
        if pinned_file:
            pinned_file.validate_unchanged(descriptor)
        return result
    finally:
        if descriptor is not handle:
            os.close(descriptor)


def _open_path(path: str, pinned_file: PinnedFile | None) -> int:
    try:
        return os.open(path, _OPEN_FLAGS)
    except FileNotFoundError:
        if pinned_file:
            pinned_file.validate_unchanged()
        raise


def _read(descriptor: int, offset: int, size: int) -> bytes:
    size = _length(descriptor, size)
    check_size(size)
    return os.pread(descriptor, size, offset)


def _read_if_small(descriptor: int, offset: int, size: int) -> bytes | None:
    if (size := _length(descriptor, size)) <= _MAX_PENDING_BYTES:
        return os.pread(descriptor, size, offset)
    with suppress(OSError):
        _hint(descriptor, offset, size)
    return None


def _hint(descriptor: int, offset: int, size: int) -> None:
    if size:  # To the kernel, 0 stands for the rest of the file.
        os.posix_fadvise(descriptor, offset, max(size, 0), os.POSIX_FADV_WILLNEED)


def _length(descriptor: int, size: int) -> int:
    return os.fstat(descriptor).st_size if size == WHOLE else size
