"""What a sample costs at each stage of the cpu backend, on one core."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch

from . import storage
from .augment.augmenter import Augmenter
from .backends.base import Backend
from .errors import SAMPLE_ERRORS
from .pictures import DecodedPicture
from .plan import Plan
from .reader import Reader, Sample
from .render import Renderer

# Far from the epochs that other timings use, whose samples may be in the page cache by now.
_EPOCH = 1 << 20


def time_stages(
    plan: Plan,
    reader: Reader,
    backend: Backend,
    renderer: Renderer,
    augmenter: Augmenter | None,
    seconds: float,
) -> dict[str, float]:
    """Seconds a sample, over as many as `seconds` allow. `backend` must not augment."""
    spent: dict[str, float] = defaultdict(float)

    @contextmanager
    def timing(stage: str) -> Iterator[None]:
        start, waited = time.perf_counter(), storage.seconds_spent()
        yield
        waited = storage.seconds_spent() - waited
        spent["storage"] += waited
        spent[stage] += time.perf_counter() - start - waited

    rows = np.zeros((reader.chunk, backend.row_bytes), np.uint8)
    samples, deadline = 0, time.perf_counter() + seconds
    for first in itertools.count(0, reader.chunk):
        positions = range(first, first + reader.chunk)
        indices = plan.indices(_EPOCH, positions).tolist()
        streams = plan.create_streams(_EPOCH, positions)
        with suppress(*SAMPLE_ERRORS), timing("storage"):
            reader.advise(indices, streams.copy())
        for row, index in enumerate(indices):
            with suppress(*SAMPLE_ERRORS):  # The loader itself reports or skips it.
                with timing("decode"):
                    sample = reader.read(index, rng := streams.select_row(row))
                    backend.load_sample(sample, rng, rows[row])
                # A backend decodes and resizes in one call. Resizing again tells the two apart.
                blanks, out = _blanks(sample), np.empty(reader.shape, np.uint8)
                with timing("resize"):
                    renderer.render_all(blanks, sample.view, out)
        if augmenter:
            with timing("augment"):
                augmenter(torch.from_numpy(rows[:, : out.size]), _EPOCH, positions)
        samples += len(positions)
        if time.perf_counter() > deadline:
            break
    storage.forget()
    spent["decode"] = max(spent["decode"] - spent["resize"], 0)
    return {stage: total / samples for stage, total in spent.items()}


def _blanks(sample: Sample) -> list[DecodedPicture]:
    height, width = next(iter(sample.pictures)).upright_size
    return [DecodedPicture(np.ones((height, width, 3), np.uint8))] * len(sample.pictures)
