"""Decodes a batch again on the CPU, to check DALI, and to name the sample that it fails on."""

from collections.abc import Iterator

import numpy as np
import torch

from ..errors import SAMPLE_ERRORS, Unsuited, bad_sample
from ..plan import Plan
from ..reader import Reader
from ..render import Interpolation, Renderer
from .base import Batch

# In mean grey levels. Decoders round, and upsample chroma, differently, but agree on brightness.
_MAX_BRIGHTNESS_GAP, _MAX_COLOUR_GAP = 3, 8
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


class Reference:
    def __init__(self, plan: Plan, reader: Reader, interpolation: Interpolation) -> None:
        self._plan, self._reader, self._interpolation = plan, reader, interpolation

    def find_bad_sample(self, batch: Batch) -> None:
        """Raise the error that names it, since DALI's do not."""
        for _ in self._render(batch):
            pass

    def check(self, batch: Batch[torch.Tensor]) -> None:
        found = batch.data.cpu().numpy()
        for row, expected in self._render(batch):
            gaps = found[row].astype(np.float32) - expected
            brightness, colour = np.abs(gaps @ _LUMA).mean(), np.abs(gaps).mean()
            if brightness > _MAX_BRIGHTNESS_GAP or colour > _MAX_COLOUR_GAP:
                raise Unsuited(
                    f"DALI's pixels for {self._reader.describe(int(batch.indices[row]))} are "
                    f"{colour:.1f} grey levels from those of backend 'cpu'"
                )

    def _render(self, batch: Batch) -> Iterator[tuple[int, np.ndarray]]:
        """Rows whose sample was skipped are passed over: the plan does not give their crop."""
        plan, reader = self._plan, self._reader
        renderer, out = Renderer(self._interpolation), np.empty(reader.shape, np.uint8)
        planned = plan.indices(batch.epoch, batch.positions)
        rng = plan.create_streams(batch.epoch, batch.positions)
        for row in np.flatnonzero(planned == batch.indices).tolist():
            index = int(planned[row])
            try:
                sample = reader.read(index, rng.select_row(row))
                renderer.render_all(sample.pictures, sample.view, out)
            except SAMPLE_ERRORS as error:
                raise bad_sample(reader.describe(index), error) from None
            yield row, out
