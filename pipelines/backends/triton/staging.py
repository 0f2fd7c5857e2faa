"""The workers' half of the backend: fills a batch's staging buffer, with no Python per sample."""

import math
from contextlib import suppress

import numpy as np

from ...augment.augmenter import Augmenter
from ...augment.steps import STEP_WIDTH
from ...crops import MIRRORED
from ...errors import SAMPLE_ERRORS
from ..base import BatchRequest
from ..cpu import write_target
from ..settings import BackendSettings
from . import regions
from .capacity import estimate_capacity
from .descriptors import CROP, GROUP, IMAGE
from .records import PADDING_BYTES, RECORD_ALIGNMENT, read_heads, read_tile_rows

SCRATCH_BYTES = 1 << 30
"""The limit of the kernels' intermediate buffers. It also keeps their indices within int32."""
_ALIGNMENT = 256


class Stager:
    """A staging buffer holds one value of `layout`, then the compressed bytes."""

    def __init__(
        self,
        settings: BackendSettings,
        augmenter: Augmenter | None,
        resident_images: np.ndarray | None,
    ) -> None:
        """With `resident_images`, the records are on the device and only tables are staged."""
        reader, plan = settings.reader, settings.plan
        assert reader.pack
        self._reader, self._pack, self._augmenter = reader, reader.pack, augmenter
        self._resident_images, self._is_bicubic = (
            resident_images,
            settings.interpolation == "bicubic",
        )
        self._images_per_frame = reader.shape[-1] if reader.kind == "flow" else 1
        row_count = min(plan.batch_size, plan.samples)
        image_count = row_count * reader.records_per_sample
        self.layout = _create_layout(
            row_count, image_count, augmenter.step_count if augmenter else 0
        )
        record_bytes = 0
        if resident_images is None:
            record_bytes = estimate_capacity(settings).record_bytes + RECORD_ALIGNMENT * image_count
        self.staging_bytes = _align(self.layout.itemsize + record_bytes + PADDING_BYTES)

    def get_tables(self, staging: np.ndarray) -> np.void:
        return staging[: self.layout.itemsize].view(self.layout)[0]

    def stage_batch(self, request: BatchRequest, is_excluded: np.ndarray) -> np.ndarray:
        """Stage the samples that the kernels can decode, and return a mask of their rows."""
        tables, row_count = self.get_tables(request.staging), len(request.indices)
        tables["used_bytes"], tables["group_count"], tables["is_staged"] = (
            self.layout.itemsize,
            0,
            0,
        )
        if self._augmenter:
            tables["steps"][:row_count] = self._augmenter.sample_steps(
                request.epoch, request.positions
            )
        # A bad annotation sends the whole batch to the `cpu` path, which names the sample.
        with suppress(*SAMPLE_ERRORS):
            self._stage_samples(request, is_excluded, tables)
        return tables["is_staged"][:row_count]

    def _stage_samples(
        self, request: BatchRequest, is_excluded: np.ndarray, tables: np.void
    ) -> None:
        reader, rng = self._reader, request.rng.copy()
        buffer, end = request.staging[:-PADDING_BYTES], self.layout.itemsize
        records, image_indices = np.unique(
            reader.find_records(request.indices, rng), return_inverse=True
        )
        image_indices = image_indices.reshape(len(request.indices), -1)
        if records[0] < 0:
            return
        if self._resident_images is None:
            images, end = read_heads(self._pack, records, buffer, end)
        else:
            images = self._resident_images[records]

        source_sizes = regions.get_upright_sizes(images, image_indices)
        rows = np.flatnonzero((source_sizes[:, 0] > 0) & ~is_excluded)
        if not len(rows):
            return
        indices, image_indices, source_sizes = (
            request.indices[rows],
            image_indices[rows],
            source_sizes[rows],
        )
        geometry = reader.sample_geometry(indices, source_sizes, rng.select_rows(rows))
        size = reader.get_size(indices.item(0))
        if geometry.warps is None:
            crops = regions.describe_resizes(geometry.crops, source_sizes, size, self._is_bicubic)
        else:
            crops = regions.describe_warps(geometry.warps, source_sizes, size)
        crops["output_offset"] = rows * reader.sample_bytes
        regions.set_regions(images, image_indices, crops, SCRATCH_BYTES)
        if self._resident_images is None:
            end = read_tile_rows(self._pack, images, buffer, end)

        is_complete = images["height"][image_indices].all(1)
        if not is_complete.all():
            image_indices, crops = image_indices[is_complete], crops[is_complete]
        tables["group_count"] = regions.write_tables(
            *(images, image_indices, crops),
            *(math.prod(size) * reader.shape[-1], self._images_per_frame, SCRATCH_BYTES),
            *(tables["images"], tables["crops"], tables["groups"]),
        )
        tables["size"], tables["is_warp"] = size, geometry.warps is not None
        tables["used_bytes"], tables["is_staged"][rows] = end, is_complete
        request.mirrored[rows] = geometry.crops[:, 1, MIRRORED]
        for row, target in zip(rows, geometry.targets, strict=False):
            write_target(target, request.rows[row, math.prod(reader.shape) :])


def _create_layout(row_count: int, image_count: int, step_count: int) -> np.dtype:
    fields = {
        "used_bytes": np.dtype("<i8"),
        "group_count": np.dtype("<i8"),
        "size": np.dtype(("<i8", (2,))),
        "is_warp": np.dtype("?"),
        "is_staged": np.dtype(("?", (row_count,))),
        "groups": np.dtype((GROUP, (image_count,))),
        "images": np.dtype((IMAGE, (image_count,))),
        "crops": np.dtype((CROP, (image_count,))),
        "steps": np.dtype(("<f4", (row_count, step_count, STEP_WIDTH))),
    }
    # Triton specializes a kernel on the alignment of its pointers.
    *offsets, size = np.cumsum([0, *(_align(dtype.itemsize) for dtype in fields.values())]).tolist()
    return np.dtype(
        {
            "names": list(fields),
            "formats": list(fields.values()),
            "offsets": offsets,
            "itemsize": size,
        }
    )


def _align(size: int) -> int:
    return size + -size % _ALIGNMENT
