"""Times endless streams of batches, in turn."""

import itertools
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from tqdm import tqdm

from .affinity import list_process_tree, restrict_cores
from .work import Batches


@dataclass
class Contender(Iterator[torch.Tensor]):
    """Batches, with the parameters of their timing."""

    batches: Batches
    workers: int = 1
    prefetch_count: int = 0
    """Batches that it can hold ready, if more than two per worker."""
    core_count: int | None = None
    """The process tree is restricted to this many cores during its turns."""
    tuning: dict[str, Any] | None = None
    """The result of a search over its settings."""

    def __next__(self) -> torch.Tensor:
        return next(self.batches)

    def measure_rate(self, seconds: float) -> float:
        with restrict_cores(self.core_count):
            return steady_rate(self.batches, self.workers, seconds, self.prefetch_count)


def endless(loader: Iterable[tuple[torch.Tensor, ...]]) -> Batches:
    """A loader's inputs, epoch after epoch."""
    return (batch[0] for _ in itertools.count() for batch in loader)


def interleaved_rates(
    contenders: Mapping[str, Batches], workers: int, rounds: int, seconds: float
) -> dict[str, list[float]]:
    """Samples per second in each round. `workers` applies to streams that are no `Contender`."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    turns = [name for _ in range(rounds) for name in contenders]
    for name in tqdm(turns, desc="timing", leave=False, disable=None):
        wait_until_idle()
        batches = contenders[name]
        contender = batches if isinstance(batches, Contender) else Contender(batches, workers)
        rates[name].append(contender.measure_rate(seconds))
    return rates


def steady_rate(batches: Batches, workers: int, seconds: float, prefetch_count: int = 0) -> float:
    # DataLoader's workers finish their batches together, so only whole cycles of them are timed.
    cycle = max(workers, 1)
    # Batches that were prefetched during the other contenders' turns must not count.
    warmup_count = max(2 * cycle + 2, prefetch_count + 1)
    consume(batches, math.ceil(warmup_count / cycle), seconds / 8, cycle)
    return consume(batches, 1, seconds, cycle)


def consume(batches: Batches, cycles: int, seconds: float = 0, cycle: int = 1) -> float:
    """The rate over whole cycles of batches: at least so many, and for at least so long."""
    start, samples = time.perf_counter(), 0
    while cycles > 0 or time.perf_counter() - start < seconds:
        for _ in range(cycle):
            batch = next(batches)
            samples += len(batch)
        cycles -= 1
    if batch.is_cuda:
        torch.cuda.synchronize()
    return samples / (time.perf_counter() - start)


def wait_until_idle() -> None:
    """Let the last contender fill its queue, so that it takes no time from the next."""
    processes = list_process_tree()

    def busy_seconds() -> float:
        total = 0.0
        for process in processes:
            with suppress(psutil.NoSuchProcess):  # torch.compile's workers exit when idle.
                total += sum(process.cpu_times()[:2])
        return total

    for _ in range(200):
        before = busy_seconds()
        time.sleep(0.1)
        if busy_seconds() - before < 0.03:
            return
