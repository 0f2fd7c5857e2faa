"""Measures packing, opening, starting a run, memory, contention for the GIL, and cold reads.

python -m headrace.benchmarks.loader_checks SOURCE SCRATCH_FOLDER
"""

import argparse
import io
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

from headrace.pipelines import ImageLoader
from headrace.pipelines.packing import pack_source
from headrace.pipelines.packs.image_encoder import ImageEncoder
from headrace.pipelines.packs.layout import DATA_FILE, SPAN
from headrace.pipelines.packs.options import PackOptions
from headrace.pipelines.packs.writer import PackWriter
from headrace.pipelines.sources.base import Names

from .commands import first_step_seconds
from .timing import endless, steady_rate, wait_until_idle

_ROUNDS, _SECONDS = 3, 2
# A batch that a CPU gets through in about a second, so that the start-up is what is measured.
_FIRST_RECIPE, _FIRST_BATCH = "imagenet/resnet18", 16


def _loader(pack: Path, **options: Any) -> ImageLoader:
    return ImageLoader(pack, normalize=False, cache=False, device="cpu", **options)


def _processes() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children()]


def packing(source: str, pack: Path) -> None:
    seconds = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        report = pack_source(source, pack, overwrite=True)
        seconds.append(time.perf_counter() - start)
    ratio = report.pack_bytes / report.figures["source_bytes"]
    print(
        f"packing: {report.samples / statistics.median(seconds):.0f} img/s, {ratio:.3f}x the size"
    )


@contextmanager
def _spinning() -> Iterator[list[float]]:
    """Run pure Python in a thread. The list gets its loops a second."""
    rate: list[float] = []
    stop = threading.Event()

    def spin() -> None:
        start, loops = time.perf_counter(), 0
        while not stop.is_set():
            loops += sum(1 for _ in range(1000))
        rate.append(loops / (time.perf_counter() - start))

    thread = threading.Thread(target=spin)
    thread.start()
    yield rate
    stop.set()
    thread.join()


def contention(pack: Path) -> None:
    loader_shares, python_shares = [], []
    with _loader(pack, workers=1) as loader:
        batches = endless(loader)
        for _ in range(_ROUNDS):
            alone = steady_rate(batches, 1, _SECONDS)
            wait_until_idle()
            with _spinning() as python_alone:
                time.sleep(_SECONDS)
            with _spinning() as python_beside:
                loader_shares.append(steady_rate(batches, 1, _SECONDS) / alone)
            python_shares.append(python_beside[0] / python_alone[0])
    print(
        f"beside pure Python: one worker keeps {statistics.median(loader_shares):.0%} of its rate, "
        f"and the Python {statistics.median(python_shares):.0%}"
    )


def cold_reads(pack: Path) -> None:
    with (pack / DATA_FILE).open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        size = os.fstat(file.fileno()).st_size
    before, start = psutil.Process().io_counters().read_bytes, time.perf_counter()
    with _loader(pack) as loader:
        rate = sum(len(inputs) for inputs, _ in loader) / (time.perf_counter() - start)
        read = sum(process.io_counters().read_bytes for process in _processes()) - before
    print(f"cold epoch: reads {read / size:.3f}x the pack's bytes, at {rate:.0f} img/s")


def create_small_record() -> bytes:
    file = io.BytesIO()
    Image.effect_noise((16, 16), 30).save(file, "JPEG")
    return ImageEncoder(PackOptions()).encode(file.getvalue())[0]


def write_records(pack: Path, records: Iterable[bytes]) -> None:
    with closing(PackWriter(pack, overwrite=False)) as writer:
        entries = (writer.add(str(i), "", [record], {})[:2] for i, record in enumerate(records))
        spans = np.fromiter(entries, SPAN)
        names = Names.of(f"{index:08}.jpg" for index in range(len(spans)))
        manifest = {"kind": "images", "classes": None}
        writer.finish(names, np.arange(len(spans)) % 1000, spans, manifest, {})


def large_store(pack: Path, count: int) -> None:
    write_records(pack, [create_small_record()] * count)
    start = time.perf_counter()
    with _loader(pack, size=16, batch_size=1024) as loader:
        opened = time.perf_counter() - start
        megabytes = [
            sum(m.rss - m.shared for m in (p.memory_info() for p in _processes())) / 1e6
            for step, _ in enumerate(loader)
            if step % 20 == 10
        ]
    print(
        f"{count:,} records: opens in {opened:.3f} s; over an epoch, the memory of the process "
        f"and its workers grows by {max(megabytes) - megabytes[0]:.1f} MB"
    )
    keys = (f"data.train={pack}", f"data.val={pack}", f"data.batch_size={_FIRST_BATCH}")
    seconds = [first_step_seconds(_FIRST_RECIPE, *keys) for _ in range(_ROUNDS)]
    print(
        f"{_FIRST_RECIPE} on that pack, in batches of {_FIRST_BATCH}: the first step is done "
        f"{statistics.median(seconds):.1f} s after the command starts"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="class folders or a list of photos")
    parser.add_argument("scratch", type=Path, help="a folder on the disk to measure")
    parser.add_argument("--records", type=int, default=1_300_000, help="in the large store")
    arguments = parser.parse_args()
    arguments.scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
        pack = Path(folder, "photos")
        packing(arguments.source, pack)
        cold_reads(pack)
        contention(pack)
        large_store(Path(folder, "large"), arguments.records)


if __name__ == "__main__":
    main()
