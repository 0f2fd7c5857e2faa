"""Times a recipe's loaders under other conditions.

evaluation: the first pass over data.val, and the passes after it, which are cached.
storage: an epoch of data.train from a cold page cache, with a delay added to every read.
scaling: the cpu backend on one core, and on all of them as one rank and as several.
"""

import argparse
import json
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

from headrace.engine.config import Config, load_config
from headrace.engine.data import Labels
from headrace.engine.distributed import World, choose_device
from headrace.pipelines.device import HOST
from headrace.pipelines.loader import Loader
from headrace.pipelines.resources import usable_cores
from headrace.tools import arguments, cli

from .machine import hardware
from .timing import consume, endless, steady_rate

Report = dict[str, Any]
DELAY_SECONDS = 0.005
_RANKS = 4


def evaluation(config: Config, rounds: int, seconds: float) -> Report:
    world, passes = World(choose_device(config.run.device)), []
    for _ in range(rounds):
        with config.data.eval_loader(config.data.source("val"), world, Labels()) as loader:
            passes.append([_epoch_rate(loader) for _ in range(3)])
    first, second, third = map(median, zip(*passes, strict=True))
    return {"first": first, "second": second, "third": third, "speedup": second / first}


def storage(config: Config, rounds: int, seconds: float) -> Report:
    def epoch_rate(slow: bool) -> float:
        with _uncached(config, World(HOST)) as loader, ExitStack() as stack:
            if slow:
                _empty_page_cache(loader.source.path)
                stack.enter_context(_slow_storage())
            return _epoch_rate(loader, seconds)

    turns = [(epoch_rate(slow=True), epoch_rate(slow=False)) for _ in range(rounds)]
    slow, warm = map(median, zip(*turns, strict=True))
    return {"warm": warm, "cold_and_slow": slow, "kept": slow / warm}


def scaling(config: Config, rounds: int, seconds: float) -> Report:
    cores = usable_cores()
    ranks = min(_RANKS, cores)
    layouts = {"one_core": (1, 1), "one_rank": (1, cores), "ranks": (ranks, cores // ranks)}
    turns = [
        [_rate_of_ranks(config, *each, seconds) for each in layouts.values()] for _ in range(rounds)
    ]
    rates = dict(zip(layouts, map(median, zip(*turns, strict=True)), strict=True))
    speedups = {
        f"{name}_speedup": rates[name] / rates["one_core"] for name in ("one_rank", "ranks")
    }
    return {"rank_count": ranks} | rates | speedups


def _epoch_rate(loader: Loader, at_least_seconds: float = 0) -> float:
    """With the start of the workers."""
    return consume(endless(loader), len(loader), at_least_seconds)


def _uncached(config: Config, world: World, **changes: Any) -> Loader:
    data = config.data.model_copy(update={"cache": False, "backend": "cpu", **changes})
    return data.train_loader(world, Labels(), config.run.seed, normalize=False)


def _empty_page_cache(source: Path) -> None:
    for file in (source if source.is_dir() else source.parent).rglob("*"):
        if file.is_file():
            with file.open("rb") as opened:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def _slow_storage() -> Iterator[None]:
    """Opening and reading each wait, and hints do nothing, in workers that are forked meanwhile."""

    def delayed(call: Callable) -> Callable:
        def after_a_wait(*arguments: Any) -> Any:
            time.sleep(DELAY_SECONDS)
            return call(*arguments)

        return after_a_wait

    opening, reading = delayed(os.open), delayed(os.pread)
    with patch.multiple(os, open=opening, pread=reading, posix_fadvise=lambda *_: None):
        yield


def _rate_of_ranks(config: Config, ranks: int, workers: int, seconds: float) -> float:
    context = multiprocessing.get_context("fork")
    together, rates = context.Barrier(ranks), context.Array("d", ranks)

    def rank(number: int) -> None:
        if ranks * workers == 1:
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        share = {"workers": workers, "batch_size": config.data.batch_size * ranks}
        with _uncached(config, World(HOST, number, ranks), **share) as loader:
            batches = endless(loader)
            next(batches)
            together.wait(60)
            rates[number] = steady_rate(batches, 1, seconds)
            consume(batches, 1, seconds / 4)  # Leaving early would give the others its cores.

    processes = [context.Process(target=rank, args=(number,)) for number in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        raise ChildProcessError("a rank failed")
    return sum(rates[:])


CHECKS = {check.__name__: check for check in (evaluation, storage, scaling)}


def command(options: argparse.Namespace) -> None:
    config = load_config(options.config, options.overrides)
    report = CHECKS[options.check](config, options.rounds, options.seconds)
    print(json.dumps(report | {"hardware": hardware(HOST)}, indent=2))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("check", choices=CHECKS)
    arguments.add_recipe(parser)
    arguments.add_timing(parser)
    cli.run(parser, command, argv)


if __name__ == "__main__":
    main()
