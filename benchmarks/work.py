"""The work that every contender in a comparison does."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler

from headrace.engine.data import DataConfig
from headrace.pipelines.crops import RandomResizedCrop, Size
from headrace.pipelines.loader import as_size
from headrace.pipelines.packs.options import PackOptions

Batches = Iterator[torch.Tensor]
"""Endless uint8 batches on the device."""

# Peers get one long epoch, so that none of them pays for restarts on a small data set.
LONG_EPOCH = 1_000_000


class Unavailable(Exception):
    """A peer cannot do this work here. The message says why."""


# DALI reports every failure as a RuntimeError.
PEER_ERRORS = (Unavailable, ImportError, RuntimeError)


def summarize_error(error: BaseException) -> str:
    """The message on one line, without DALI's stack traces."""
    message = re.sub(r"which was used in .*?encountered:", "", str(error), flags=re.DOTALL)
    message = re.split(r"C\+\+ context|Stacktrace", message)[0]
    return " ".join(message.split())[:400] or type(error).__name__


@dataclass(frozen=True)
class Work:
    files: list[str]
    labels: list[Any]
    data: DataConfig
    workers: int
    """The processes or threads that a peer may use."""
    device: torch.device
    stored_as: PackOptions
    """How Headrace's pack was made, for peers that have a format of their own."""
    scratch: Path
    cached: bool = False
    """Whether Headrace keeps decoded pictures, so that peers may too."""

    @property
    def size(self) -> Size:
        return as_size(self.data.size)

    def get_resized_crop(self) -> RandomResizedCrop:
        if not isinstance(self.data.crop, RandomResizedCrop):
            raise Unavailable("it is set up for random resized crops only")
        return self.data.crop

    def require_no_augmentation(self) -> None:
        if self.data.augment or self.data.repeats > 1:
            raise Unavailable("it is set up for crops and flips only")

    def require_no_cache(self) -> None:
        if self.cached:
            raise Unavailable("it is set up to decode every sample")


Peer = Callable[[Work], Batches]


def data_loader(dataset: Dataset, work: Work) -> Batches:
    """torch's DataLoader, with the settings that its documentation recommends for speed."""
    loader = DataLoader(
        dataset,
        work.data.batch_size,
        sampler=RandomSampler(range(len(work.files)), num_samples=LONG_EPOCH * 1000),
        num_workers=work.workers,
        pin_memory=work.device.type == "cuda",
    )
    batches = iter(loader)
    return (inputs.to(work.device, non_blocking=True) for inputs, _ in batches)
