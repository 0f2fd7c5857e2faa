"""Keeps a pack's compressed records on the device, so that the host copies none of them again."""

from typing import Self

import numpy as np
import torch

from ...cache import budget
from ...packs.reader import Pack
from .descriptors import IMAGE
from .records import PADDING_BYTES, RECORD_ALIGNMENT, read_heads, read_tile_rows

_CHUNK_BYTES = 64 << 20


class ResidentRecords:
    """Each record is verified once, as it is uploaded. The `cpu` path reads any that fails."""

    def __init__(self, pack: Pack, claim: budget.Claim) -> None:
        self.claim = claim
        self.images = np.zeros(len(pack.extents), IMAGE)
        """The descriptor of each record, with offsets into `buffer`."""
        self.buffer = torch.empty(claim.size, dtype=torch.uint8, device=claim.device)
        sizes = _get_padded_sizes(pack)
        chunk_numbers = sizes.cumsum() // _CHUNK_BYTES
        chunk = np.empty(min(_CHUNK_BYTES + sizes.max(), claim.size), np.uint8)
        start = 0
        for records in np.split(np.arange(len(sizes)), np.flatnonzero(np.diff(chunk_numbers)) + 1):
            images, size = read_heads(pack, records, chunk, 0)
            images["row_count"] = -(-images["height"] // np.maximum(8 * images["luma_y"], 1))
            size = read_tile_rows(pack, images, chunk, size)
            self.buffer[start : start + size].copy_(torch.from_numpy(chunk[:size]))
            images["head_offset"] += start
            images["scan_offset"] += start
            self.images[records], start = images, start + size

    @classmethod
    def load_if_within_budget(
        cls, pack: Pack, device: torch.device, gpu_fraction: float
    ) -> Self | None:
        size = int(_get_padded_sizes(pack).sum()) + PADDING_BYTES
        claim = budget.claim(size + -size % 4, device, gpu_fraction)  # Kernels read whole words.
        return cls(pack, claim) if claim else None


def _get_padded_sizes(pack: Pack) -> np.ndarray:
    return pack.extents["size"].astype(np.int64) + RECORD_ALIGNMENT
