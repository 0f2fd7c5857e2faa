"""Times the triton backend in one process, so that imports and compilation are paid once.

Prints the whole report after each case, so that a crash loses only the cases that follow.
"""

import argparse
import json
import logging
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

from headrace.pipelines import ImageLoader, VideoLoader
from headrace.pipelines.augment import RandAugment, RandomErasing
from headrace.pipelines.loader import Loader
from headrace.tools import arguments, cli

from ..affinity import select_cpus
from ..kernel_times import measure_kernel_ms
from ..timing import Contender, consume, endless
from ..work import summarize_error

log = logging.getLogger(__name__)

Result = dict[str, Any]
_CLIP_FRAME_COUNT = 8


def measure_loader(
    open_loader: Callable[[], Loader], core_count: int | None, rounds: int, seconds: float
) -> Result:
    start = time.perf_counter()
    with open_loader() as loader:
        contender = Contender(endless(loader), loader.workers, core_count=core_count)
        consume(contender, 1)
        first_batch_seconds = time.perf_counter() - start
        consume(contender, len(loader))  # Maps the pack's pages, and fills any cache.
        rates = [contender.measure_rate(seconds) for _ in range(rounds)]
        return {
            "rate": median(rates),
            "rounds": rates,
            "batch_size": loader.batch_size,
            "workers": loader.workers,
            "core_count": core_count and len(select_cpus(core_count)),
            "cached": loader.caches,
            "decode_counts": dict(loader.decode_counts),
            "first_batch_seconds": first_batch_seconds,
        }


def profile_loader(open_loader: Callable[[], Loader]) -> Result:
    with open_loader() as loader:
        batches = endless(loader)
        consume(batches, min(len(loader), 8))
        return {"kernel_ms": measure_kernel_ms(batches), "batch_size": loader.batch_size}


def list_cases(options: argparse.Namespace) -> dict[str, Callable[[], Result]]:
    common = {
        "size": options.size,
        "backend": "triton",
        "workers": options.workers,
        "normalize": False,
        "cache": False,
        "device": options.device,
    }
    images = partial(ImageLoader, options.photo_pack, options.batch_size, **common)
    augmented = partial(images, augment=[RandAugment(), RandomErasing()])
    clip_count = max(options.batch_size // _CLIP_FRAME_COUNT, 1)
    clips = partial(VideoLoader, options.video_pack, clip_count, frames=_CLIP_FRAME_COUNT, **common)
    measure = partial(
        measure_loader, core_count=options.cores, rounds=options.rounds, seconds=options.seconds
    )
    return {
        "train": partial(measure, images),
        "cpu_backend": partial(
            measure, partial(images, backend="cpu", workers=None), core_count=None
        ),
        "cached": partial(measure, partial(images, cache=True)),
        "evaluation": partial(measure, partial(images, train=False)),
        "video": partial(measure, clips),
        "augmented": partial(measure, augmented),
        "train_kernels": partial(profile_loader, images),
        "augmented_kernels": partial(profile_loader, augmented),
    }


def run_cases(cases: dict[str, Callable[[], Result]]) -> None:
    report: dict[str, Result] = {name: {"error": "the process ended first"} for name in cases}
    for name, run_case in cases.items():
        try:
            report[name] = run_case()
        except Exception as error:
            log.exception("Case %s failed", name)
            report[name] = {"error": summarize_error(error)}
        print(json.dumps(report), flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("photo_pack")
    add("video_pack", help="packed with --codec jpeg")
    add("--device", default="cuda")
    add("--batch-size", type=int, default=256, help="images, or frames of clips (256)")
    add("--size", type=int, default=224, help="of the crops (224)")
    add("--cores", type=int, default=4, help="for the triton backend (4)")
    add("--workers", type=int, default=3, help="for the triton backend (3)")
    arguments.add_timing(parser)
    cli.run(parser, lambda options: run_cases(list_cases(options)), argv)


if __name__ == "__main__":
    main()
