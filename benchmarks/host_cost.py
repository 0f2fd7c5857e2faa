"""Measures the host's CPU time per image, over all processes, for the triton and cpu backends.

The kernels are not launched, so it needs no GPU. Checksums are verified and caches are off.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil

from headrace.pipelines import ImageLoader
from headrace.pipelines.packs.images import ImagePack
from headrace.pipelines.plan import Plan
from headrace.tools import arguments, cli

from .loader_checks import create_small_record, write_records
from .timing import endless, wait_until_idle
from .work import Batches


def get_cpu_seconds() -> float:
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def measure_microseconds(batches: Batches, seconds: float) -> float:
    """The prefetch queue is full at both ends, so the time is that of the consumed batches."""
    wait_until_idle()
    start, image_count = get_cpu_seconds(), 0
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        image_count += len(next(batches))
    wait_until_idle()
    return 1e6 * (get_cpu_seconds() - start) / image_count


def write_large_pack(source: Path, destination: Path, record_count: int) -> float:
    """Scatter the source's records among small ones. Return the `fraction` that selects them."""
    pack = ImagePack(source)
    subset = Plan(record_count, len(pack), train=True, seed=0, batch_size=1).subset()
    source_indices = dict(zip(subset.tolist(), range(len(pack)), strict=True))
    filler = create_small_record()
    records = (
        pack.record(source_indices[index]) if index in source_indices else filler
        for index in range(record_count)
    )
    write_records(destination, records)
    return (len(pack) + 0.5) / record_count


def compare_backends(
    pack: Path, fraction: float, batch_size: int, options: argparse.Namespace
) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "normalize": False,
        "cache": False,
        "device": "cpu",
        "drop_last": True,
    }
    open_loader = partial(ImageLoader, pack, batch_size, fraction=fraction, **settings)
    with open_loader(backend="triton") as triton_loader, open_loader(backend="cpu") as cpu_loader:
        streams = {"triton": endless(triton_loader), "cpu": endless(cpu_loader)}
        rounds = [
            {
                name: measure_microseconds(stream, options.seconds)
                for name, stream in streams.items()
            }
            for _ in range(1 + options.rounds)
        ][1:]  # The first round maps the buffers' pages.
    medians = {name: statistics.median(each[name] for each in rounds) for name in streams}
    return {
        "batch_size": batch_size,
        "microseconds": medians,
        "ratio": medians["cpu"] / medians["triton"],
        "decode_counts": triton_loader.decode_counts,
    }


def run_comparisons(options: argparse.Namespace) -> None:
    os.environ["TRITON_INTERPRET"] = "1"  # The backend accepts device="cpu" only with it.
    from headrace.pipelines.backends.triton import backend, decoder

    def skip_kernels(*arguments: Any) -> None:
        arguments[-1].zero_()  # The error flags.

    with (
        patch.object(decoder.DeviceDecoder, "decode_group", skip_kernels),
        patch.object(backend, "compare_with_cpu"),
        tempfile.TemporaryDirectory() as directory,
    ):
        pack, fraction = options.pack, 1.0
        if options.records:
            pack = Path(directory, "pack")
            fraction = write_large_pack(options.pack, pack, options.records)
        for batch_size in options.batch_sizes:
            print(json.dumps(compare_backends(pack, fraction, batch_size, options)), flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pack", type=Path, help="a pack of images")
    parser.add_argument("--records", type=int, help="first scatter it in a pack of this size")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[64, 256, 1024])
    arguments.add_timing(parser)
    cli.run(parser, run_comparisons, argv)


if __name__ == "__main__":
    main()
