"""Keeps evaluation batches, which never vary, after their first pass."""

import itertools

import numpy as np
import torch

from ..backends.base import Batch, Stream
from ..device import upload
from ..supply import Supply
from .budget import Claim


class KeptBatches(Supply):
    """They stay in host memory, since an accelerator's is the network's."""

    def __init__(
        self, decoder: Supply, batches: int, device: torch.device, claim: Claim, copies: bool
    ) -> None:
        """Without `copies`, the pixels that it gives must not be written to."""
        self._decoder, self._count, self._device = decoder, batches, device
        self.claim, self._copies = claim, copies
        self._kept: dict[int, Batch[np.ndarray]] = {}

    @property
    def ready(self) -> int:
        return self._decoder.ready

    def stream(self, step: int) -> Stream:
        numbers = (each % self._count for each in itertools.count(step))
        decoded = self._decoder.stream(step)
        while len(self._kept) < self._count:
            batch = next(decoded)
            self._kept[next(numbers)] = _with_own_indices(batch, batch.data.cpu().numpy().copy())
            if len(self._kept) == self._count:
                decoded.close()
                self._decoder.close()
            yield batch
            del batch
        for number in numbers:
            kept = self._kept[number]
            yield _with_own_indices(kept, upload(kept.data, self._device, self._copies))

    def close(self) -> None:
        self._decoder.close()


def _with_own_indices(batch: Batch, data: np.ndarray | torch.Tensor) -> Batch:
    """The caller may write to whatever it is given."""
    return batch._replace(data=data, indices=batch.indices.copy())
