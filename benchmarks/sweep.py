"""Times every source, backend, task, method and command on generated inputs, with no cache.

python -m headrace.benchmarks.sweep [PATTERN]
"""

import argparse
import logging
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from headrace.engine.config import load_config
from headrace.engine.distributed import join_world
from headrace.engine.run_folder import BEST
from headrace.engine.state import State
from headrace.pipelines import (
    DataError,
    ImageLoader,
    KeypointLoader,
    SegmentationLoader,
    VideoLoader,
)
from headrace.pipelines.device import resolve_device
from headrace.pipelines.loader import Loader
from headrace.pipelines.sources.samples import sample_pack
from headrace.tools import cli

from . import sweep_inputs as inputs
from .commands import command_seconds, first_step_seconds
from .machine import hardware
from .steps import OneBatch, one_step_forever
from .sweep_inputs import FORMATS, Scale
from .timing import endless, steady_rate

Cells = dict[str, float | None]
"""By column. None stands for a combination that is refused."""
Rows = Iterator[tuple[str, Callable[[], Cells]]]
"""Each row's name, and what measures it."""

TINY, PHOTO = Scale((32, 32), 2048, 32, 256), Scale((375, 500), 128, 224, 16)
LARGE, SCENE = Scale((1536, 2048), 12, 224, 2), Scale((1024, 2048), 8, 512, 2)
SMALL_VIDEO, VIDEO = Scale((40, 40), 32, 32, 8), Scale((256, 256), 8, 224, 6)

_TRAIN, _EVAL = {"train": True, "backend": "cpu"}, {"train": False, "backend": "cpu"}
_DALI = {"backend": "dali"}
_MODES = {"train": _TRAIN, "eval": _EVAL}
_CIFAR_METHODS = (
    *("small", "slimmable", "us_slimmable", "lsq", "adabits", "any_precision", "fracbits"),
    *("hawq", "atomnas"),
)


def _loading(
    loader_type: Callable[..., Loader],
    source: Callable[[], Path],
    scale: Scale,
    modes: dict[str, dict[str, Any]],
    seconds: float,
) -> Cells:
    """The first mode's time to open and to its first batch, and each mode's samples a second."""
    path, cells = source(), Cells()
    for name, options in modes.items():
        start = time.perf_counter()
        try:
            loader = loader_type(
                path, scale.batch_size, scale.crop, normalize=False, cache=False, **options
            )
        except DataError:
            if options["backend"] != "dali":
                raise
            cells[name] = None
            continue
        with loader:
            cells.setdefault("open, ms", 1e3 * (time.perf_counter() - start))
            next(batches := endless(loader))
            cells.setdefault("first batch, ms", 1e3 * (time.perf_counter() - start))
            cells[name] = steady_rate(batches, 1, seconds)
    return cells


def images(scratch: Path, seconds: float) -> Rows:
    """Images a second"""
    modes = _MODES | {"dali train": _TRAIN | _DALI, "dali eval": _EVAL | _DALI}
    for scale in (TINY, PHOTO, LARGE):
        kinds = ["pack"] + ["list", "tar", "WebDataset", "foreign LMDB"] * (scale != LARGE)
        cases = [*product(["folders"], FORMATS), *product(kinds, ["JPEG"])]
        for kind, format in cases + [("CIFAR", "JPEG")] * (scale == TINY):
            source = partial(inputs.images, scratch, kind, format, scale)
            name = f"{scale} {kind}" + f", {format}" * (kind != "CIFAR")
            yield name, partial(_loading, ImageLoader, source, scale, modes, seconds)


def videos(scratch: Path, seconds: float) -> Rows:
    """Clips of 8 frames a second"""
    modes = _MODES | {"eval, 3 crops": _EVAL | {"crops": 3}, "dali train": _TRAIN | _DALI}
    kinds = ("files", "h264 pack", "jpeg pack", "frame folders", "foreign LMDB")
    for scale, kind in product((SMALL_VIDEO, VIDEO), kinds):
        source = partial(inputs.videos, scratch, kind, scale)
        yield f"{scale} {kind}", partial(_loading, VideoLoader, source, scale, modes, seconds)


def dense(scratch: Path, seconds: float) -> Rows:
    """Dense samples a second"""
    cases: list[tuple] = [
        (KeypointLoader, inputs.people, "JPEG", PHOTO),
        (KeypointLoader, inputs.people, "JPEG", LARGE),
        (SegmentationLoader, inputs.scenes, "JPEG", PHOTO),
        (SegmentationLoader, inputs.scenes, "PNG", SCENE),
    ]
    for (loader_type, write, format, scale), kind in product(cases, ("files", "pack")):
        source = partial(write, scratch, kind, format, scale)
        name = f"{scale} {write.__name__}, {kind}, {format}"
        yield name, partial(_loading, loader_type, source, scale, _MODES, seconds)


def steps(scratch: Path, seconds: float) -> Rows:
    """Training steps on one batch, without the loader"""

    def measure(recipe: str, *overrides: str) -> Cells:
        config = load_config(recipe, [*overrides, f"run.dir={scratch}/steps"])
        with join_world(config.run.device) as world:
            state = State(config, world, OneBatch(config, world), None)
            rate = steady_rate(one_step_forever(state), 1, seconds)
        batch_size = config.data.batch_size
        return {"batch": batch_size, "ms a step": 1e3 * batch_size / rate}

    def keypoints() -> Cells:
        data = f"data.train={inputs.people(scratch, 'pack', 'JPEG', PHOTO)}"
        small = ("data.batch_size=16", "model.args={backbone: test_resnet, width: 32}")
        return measure("coco/keypoints", data, *small)

    shapes = ("data.train=sample:shapes/train", "data.batch_size=32")
    for recipe in ("quickstart", "quickstart_video", "shapes_segmentation"):
        yield recipe, partial(measure, recipe)
    multi_label = ("task.kind=multi_label", "data.video.multi_label=true")
    yield "quickstart_video, multi_label", partial(measure, "quickstart_video", *multi_label)
    yield "coco/keypoints, small network", keypoints
    for method in _CIFAR_METHODS:
        yield f"cifar10/{method}", partial(measure, f"cifar10/{method}", *shapes)
    twin = "method.kind=twin_bn"
    yield "cifar10/atomnas, twin_bn", partial(measure, "cifar10/atomnas", *shapes, twin)


def commands(scratch: Path, seconds: float) -> Rows:
    """Commands, with one epoch of `quickstart`"""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    train = ("train", "-c", "quickstart", "train.epochs=1", f"run.dir={folder}")

    def drawn(split: str) -> Path:
        return sample_pack(f"shapes/{split}")

    def first_step() -> float:
        drawn("train"), drawn("val")
        return first_step_seconds("quickstart")

    def best() -> Path:
        if not (folder / BEST).exists():
            command_seconds(*train)
        return folder / BEST

    def whole_run() -> float:
        drawn("train"), drawn("val")
        return command_seconds(*train)

    def photos() -> Path:
        return inputs.images(scratch, "folders", "JPEG", PHOTO)

    timings: dict[str, Callable[[], float]] = {
        "--help, the slowest": lambda: max(command_seconds(c, "--help") for c in cli.COMMANDS),
        "train, to the first step": first_step,
        "train": whole_run,
        "train --evaluate": lambda: command_seconds(
            *train, "--evaluate", f"run.dir={best().parent}"
        ),
        f"pack, {PHOTO.samples} photos": lambda: command_seconds("pack", photos(), folder / "pack"),
        f"inspect, {PHOTO.samples} photos": lambda: command_seconds(
            "inspect", photos(), "--sheet", folder / "sheet.png"
        ),
        "predict": lambda: command_seconds("predict", best(), drawn("val"), folder / "a.csv"),
        "export, safetensors": lambda: command_seconds("export", best(), folder / "a.safetensors"),
        "export, ONNX": lambda: command_seconds("export", best(), folder / "a.onnx"),
        "schedule": lambda: command_seconds("schedule", "-c", "quickstart", "--samples", 2000),
    }
    for name, timing in timings.items():
        yield name, partial(lambda timing: {"seconds": timing()}, timing)


def _print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def _figure(value: float | None) -> str:
    return "refused" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def sweep(options: argparse.Namespace) -> None:
    logging.getLogger("headrace").setLevel(logging.WARNING)
    print(hardware(resolve_device(None)))
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(options.inputs or temporary).resolve()
        scratch.mkdir(parents=True, exist_ok=True)
        for table in (images, videos, dense, steps, commands):
            rows = table(scratch, options.seconds)
            chosen = (row for row in rows if options.pattern.search(f"{table.__name__} {row[0]}"))
            for number, (name, measure) in enumerate(chosen):
                cells = measure()
                if not number:
                    print()
                    _print_row(table.__doc__, *cells)
                    _print_row(*["---"] * (1 + len(cells)))
                _print_row(name, *map(_figure, cells.values()))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "pattern",
        nargs="?",
        default="",
        type=re.compile,
        help="a regular expression for the rows to run, whose names start with "
        "images, videos, dense, steps or commands",
    )
    add("--seconds", type=float, default=0.6, metavar="S", help="for each rate (0.6)")
    add("--inputs", metavar="FOLDER", help="keep the generated inputs here, for later runs")
    cli.run(parser, sweep, argv)


if __name__ == "__main__":
    main()
