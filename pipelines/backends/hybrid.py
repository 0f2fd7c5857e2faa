"""DALI decodes each batch, but for as many of its samples as the workers have time to spare for."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np
import torch

from ..reader import Sample
from ..ring import narrowed
from ..sampling.rng import RandomStreams
from .base import Backend, Batch, Stream


class HybridBackend(Backend):
    spare: Backend

    def __init__(self, dali: Backend, cpu: Backend) -> None:
        self._dali, self.spare = dali, cpu
        self.row_bytes, self.finds_damage = dali.row_bytes, dali.finds_damage

    def load_sample(self, sample: Sample, rng: RandomStreams, row: np.ndarray) -> None:
        self._dali.load_sample(sample, rng, row)

    def skip_sample(self, row: np.ndarray) -> None:
        self._dali.skip_sample(row)

    def decode_batches(
        self, batches: Iterator[Batch[np.ndarray]], memory: Sequence[np.ndarray]
    ) -> Stream:
        row_bytes = self.spare.row_bytes
        tails: deque[Batch[np.ndarray]] = deque()
        uploaded: deque[Batch[torch.Tensor]] = deque()

        def heads() -> Iterator[Batch[np.ndarray]]:
            for batch in batches:
                at = batch.spare_rows
                tail = batch.data[at:], batch.indices[at:], batch.mirrored[at:]
                tails.append(Batch(*tail, batch.epoch, batch.positions[at:]))
                yield batch._replace(data=narrowed(batch.data, row_bytes)[:at])

        def tails_after_heads() -> Iterator[Batch[np.ndarray]]:
            for head in copies:
                # On a CPU the pixels would hold their slot for as long as DALI runs ahead.
                uploaded.append(head._replace(data=head.data.clone()) if head.data.is_cpu else head)
                yield tails.popleft()

        in_use = [narrowed(slot, row_bytes) for slots in memory for slot in slots]
        # DALI's pipeline lingers in a reference cycle, and must not keep the memory pinned.
        with closing(self.spare.decode_batches(heads(), in_use)) as copies:
            for tail in self._dali.decode_batches(tails_after_heads(), memory):
                head = uploaded.popleft()
                yield head._replace(data=torch.cat([head.data, tail.data]))
