"""The figures in docs/benchmarks.md. From the checkout's root:

PYTHONPATH=tests python -m sources.measure pack FOLDER_OF_PHOTOS [LAYOUT ...]
PYTHONPATH=tests python -m sources.measure open [LAYOUT ...]
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from sources.stores import LAYOUTS, assert_holds, make_items

from headrace.benchmarks.stores import repeated
from headrace.pipelines.sources.opening import open_images

OPEN = """
import sys, time
from headrace.benchmarks.stores import repeated
from headrace.pipelines.sources.opening import open_images
for _ in range(2):
    started = time.perf_counter()
    open_images(sys.argv[1], in_order=True)
    print(f"{time.perf_counter() - started:.2f} s", end=", ")
"""


def run(scratch, *arguments):
    """The output, and the peak in MB of what the process and its children have allocated."""
    environment = os.environ | {"XDG_CACHE_HOME": scratch}
    command = [sys.executable, *map(str, arguments)]
    process, peak = psutil.Popen(command, env=environment, stdout=subprocess.PIPE, text=True), 0
    while process.poll() is None:
        with suppress(psutil.Error, OSError, TypeError):
            family = [process, *process.children(recursive=True)]
            tables = (Path(f"/proc/{member.pid}/smaps_rollup").read_text() for member in family)
            peak = max(peak, sum(int(re.search(r"Pss_Anon: +(\d+)", text)[1]) for text in tables))
        time.sleep(0.05)
    assert process.returncode == 0
    return process.stdout.read(), peak * 1024 / 1e6


def pack(folder, *layouts):
    """Pack the photos, and ten copies of them. Compare the first pack with Pillow's pixels."""
    files = [file.read_bytes() for file in sorted(Path(folder).iterdir())]
    for layout in layouts or LAYOUTS:
        for copies in (1, 10):
            items = repeated(files, copies * len(files))
            with tempfile.TemporaryDirectory() as scratch:
                source, dest = (
                    LAYOUTS[layout](Path(scratch, "source"), items),
                    Path(scratch, "pack"),
                )
                _, peak = run(scratch, "-m", "headrace.tools.pack_lmdb", source, dest)
                if copies == 1:
                    assert_holds(open_images(dest), items)
                size = (dest / "data.mdb").stat().st_size / 1e6
            print(
                f"{layout}: {len(items):,} images, {size:,.0f} MB: peak {peak:.0f} MB", flush=True
            )


def open_twice(*layouts):
    """What the index of many small images costs, at first and when it may be remembered."""
    files = [item.file for item in make_items(4, (8, 8))]
    for layout in layouts or LAYOUTS:
        for count in (10_000, 100_000):
            with tempfile.TemporaryDirectory() as scratch:
                source = LAYOUTS[layout](Path(scratch, "source"), repeated(files, count))
                times, peak = run(scratch, "-c", OPEN, source)
            print(f"{layout}: {count:,} images: {times}peak {peak:.0f} MB", flush=True)


if __name__ == "__main__":
    {"pack": pack, "open": open_twice}[sys.argv[1]](*sys.argv[2:])
