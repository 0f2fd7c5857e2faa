"""Finds a peer's fastest settings by coordinate descent."""

import logging
import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..timing import Contender, consume
from ..work import Unavailable, Work, summarize_error

log = logging.getLogger(__name__)

Settings = dict[str, Any]
Candidate = dict[str, Any]
"""`settings`, and either `rate` or `error`."""
Dimensions = Sequence[tuple[str, Sequence[Any]]]
"""Names of settings with their values, in the order of the search. A name may recur."""
StartPeer = Callable[[Work, Settings], Contender]

_CANDIDATE_SECONDS = 0.6
_CANDIDATE_TIMEOUT = 30


def start_fastest(
    start_peer: StartPeer, work: Work, initial: Sequence[Settings], dimensions: Dimensions
) -> Contender:
    """The peer at its fastest settings, with the results of the search as its `tuning`."""
    with closing(IsolatedCall(partial(_measure_rate, start_peer, work))) as measure_rate:
        candidates = search_settings(measure_rate, initial, dimensions)
    best = _find_fastest(candidates)
    if "error" in best:
        raise Unavailable(f"all {len(candidates)} candidates failed; the first: {best['error']}")
    tuning = {"settings": best["settings"], "candidates": candidates}
    return replace(start_peer(work, best["settings"]), tuning=tuning)


def search_settings(
    measure_rate: Callable[[Settings], float], initial: Sequence[Settings], dimensions: Dimensions
) -> list[Candidate]:
    """Measures `initial`, then varies one setting of the fastest candidate at a time."""
    candidates: list[Candidate] = []

    def evaluate_once(settings: Settings) -> None:
        if any(candidate["settings"] == settings for candidate in candidates):
            return
        try:
            candidates.append({"settings": settings, "rate": measure_rate(settings)})
        except Exception as error:
            log.warning("Candidate %s failed: %s", settings, error)
            candidates.append({"settings": settings, "error": summarize_error(error)})
        log.info("%s", candidates[-1])

    for settings in initial:
        evaluate_once(settings)
    for name, values in dimensions:
        best_settings = _find_fastest(candidates)["settings"]
        for value in values:
            evaluate_once(best_settings | {name: value})
    return candidates


def _find_fastest(candidates: Sequence[Candidate]) -> Candidate:
    return max(candidates, key=lambda candidate: candidate.get("rate", 0))


def _measure_rate(start_peer: StartPeer, work: Work, settings: Settings) -> float:
    if work.device.type == "cuda":
        torch.cuda.set_device(work.device)
    contender = start_peer(work, settings)
    consume(contender, 1, _CANDIDATE_SECONDS / 2)  # Builds the pipeline and grows its buffers.
    return contender.measure_rate(_CANDIDATE_SECONDS)


class IsolatedCall:
    """Calls a function in a subprocess, so that a native crash or a hang fails only that call.

    The subprocess is reused until a call fails, because its imports take seconds.
    """

    def __init__(self, function: Callable[[Any], Any], timeout: float = _CANDIDATE_TIMEOUT) -> None:
        self._function, self._timeout = function, timeout
        self._executor: ProcessPoolExecutor | None = None
        self._pid: int | None = None

    def __call__(self, argument: Any) -> Any:
        try:
            if self._executor is None:
                # A forked child cannot use CUDA once its parent has.
                self._executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
                self._pid = self._executor.submit(_get_pid, self._function).result()
            return self._executor.submit(self._function, argument).result(self._timeout)
        except BaseException as error:
            if isinstance(error, BrokenProcessPool):
                self._pid = None
            self.close()  # A CUDA error invalidates the context for later calls.
            if isinstance(error, TimeoutError):
                raise TimeoutError(f"no result after {self._timeout:g} s") from None
            raise

    def close(self) -> None:
        if self._pid:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
        if self._executor:
            self._executor.shutdown()
        self._executor = self._pid = None


def _get_pid(function: Callable[[Any], Any]) -> int:
    """Unpickling `function` imports its modules, which must not count toward the timeout."""
    return os.getpid()
