"""Time a dense recipe's training loader beside a plain DataLoader that uses OpenCV.

python -m headrace.benchmarks.dense -c coco/keypoints data.train=FILES --pack PACK
"""

import argparse
import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from random import Random

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler

from headrace.engine.config import load_config
from headrace.engine.data import DataConfig, Labels
from headrace.engine.distributed import World
from headrace.engine.errors import RunError
from headrace.pipelines import PersonCrop, ScaledCrop
from headrace.pipelines.crops import Size
from headrace.pipelines.dense.masks import IGNORE
from headrace.pipelines.dense.people import CocoPhotos, People
from headrace.pipelines.dense.scenes import SceneFiles
from headrace.pipelines.dense.skeleton import lower_body, mirror_order
from headrace.pipelines.loader import Loader, as_size
from headrace.tools import cli
from headrace.tools.arguments import add_recipe

from .machine import hardware
from .timing import endless, interleaved_rates

PEER = "DataLoader, OpenCV"
Load = Callable[[int, Random], tuple[np.ndarray, np.ndarray]]


def plain_keypoints(source: People, crop: PersonCrop, size: Size) -> Load:
    """It yields joints, as ours does: making heatmaps here, as is usual, would slow it further."""
    names = source.classes or []
    lower, mirrored = np.array(lower_body(names)), mirror_order(names)

    def load(index: int, rng: Random) -> tuple[np.ndarray, np.ndarray]:
        photo, person = _read(source.describe(index), cv2.IMREAD_COLOR_RGB), source.people[index]
        joints = person["joints"]
        frame = crop.draw(person["box"], joints, lower, size, rng)
        if rng.random() < 0.5:
            frame, joints = frame._replace(mirrored=True), joints[mirrored]
        matrix = np.linalg.inv(frame.matrix())[:2] * [[size[1]], [size[0]]]
        points = joints[:, :2] @ matrix[:, :2].T + matrix[:, 2]
        return cv2.warpAffine(photo, matrix, size[::-1]), np.hstack([points, joints[:, 2:]])

    return load


def plain_segmentation(source: SceneFiles, crop: ScaledCrop, size: Size) -> Load:
    """The usual order: resize, crop, flip, pad. It neither antialiases nor maps the labels."""

    def load(index: int, rng: Random) -> tuple[np.ndarray, np.ndarray]:
        image = _read(source.file(index), cv2.IMREAD_COLOR_RGB)
        mask = _read(source.masks.file(index), cv2.IMREAD_GRAYSCALE)
        resized = crop.resized(as_size(mask.shape), size, rng)
        image = cv2.resize(image, resized[::-1])
        mask = cv2.resize(mask, resized[::-1], interpolation=cv2.INTER_NEAREST)
        for _ in range(10):
            top, left = (rng.randint(0, max(resized[axis] - size[axis], 0)) for axis in (0, 1))
            box = np.s_[top : top + size[0], left : left + size[1]]
            counts = cv2.calcHist([mask[box]], [0], None, [IGNORE], [0, IGNORE])
            if counts.max() <= crop.max_share * counts.sum():
                break
        image, mask = image[box], mask[box]
        if rng.random() < 0.5:
            image, mask = cv2.flip(image, 1), cv2.flip(mask, 1)
        pad = (0, size[0] - mask.shape[0], 0, size[1] - mask.shape[1], cv2.BORDER_CONSTANT)
        return cv2.copyMakeBorder(image, *pad), cv2.copyMakeBorder(mask, *pad, value=(IGNORE,))

    return load


def _read(file: str, flags: int) -> np.ndarray:
    if (pixels := cv2.imread(file, flags)) is None:
        raise RunError(f"OpenCV cannot read {file}")
    return pixels


class _Samples(Dataset):
    def __init__(self, load: Load) -> None:
        self._load = load

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        return self._load(index, Random(int(torch.randint(1 << 62, ()))))


def _peer(data: DataConfig, ours: Loader) -> Iterator[torch.Tensor]:
    source, size = ours.source, as_size(data.size)
    match source, data.crop:
        case People(photos=CocoPhotos()) as people, PersonCrop() as crop:
            load = plain_keypoints(people, crop, size)
        case SceneFiles() as scenes, ScaledCrop() as crop:
            load = plain_segmentation(scenes, crop, size)
        case _:
            raise RunError("give a dense recipe, with the original files as data.train")
    cv2.setNumThreads(1)
    sampler = RandomSampler(range(len(source)), num_samples=1 << 40)
    batches = DataLoader(_Samples(load), data.batch_size, sampler=sampler, num_workers=ours.workers)
    return (images for images, _ in batches)


def bench(arguments: argparse.Namespace) -> None:
    config, world = load_config(arguments.config, arguments.overrides), World(torch.device("cpu"))
    sources = {"Headrace, files": config.data.source("train")}
    sources |= {f"Headrace, {pack}": pack for pack in arguments.pack}
    with ExitStack() as stack:
        loaders = {
            name: stack.enter_context(
                config.data.model_copy(update={"train": source, "cache": False}).train_loader(
                    world, Labels(config.model.num_classes), 0, normalize=False
                )
            )
            for name, source in sources.items()
        }
        first = next(iter(loaders.values()))
        contenders = {PEER: _peer(config.data, first)}
        contenders |= {name: endless(loader) for name, loader in loaders.items()}
        rates = interleaved_rates(contenders, first.workers, arguments.rounds, arguments.seconds)
    print(f"{hardware(world.device)}, {first.workers} workers, uint8, warm page cache")
    for name, values in rates.items():
        rate = statistics.median(values)
        spread, ratio = (
            f"{min(values):,.1f}-{max(values):,.1f}",
            rate / statistics.median(rates[PEER]),
        )
        print(f"{name:<32}{rate:>9,.1f} samples/s{spread:>20}{ratio:>8.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_recipe(parser)
    add = parser.add_argument
    add("--pack", action="append", default=[], help="a pack of data.train, to time as well")
    add("--rounds", type=int, default=3, metavar="N", help="turns for each loader (3)")
    add("--seconds", type=float, default=2, metavar="S", help="length of a turn (2)")
    cli.run(parser, bench, None)


if __name__ == "__main__":
    main()
