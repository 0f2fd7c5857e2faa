"""Compares the kernels' first batch with the `cpu` backend's."""

import math

import numpy as np

from ...errors import SAMPLE_ERRORS, Unsuited
from ...render import LARGE_PIXELS
from ..base import Backend, Batch
from ..settings import BackendSettings

MAX_DIFFERENCE = 1
# Above LARGE_PIXELS, `cpu` decodes at a reduced scale, which filters fine detail differently.
MAX_MEAN_DIFFERENCE_WHEN_REDUCED = 4


def compare_with_cpu(
    settings: BackendSettings, cpu: Backend, batch: Batch, rows: np.ndarray, output: np.ndarray
) -> None:
    """Raise Unsuited unless these `rows` of the flat, unaugmented `output` match `cpu`."""
    reader, expected = settings.reader, np.empty(cpu.row_bytes, np.uint8)
    streams = settings.plan.create_streams(batch.epoch, batch.positions)
    for row in rows.tolist():
        index, rng = int(batch.indices[row]), streams.select_row(row)
        try:
            cpu.load_sample(sample := reader.read(index, rng), rng, expected)
        except SAMPLE_ERRORS:
            continue  # The damage lies outside the tile rows that the kernels used.
        count = math.prod((*sample.size, 3) if sample.size else reader.shape)
        differences = np.abs(output[row, :count].astype(np.int16) - expected[:count])
        if math.prod(sample.pictures[0].upright_size) > LARGE_PIXELS:
            is_equal = differences.mean() <= MAX_MEAN_DIFFERENCE_WHEN_REDUCED
        else:
            is_equal = differences.max() <= MAX_DIFFERENCE
        if not is_equal:
            raise Unsuited(
                f"Triton's pixels for {reader.describe(index)} differ from those of backend "
                f"'cpu' by up to {differences.max()} levels"
            )
