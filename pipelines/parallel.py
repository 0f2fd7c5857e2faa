"""Runs a function over a source's samples in forked processes."""

import atexit
import multiprocessing
import os
import threading
import traceback
from collections.abc import Callable, Generator
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from queue import SimpleQueue
from typing import Any, TypeVar

import numpy as np

from .errors import SAMPLE_ERRORS, DataError, SourceChangedError, bad_sample
from .processes import become_worker
from .sources.base import Source

Result = TypeVar("Result")

_PENDING_CHUNKS_PER_WORKER = 4
_CONTEXT = multiprocessing.get_context("fork")


def map_samples(
    source: Source, work: Callable[[int], Result], indices: np.ndarray, workers: int, chunk: int
) -> Generator[tuple[int, Result | DataError], None, None]:
    """Yield each index with its result or its error, in order, with a bounded number in memory."""
    chunks = [indices[start : start + chunk] for start in range(0, len(indices), chunk)]
    pool = _Pool(source, work, chunks)
    try:
        pool.start_workers(min(workers, len(chunks)))
        for number, chunk_indices in enumerate(chunks):
            yield from zip(chunk_indices.tolist(), pool.get_outcomes(number), strict=True)
    finally:
        pool.close()


class _Pool:
    """Each worker has its own result pipe, so its death is an EOF even within a message.

    `ProcessPoolExecutor` shares one pipe, and waits forever for the rest of such a message.
    """

    def __init__(
        self, source: Source, work: Callable[[int], Any], chunks: list[np.ndarray]
    ) -> None:
        self._source, self._work, self._chunks = source, work, chunks
        self._tasks = _CONTEXT.SimpleQueue()
        self._submitted_count = 0
        self._workers: dict[Connection, tuple[BaseProcess, Any]] = {}
        """By result pipe: the process, and the shared index of its current sample."""
        self._messages: SimpleQueue[tuple[int, list] | Exception] = SimpleQueue()
        self._outcomes: dict[int, list] = {}
        # A thread, so that workers do not block on their pipes while the consumer writes.
        self._receiver = threading.Thread(target=self._receive_messages, daemon=True)

    def start_workers(self, count: int) -> None:
        atexit.register(self.close)  # multiprocessing's own handler would join them forever.
        for _ in range(count):
            reader, writer = _CONTEXT.Pipe(duplex=False)
            current_index = _CONTEXT.RawValue("q", self._chunks[0].item(0))
            process = _CONTEXT.Process(
                target=self._run_worker, args=(os.getpid(), writer, current_index)
            )
            with writer:
                process.start()
            self._workers[reader] = process, current_index
        if count:
            self._receiver.start()

    def get_outcomes(self, number: int) -> list:
        limit = min(number + _PENDING_CHUNKS_PER_WORKER * len(self._workers), len(self._chunks))
        while self._submitted_count < limit:
            self._tasks.put(self._submitted_count)
            self._submitted_count += 1
        while number not in self._outcomes:
            if isinstance(message := self._messages.get(), Exception):
                raise message
            self._outcomes[message[0]] = message[1]
        return self._outcomes.pop(number)

    def close(self) -> None:
        atexit.unregister(self.close)
        for process, _ in self._workers.values():
            process.kill()  # Workers ignore SIGTERM.
        if self._receiver.is_alive():
            self._receiver.join()
        for reader, (process, _) in self._workers.items():
            process.join()
            reader.close()
        self._tasks.close()

    def _receive_messages(self) -> None:
        readers: list[Any] = list(self._workers)
        try:
            while True:
                reader: Any
                for reader in wait(readers):
                    try:
                        self._messages.put(reader.recv())
                    except (EOFError, OSError):
                        sample = self._source.describe(self._workers[reader][1].value)
                        raise DataError(
                            f"a worker died near {sample}, perhaps for lack of memory. "
                            "Run the command again to continue"
                        ) from None
        except Exception as error:
            self._messages.put(error)

    def _run_worker(self, parent: int, writer: Connection, current_index: Any) -> None:
        become_worker(parent)
        while True:
            number = self._tasks.get()
            try:
                writer.send((number, self._process_chunk(number, current_index)))
            except Exception as error:
                error.add_note(traceback.format_exc())  # Pickling drops the traceback.
                writer.send(error)

    def _process_chunk(self, number: int, current_index: Any) -> list:
        indices, outcomes = self._chunks[number].tolist(), []
        self._source.advise(indices)
        for index in indices:
            current_index.value = index
            try:
                outcomes.append(self._work(index))
            except SourceChangedError:
                raise
            except SAMPLE_ERRORS as error:
                outcomes.append(bad_sample(self._source.describe(index), error))
        return outcomes
