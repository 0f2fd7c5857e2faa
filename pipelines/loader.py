"""What the image and video loaders share: epochs, ranks, backends and the device."""

import logging
import os
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple, Self, get_args

import numpy as np
import torch
import torch.distributed as dist

from .augment.policies import Policy
from .backends.base import Backend, Batch, Stream
from .backends.cpu import Transform
from .backends.registry import BACKENDS, BackendName, select_backends
from .backends.settings import BackendSettings
from .cache import budget
from .cache.evaluation import KeptBatches
from .crops import Size
from .device import (
    HOST,
    IMAGENET_MEAN,
    IMAGENET_STD,
    Normaliser,
    channels_first,
    resolve_device,
    upload,
)
from .errors import DataError, Unsuited
from .filler import LEFT_OUT
from .plan import Plan
from .prefetch import Prefetcher
from .reader import Reader
from .render import Interpolation, Renderer
from .sources.labels import align_labels
from .stages import time_stages
from .supply import Decoder, Supply

log = logging.getLogger(__name__)

# A step on the CPU stalls all its threads whenever a worker holds the core of one of them.
_NICENESS_BESIDE_A_CPU_STEP = 10
# A forked process keeps these referenced, since their finalizers would act on the parent's.
_inherited_objects: list[object] = []


class _Request(NamedTuple):
    """The arguments that are applied again when a process group appears."""

    rank: int | None
    world_size: int | None
    device: torch.device | str | None
    backend: BackendName
    normalize: bool


class Loader:
    """Yields `(inputs, targets)` on the device. docs/loaders.md explains the arguments."""

    _supply: Supply | None
    _stream: Stream | None

    def __init__(
        self,
        reader: Reader,
        batch_size: int,
        train: bool,
        backend: BackendName,
        workers: int | None,
        seed: int,
        normalize: bool,
        cache: Literal["auto"] | bool,
        *,
        device: torch.device | str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        drop_last: bool = False,
        return_index: bool = False,
        transform: Transform | None = None,
        interpolation: Interpolation = "bilinear",
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
        classes: Sequence[str] | None = None,
        num_classes: int | None = None,
        augment: Sequence[Policy] = (),
        repeats: int = 1,
        balanced: bool = False,
        fraction: float = 1.0,
        skip_bad: bool = False,
        timeout: float = 300,
        device_cache_fraction: float = budget.GPU_SHARE,
    ) -> None:
        require("batch_size", batch_size, batch_size >= 1, "positive")
        require("workers", workers, workers is None or workers >= 0, "zero or more")
        require("fraction", fraction, 0 < fraction <= 1, "within (0, 1]")
        is_fraction = 0 <= device_cache_fraction <= 1
        require("device_cache_fraction", device_cache_fraction, is_fraction, "from 0 to 1")
        require("repeats", repeats, repeats >= 1, "positive")
        require("augment", augment, isinstance(augment, Sequence), "a list of policies")
        if not train and (augment or repeats > 1 or balanced):
            raise DataError("augment, repeats and balanced are for training only")
        require_one_of("backend", backend, get_args(BackendName))
        require_one_of("interpolation", interpolation, get_args(Interpolation))
        require_one_of("cache", cache, ("auto", True, False))

        self.source = reader.source
        if not skip_bad:
            self.source.check_present()
        self._labels = align_labels(self.source, classes, num_classes, train)
        self.classes = list(classes) if classes is not None else self.source.classes
        self.num_classes = num_classes or len(self.classes or ()) or int(self._labels.max()) + 1
        self.samples = max(int(len(reader) * fraction), 1)
        """In one epoch, over all ranks."""
        self.skipped: dict[int, str] = {}
        """With `skip_bad`, the index of each bad sample that this rank has met, and the cause."""
        self.decode_counts: Counter[str] = Counter()
        """With the `triton` backend, the delivered samples by decoder: `triton` or `cpu`."""
        self.batch_size, self.mean, self.std = batch_size, mean, std

        self._reader, self._return_index = reader, return_index
        self._skip_bad, self._timeout = skip_bad, timeout
        plan = Plan(len(reader), self.samples, train, seed, batch_size, 0, 1, drop_last, repeats)
        if balanced:
            require("balanced", balanced, self._labels.ndim == 1, "off for multi-label data")
            plan = plan.balanced(self._labels[reader.in_source(np.arange(len(reader)))])
        self._settings = BackendSettings(
            plan=plan,
            reader=reader,
            device=HOST,
            interpolation=interpolation,
            mean=mean,
            std=std,
            transform=transform,
            augment=augment,
            workers=workers,
            cache=bool(cache),
            device_cache_fraction=device_cache_fraction,
            decode_counts=self.decode_counts,
        )
        self._settings.create_augmenter(HOST)  # Invalid policies fail here, not at the first batch.
        self._requested = _Request(rank, world_size, device, backend, normalize)
        self._next_start = (0, 0)
        self._reset_process_state()
        self._configure(*(self._find_ranks() or (rank or 0, world_size or 1)))

    def __len__(self) -> int:
        # Frameworks such as Lightning create the process group after the loaders.
        ranks = self._find_ranks()
        if ranks and ranks != (self._plan.rank, self._plan.world_size):
            self.close()
            self._configure(*ranks)
        return len(self._plan)

    def __getstate__(self) -> dict[str, Any]:
        """A copy continues at the same epoch, with workers and caches of its own."""
        return self.__dict__ | dict.fromkeys(("_supply", "_stream", "_lock", "_pid"))

    def set_epoch(self, epoch: int, batch: int = 0) -> None:
        """Choose where the next iteration starts. Otherwise each one moves to the next epoch."""
        require("epoch", epoch, epoch >= 0, "zero or more")
        require("batch", batch, 0 <= batch <= len(self), f"from 0 to {len(self)}")
        self._next_start = (epoch, batch)

    def __iter__(self) -> Iterator[tuple[torch.Tensor, ...]]:
        epoch, first = self._next_start
        self._next_start = (epoch + 1, 0)
        return self._iterate(range(epoch * len(self) + first, (epoch + 1) * len(self)))

    def subset(self) -> np.ndarray:
        """The source's indices that this loader draws from: all of them, without `fraction`."""
        return self._reader.in_source(self._plan.subset())

    @property
    def ready(self) -> int:
        """Batches that the workers have finished, and that wait to be taken."""
        with self._get_lock():
            return self._supply.ready if self._supply else 0

    @property
    def caches(self) -> bool:
        """Whether it is keeping decoded pixels, so that the first epoch is its slowest."""
        return bool(self._supply and self._supply.claim)

    def time_stages(self, seconds: float = 2) -> dict[str, float]:
        """Seconds that one core spends on a sample in each stage, with `cpu` and no cache."""
        settings = self._settings
        backend = settings.create_cpu_backend(augments=False)
        parts = backend, Renderer(settings.interpolation), settings.create_augmenter(HOST)
        return time_stages(self._plan, self._reader, *parts, seconds)

    def close(self) -> None:
        """Stop the workers, and free any cache. Iterating again starts afresh."""
        with self._get_lock():
            self._stream = None
            if self._supply:
                self._supply.close()
            self._supply = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _find_ranks(self) -> tuple[int, int] | None:
        """Return the rank and world size, or None while there is no process group."""
        if not (dist.is_available() and dist.is_initialized()):
            return None
        rank, world_size = self._requested.rank, self._requested.world_size
        return dist.get_rank() if rank is None else rank, world_size or dist.get_world_size()

    def _configure(self, rank: int, world_size: int) -> None:
        """Set up all that depends on the process group, which includes the current GPU."""
        require("rank", rank, 0 <= rank < world_size, f"from 0 to {world_size - 1}")
        plan = replace(self._settings.plan, rank=rank, world_size=world_size)
        if plan.drop_last and not len(plan):
            raise DataError(
                f"{self.source.path} has {self.samples} samples, "
                f"fewer than one batch of {self.batch_size * world_size}"
            )
        self._plan, self.device = plan, resolve_device(self._requested.device)
        self._settings = replace(self._settings, plan=plan, device=self.device)
        self._normalise = None
        if self._requested.normalize:
            self._normalise = Normaliser(self.mean, self.std, self._reader.shape, self.device)
        first_choice, *self._fallback_backends = self._select_backends(self._requested.backend)
        self._use_backend(first_choice)

    def _reset_process_state(self) -> None:
        self._supply, self._stream, self._stream_step = None, None, 0
        self._pid, self._lock = os.getpid(), threading.RLock()

    def _get_lock(self) -> AbstractContextManager:
        """A forked or unpickled loader first gives up the original's workers and buffers."""
        if self._pid != os.getpid():
            _inherited_objects.extend((self._supply, self._stream))
            self._reset_process_state()
        return self._lock

    def _iterate(self, steps: range) -> Iterator[tuple[torch.Tensor, ...]]:
        for step in steps:
            with self._get_lock():
                outputs = self._load_outputs(step)
            if outputs:
                yield outputs
            del outputs  # Frees its slot while the next one is awaited.

    def _load_outputs(self, step: int) -> tuple[torch.Tensor, ...] | None:
        """Return None if every sample of the batch is skipped."""
        batch = self._batch(step)
        if (kept := batch.indices != LEFT_OUT).all():
            return self._deliver(batch)
        if not kept.any():
            return None
        data = batch.data[upload(np.flatnonzero(kept), self.device)]
        return self._deliver(Batch(data, batch.indices[kept], batch.mirrored[kept], *batch[3:]))

    def _batch(self, step: int) -> Batch[torch.Tensor]:
        # Every evaluation pass is the same, so only the place within it matters.
        offset = step - self._stream_step
        elsewhere = offset if self._plan.train else offset % len(self._plan)
        try:
            if self._stream is None or elsewhere:
                self._stream = None
                self._supply = self._supply or self._open_supply()
                self._stream = self._supply.stream(step)
            self._stream_step = step + 1
            return next(self._stream)
        except BaseException as error:
            self.close()
            if not (isinstance(error, Unsuited) and self._fall_back(error)):
                raise
        return self._batch(step)

    def _deliver(self, batch: Batch[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        inputs = channels_first(self._normalise(batch.data) if self._normalise else batch.data)
        columns = (self._targets(batch), *[self._indices(batch)] * self._return_index)
        return inputs, *(upload(column, self.device) for column in columns)

    def _indices(self, batch: Batch) -> np.ndarray:
        return batch.indices

    def _targets(self, batch: Batch) -> np.ndarray:
        return self._labels[self._indices(batch)]

    def _select_backends(self, name: BackendName) -> list[str]:
        return select_backends(name, self._settings)

    def _use_backend(self, name: str) -> None:
        self.backend = name
        self.workers = BACKENDS[name].count_workers(self._settings)

    def _fall_back(self, fault: Unsuited) -> bool:
        """Leave the path that has failed, unless it is what the user asked for."""
        if not self._fallback_backends:
            return False
        self._use_backend(self._fallback_backends.pop(0))
        log.warning("Going on with the %s backend: %s", self.backend, fault)
        return True

    def _open_supply(self) -> Supply:
        spec = BACKENDS[self.backend]
        decoder = self._decoder(self._reader, spec.create(self._settings))
        size = len(self) * self.batch_size * self._reader.sample_bytes
        keeps_batches = self._settings.cache and not self._plan.train and not spec.caches_records
        if keeps_batches and (claim := budget.claim(size, HOST)):
            return KeptBatches(decoder, len(self), self.device, claim, not self._normalise)
        return decoder

    def _decoder(self, reader: Reader, backend: Backend) -> Decoder:
        skipped = self.skipped if self._skip_bad else None
        niceness = _NICENESS_BESIDE_A_CPU_STEP if self.device.type == "cpu" else 0
        options = self.workers, skipped, self._timeout, niceness
        start = partial(Prefetcher, self._plan, reader, backend, *options)
        if not BACKENDS[self.backend].uses_dali:
            return Decoder(start, backend)
        check = self._settings.create_reference().check
        return Decoder(start, backend, check, self._settings.create_augmenter(self.device))


def require(name: str, value: object, holds: bool, expected: str) -> None:
    if not holds:
        raise DataError(f"{name} must be {expected}, not {value!r}")


def require_one_of(name: str, value: object, choices: Sequence[object]) -> None:
    require(name, value, value in choices, "one of " + ", ".join(map(repr, choices)))


def as_size(size: int | Sequence[int]) -> Size:
    sides = tuple(size) if isinstance(size, Sequence) else (size, size)
    require("size", size, len(sides) == 2 and min(sides) >= 1, "positive, or (height, width)")
    return int(sides[0]), int(sides[1])
