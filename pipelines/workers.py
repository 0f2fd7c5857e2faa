"""Forked processes that take small jobs from one queue.

Processes, because a training step is Python-heavy and would starve threads of the GIL. The
consumer runs no thread for them either: it writes a batch's jobs, and reads what is done.
"""

import itertools
import json
import os
import select
import signal
import struct
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import numpy as np

from . import storage
from .errors import DataError
from .processes import become_worker
from .ring import shared_array

# A pipe delivers writes of up to PIPE_BUF bytes whole, so jobs and reports need no lock.
_JOB = struct.Struct("6q")
MAX_JOBS_A_BATCH = 64
_MAX_TEXT = (select.PIPE_BUF - 64) // 12  # JSON spends up to 12 bytes on a character.
_IDLE = -1
_POLL_SECONDS = 0.25
# On slow storage. One is too few, since a small job is done sooner than a read returns.
_JOBS_AHEAD = 2


class Job(NamedTuple):
    slot: int
    epoch: int
    first_position: int
    first_row: int
    rows: int
    spare: bool = False
    """Whether it is for the backend's `spare`."""

    @property
    def positions(self) -> range:
        return range(self.first_position, self.first_position + self.rows)


class Report(NamedTuple):
    slot: int
    rows_done: int = 0
    row: int = 0
    """The row that `text` is about. A long text comes in several reports."""
    text: str = ""
    skipped: int | None = None
    """The sample that was skipped because of `text`. Without one, the text is an error."""


class Progress:
    """A worker's line to the consumer."""

    def __init__(self, status: np.ndarray, send: Callable[[Report], Any]) -> None:
        self._status, self.send = status, send

    def start(self, index: int) -> None:
        """Say which sample is in hand, so that a crash or a hang can be blamed on it."""
        self._status[:] = index, time.monotonic()


class Work(Protocol):
    prefetches: bool
    """Whether `expect` starts any reads, so that a worker gains from taking jobs early."""

    def expect(self, job: Job, progress: Progress) -> None:
        """Start the job's reads."""

    def do(self, job: Job, progress: Progress) -> None: ...


class InlineWorker:
    """Does each job in the consumer's own process, for debugging."""

    def __init__(self, work: Work) -> None:
        self._work = work
        self._jobs: list[Job] = []

    def submit(self, jobs: list[Job]) -> None:
        self._jobs += jobs

    def collect(self, wait: bool) -> list[Report]:
        reports: list[Report] = []
        if wait:
            job = self._jobs.pop(0)
            progress = Progress(np.zeros(2), reports.append)
            try:
                self._work.expect(job, progress)
                self._work.do(job, progress)
            except DataError as error:
                reports.append(Report(job.slot, row=job.first_row, text=str(error)))
            except BaseException:
                self._jobs.insert(0, job)
                raise
            finally:
                storage.forget()
            reports.append(Report(job.slot, job.rows))
        return reports

    def close(self) -> None:
        self._jobs.clear()


class Workers:
    def __init__(
        self, count: int, work: Work, describe: Callable[[int], str], timeout: float, niceness: int
    ) -> None:
        self._describe, self._timeout = describe, timeout
        self._status = shared_array((count, 2), np.float64)
        self._status[:, 0] = _IDLE
        self._unread, self._next_check = b"", time.monotonic() + 1
        jobs_out, self._jobs_in = os.pipe()
        os.set_blocking(jobs_out, False)
        self._reports_out, reports_in = os.pipe()
        self._pids: list[int] = []
        parent = os.getpid()
        descriptors = (jobs_out, self._jobs_in, self._reports_out, reports_in)
        self.close = weakref.finalize(self, _stop, parent, self._pids, descriptors)
        for status in self._status:
            if pid := os.fork():
                self._pids.append(pid)
                continue
            try:
                os.nice(niceness)
                become_worker(parent)
                _serve(jobs_out, reports_in, work, status)
            finally:
                os._exit(1)
        self._poller = select.poll()
        self._poller.register(self._reports_out, select.POLLIN)

    def submit(self, jobs: list[Job]) -> None:
        os.write(self._jobs_in, b"".join(_JOB.pack(*job) for job in jobs))

    def collect(self, wait: bool) -> list[Report]:
        # Counted in polls, not by the clock, so that a suspended job does not look stuck.
        for polls in itertools.count(1):
            if time.monotonic() >= self._next_check:
                self._check_alive()
            if self._poller.poll(1000 * _POLL_SECONDS if wait else 0):
                break
            if not wait:
                return []
            if polls * _POLL_SECONDS > self._timeout:
                index, _ = min(self._status.tolist(), key=lambda s: (s[0] == _IDLE, s[1]))
                raise DataError(
                    f"a loader worker was stuck for {self._timeout:g} s{self._on(index)}"
                )
        *lines, self._unread = (self._unread + os.read(self._reports_out, 1 << 16)).split(b"\n")
        return [Report(*json.loads(line)) for line in lines]

    def _check_alive(self) -> None:
        self._next_check = time.monotonic() + 1
        for pid, (index, _) in zip(self._pids, self._status.tolist(), strict=True):
            if ended := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                killed = ended.si_code != os.CLD_EXITED
                cause = signal.Signals(ended.si_status).name if killed else "it exited"
                raise DataError(f"a loader worker died ({cause}){self._on(index)}")

    def _on(self, index: float) -> str:
        return "" if index == _IDLE else f" while reading {self._describe(int(index))}"


def _serve(jobs: int, reports: int, work: Work, status: np.ndarray) -> None:
    def send(report: Report) -> None:
        pieces = [report.text[at : at + _MAX_TEXT] for at in range(0, len(report.text), _MAX_TEXT)]
        for piece in pieces or [""]:
            os.write(reports, json.dumps(report._replace(text=piece)).encode() + b"\n")

    def attempt(action: Callable[[Job, Progress], None], job: Job) -> bool:
        try:
            action(job, progress)
            return True
        except DataError as error:
            text = str(error)
        except Exception:
            text = f"a loader worker failed:\n{traceback.format_exc()}"
        send(Report(job.slot, row=job.first_row, text=text))
        return False

    progress, poller = Progress(status, send), select.poll()
    poller.register(jobs, select.POLLIN)
    held: deque[tuple[Job, bool]] = deque()
    while True:
        # With slow storage, the next jobs' reads are in flight while this one is decoded.
        with suppress(BlockingIOError):
            while len(held) < 1 + _JOBS_AHEAD * (work.prefetches and storage.is_slow()):
                job = Job(*_JOB.unpack(os.read(jobs, _JOB.size)))
                held.append((job, attempt(work.expect, job)))
        if not held:
            poller.poll()
            continue
        job, is_ready = held.popleft()
        if is_ready:
            attempt(work.do, job)
        status[0] = _IDLE
        send(Report(job.slot, job.rows))


def _stop(parent: int, pids: list[int], descriptors: tuple[int, ...]) -> None:
    if os.getpid() != parent:
        return
    for pid in pids:
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    for descriptor in descriptors:
        os.close(descriptor)
