"""Launches the decoding kernels for a staged batch."""

import numpy as np
import torch
import triton

from . import huffman, pixels, resample
from .launch import choose_block_size
from .regions import count_scratch_bytes

# Elements per program and warps per program, on a GPU.
PREPARE_WARPS = 8
HUFFMAN_LANES, HUFFMAN_WARPS = 32, 1
IDCT_BLOCKS, IDCT_WARPS = 16, 4
COLOR_PIXELS, COLOR_WARPS = 512, 4
RESAMPLE_OUTPUTS, RESAMPLE_WARPS = 512, 4
SYMBOLS_PER_REFILL = 3
# A program loops this often over an average image, to amortize its descriptor loads.
ITERATIONS_PER_PROGRAM = 4
_SCRATCH_DTYPES = (torch.uint16, torch.int16, torch.int64, torch.int16, torch.uint8, torch.int32)
_SCRATCH_GRANULARITY = 64 << 20


class DeviceDecoder:
    """All calls must be on one stream, since they share the scratch memory."""

    def __init__(self, device: torch.device, is_bicubic: bool, channel_count: int) -> None:
        self._device, self._is_bicubic, self._channel_count = device, is_bicubic, channel_count
        self._block_order = torch.tensor(_compute_block_order(), dtype=torch.uint8, device=device)
        self._scratch = torch.empty(0, dtype=torch.uint8, device=device)

    def decode_group(
        self,
        group: np.void,
        records: torch.Tensor,
        images: torch.Tensor,
        crops: torch.Tensor,
        size: tuple[int, int],
        is_warp: bool,
        output: torch.Tensor,
        errors: torch.Tensor,
    ) -> None:
        """Write a GROUP's crops into `output`, and set `errors` to 1 for its invalid images."""
        first_image, image_count, first_crop, crop_count, *counts = group.item()
        tile_count, block_count, pixel_count = counts
        scratch = self._allocate_scratch(count_scratch_bytes(image_count, *counts))
        lookup_tables, quantization_tables, tiles, coefficients, samples, rgb = scratch

        coefficients.zero_()
        huffman.prepare_images[image_count, huffman.PREPARE_TASK_COUNT](
            *(records, images, first_image, self._block_order),
            *(lookup_tables, quantization_tables, tiles, errors),
            num_warps=PREPARE_WARPS,
        )
        lanes = choose_block_size(HUFFMAN_LANES, tile_count)
        huffman.decode_tiles[(-(-tile_count // lanes),)](
            *(records, records.view(torch.uint32), images, first_image, tiles, tile_count),
            *(self._block_order, lookup_tables, coefficients, errors, lanes, SYMBOLS_PER_REFILL),
            num_warps=HUFFMAN_WARPS,
        )
        blocks, programs = _divide_images(IDCT_BLOCKS, block_count, image_count)
        pixels.invert_dct[(image_count * programs,)](
            *(images, first_image, programs, quantization_tables, coefficients),
            *(samples.view(torch.uint64), blocks),
            num_warps=IDCT_WARPS,
        )
        pixels_per_program, programs = _divide_images(COLOR_PIXELS, pixel_count, image_count)
        pixels.convert_color[(image_count * programs,)](
            images, first_image, programs, samples, rgb, pixels_per_program, num_warps=COLOR_WARPS
        )
        outputs = choose_block_size(RESAMPLE_OUTPUTS, size[0] * size[1])
        resample.resample_crops[(crop_count * -(-size[0] * size[1] // outputs),)](
            *(crops, first_crop, rgb, output, *size, self._channel_count, int(is_warp)),
            *(self._is_bicubic, outputs),
            num_warps=RESAMPLE_WARPS,
        )

    def _allocate_scratch(self, sizes: tuple[int, ...]) -> list[torch.Tensor]:
        """Every size but the last is a multiple of 16, which keeps the buffers aligned."""
        total = sum(sizes)
        if total > len(self._scratch):
            # Growing in coarse steps leaves few freed blocks in torch's allocator.
            capacity = max(triton.next_power_of_2(total), _SCRATCH_GRANULARITY)
            # Released first, so that both buffers together never exceed the limit.
            self._scratch = self._scratch.new_empty(0)
            self._scratch = torch.empty(capacity, dtype=torch.uint8, device=self._device)
        parts = self._scratch.split([*sizes, len(self._scratch) - total])
        return [part.view(dtype) for part, dtype in zip(parts, _SCRATCH_DTYPES, strict=False)]


def _compute_block_order() -> list[int]:
    """Map zigzag indices to column-major ones, so that a lane loads a column in one instruction."""
    cells = sorted(np.ndindex(8, 8), key=lambda cell: (sum(cell), cell[1 - sum(cell) % 2]))
    return [column * 8 + row for row, column in cells]


def _divide_images(gpu_size: int, element_count: int, image_count: int) -> tuple[int, int]:
    """Return the elements per iteration, and the programs per image."""
    mean_count = -(-element_count // image_count)
    size = choose_block_size(gpu_size, mean_count)
    return size, -(-mean_count // (size * ITERATIONS_PER_PROGRAM))
