"""The contract between a loader and its backend."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch

from ..cache.budget import Claim
from ..reader import Sample
from ..sampling.rng import RandomStreams

Data = TypeVar("Data")


class Batch(NamedTuple, Generic[Data]):
    data: Data
    indices: np.ndarray
    """The sample in each row."""
    mirrored: np.ndarray
    epoch: int
    positions: range
    spare_rows: int = 0
    """The first rows, if a `spare` backend filled them."""
    staging: np.ndarray | None = None
    """The backend's `staging_bytes` for this batch."""


Stream = Generator[Batch[torch.Tensor], None, None]


class RowLoader(Protocol):
    def __call__(self, row: int, error: Exception | None = None) -> None:
        """Read a row's sample and pass it to `Backend.load_sample`, or report it as bad.

        With `error`, the sample is already known to be bad.
        """


@dataclass(frozen=True)
class BatchRequest:
    """Consecutive rows of one batch, for a worker to load."""

    epoch: int
    positions: range
    indices: np.ndarray
    rng: RandomStreams
    rows: np.ndarray
    staging: np.ndarray
    mirrored: np.ndarray
    """An output, which `load_row` sets for its own row."""
    load_row: RowLoader


class Backend(ABC):
    row_bytes: int
    """Shared memory that one sample needs."""
    staging_bytes = 0
    """Shared memory that a batch needs beside its rows. With any, one request is a whole batch."""
    finds_damage = True
    """Whether `load_sample` fails on a corrupt image. If not, each is checked on its first read."""
    spare: "Backend | None" = None
    """Fills as many of a batch's first rows as the workers have time for. Its rows are smaller."""
    claim: Claim | None = None
    """The memory of its cache."""

    def load_batch(self, request: BatchRequest) -> None:
        """In a worker: load the requested rows."""
        for row in range(len(request.indices)):
            request.load_row(row)

    @abstractmethod
    def load_sample(self, sample: Sample, rng: RandomStreams, row: np.ndarray) -> None:
        """In a worker: write a sample into its row."""

    def skip_sample(self, row: np.ndarray) -> None:  # noqa: B027
        """In a worker: make harmless a row that will be dropped from its batch."""

    @abstractmethod
    def decode_batches(
        self, batches: Iterator[Batch[np.ndarray]], memory: Sequence[np.ndarray]
    ) -> Stream:
        """In the consumer: turn rows into channels-last uint8 pixels on the device.

        `memory` holds what is copied to the device: the staging buffers, or else the rows.
        """


class ReloadBatch(Exception):
    """`decode_batches` found a bad sample, which the workers must now report or replace."""
