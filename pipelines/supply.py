"""Where a loader's batches come from: the decoder, or a cache in front of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress

import torch

from .augment.augmenter import Augmenter
from .backends.base import Backend, Batch, ReloadBatch, Stream
from .cache.budget import Claim
from .prefetch import Prefetcher


class Supply(ABC):
    claim: Claim | None = None
    """The memory of its cache."""

    @property
    @abstractmethod
    def ready(self) -> int:
        """Batches that the workers have finished, and that wait to be taken."""

    @abstractmethod
    def stream(self, step: int) -> Stream:
        """Batches on the device, from this one on, without end. It replaces any earlier stream."""

    @abstractmethod
    def close(self) -> None: ...


class Decoder(Supply):
    """Workers, which start with the first batch, and the backend that finishes their work."""

    def __init__(
        self,
        start: Callable[[], Prefetcher],
        backend: Backend,
        check: Callable[[Batch[torch.Tensor]], None] | None = None,
        augmenter: Augmenter | None = None,
    ) -> None:
        """`check` sees the first batch. `augmenter` is for a backend whose workers cannot."""
        self._start, self._backend, self._check, self._augmenter = start, backend, check, augmenter
        self._prefetcher: Prefetcher | None = None
        self.claim = backend.claim

    @property
    def ready(self) -> int:
        return self._prefetcher.ready if self._prefetcher else 0

    def stream(self, step: int) -> Stream:
        self._prefetcher = self._prefetcher or self._start()
        ring = self._prefetcher.ring
        memory = [ring.staging if self._backend.staging_bytes else ring.rows]
        while True:
            with suppress(ReloadBatch):
                for batch in self._backend.decode_batches(self._prefetcher.stream(step), memory):
                    if self._check:
                        self._check(batch)
                        self._check = None
                    if self._augmenter:
                        self._augmenter(batch.data, batch.epoch, batch.positions)
                    step += 1
                    yield batch
                    del batch  # Frees its slot while the next one is awaited.

    def close(self) -> None:
        if self._prefetcher:
            self._prefetcher.close()
        self._prefetcher = None
