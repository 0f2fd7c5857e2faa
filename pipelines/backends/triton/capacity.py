"""Estimates how much staging memory a batch of a pack needs."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...errors import SAMPLE_ERRORS
from ...prefetch import count_staging_slots
from ...resources import usable_memory
from ..settings import BackendSettings

DEFAULT_WORKERS = 4
"""For workers that only copy bytes."""
_MAX_BYTES_PER_BATCH = 1 << 30
_MAX_PINNED_FRACTION = 1 / 8
_PROBE_COUNT = 256
_HEADROOM = 1.25


class Capacity(NamedTuple):
    tiled_fraction: float
    """Of the image records' bytes."""
    expected_bytes: int
    """The whole records of an average batch."""
    record_bytes: int
    """The space for a batch's records. Those that do not fit are decoded by the `cpu` path."""

    @property
    def needs_cpu(self) -> bool:
        """Whether the workers will decode enough samples to need more processes."""
        return self.tiled_fraction < 0.99 or self.expected_bytes > self.record_bytes


def estimate_capacity(settings: BackendSettings) -> Capacity:
    reader, plan = settings.reader, settings.plan
    assert reader.pack
    all_sizes = reader.pack.extents["size"]
    records = _sample_records(settings)
    sizes = all_sizes[records].astype(np.int64)
    tiled_sizes = sizes[reader.pack.read_image_headers(records)["kind"] > 0]
    record_count = min(plan.batch_size, plan.samples) * reader.records_per_sample
    expected_bytes = record_count * int(tiled_sizes.sum()) // max(len(tiled_sizes), 1)
    largest = int(all_sizes.max())
    # The frames of one clip have similar sizes, so a whole clip may be of the largest.
    needed_bytes = int(_HEADROOM * expected_bytes) + largest * reader.records_per_sample
    buffer_count = count_staging_slots(settings.workers or DEFAULT_WORKERS)
    limit = min(int(_MAX_PINNED_FRACTION * usable_memory()) // buffer_count, _MAX_BYTES_PER_BATCH)
    record_bytes = min(needed_bytes, largest * record_count, limit)
    return Capacity(tiled_sizes.sum() / max(sizes.sum(), 1), expected_bytes, record_bytes)


def _sample_records(settings: BackendSettings) -> np.ndarray:
    """Return the first record of some random samples, among those that the loader reads."""
    plan = replace(settings.plan, train=True, repeats=1)
    positions = range(min(plan.samples, _PROBE_COUNT))
    indices, rng = plan.indices(0, positions), plan.create_streams(0, positions)
    try:
        return settings.reader.find_records(indices, rng)[:, 0]
    except SAMPLE_ERRORS:
        return indices[:0]  # The loader raises this error when it reads the sample.
