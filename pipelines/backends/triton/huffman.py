"""Kernels that turn tiles into DCT coefficients, with one GPU lane per tile.

The host has validated every descriptor, table and tile length. The entropy-coded bytes are
arbitrary: a lane reads only its own tile, writes only its own blocks, and always terminates.
"""

import triton
import triton.language as tl

from ...packs.image_headers import TILED_HEADER
from . import descriptors
from .fields import IMAGE_STRIDE, load_image_field, load_image_offset

_LOOKUP_SIZE = tl.constexpr(descriptors.LOOKUP_SIZE)
_TABLE_COUNT = tl.constexpr(descriptors.HUFFMAN_TABLE_COUNT)
_DC_TABLE = tl.constexpr(descriptors.HUFFMAN_TABLE_COUNT - 1)
_TILE_LENGTHS_OFFSET = tl.constexpr(TILED_HEADER.itemsize)
PREPARE_TASK_COUNT = descriptors.HUFFMAN_TABLE_COUNT + 2
# A lookup index is the exponent and the top 7 mantissa bits of float(~next_16_bits), which are the
# count of leading ones and the 7 bits after the first zero. One load resolves any code length.
_INDEX_BIAS = tl.constexpr(127 * 128)
# float(1) has no mantissa bits, so no code maps to this index.
_INVALID_INDEX = tl.constexpr(1)


@triton.jit
def _build_lookup_table(counts: tl.tensor, entries: tl.tensor, is_dc: tl.tensor) -> None:
    """An entry is `zigzag advance << 9 | value bits << 5 | total bits`, or 0 if no code matches."""
    indices = tl.arange(0, _LOOKUP_SIZE)
    bits = 0xFFFF - ((indices + _INDEX_BIAS) << 16).to(tl.float32, bitcast=True).to(tl.int32)
    # Left-aligned in 16 bits, the codes of each length follow those of the length before.
    code_length, symbol_index = tl.full(indices.shape, 1, tl.int32), tl.zeros_like(indices)
    for length in tl.static_range(1, 17):
        count = tl.load(counts + (length - 1)).to(tl.int32)
        rank = bits >> (16 - length)
        code_length += (rank >= count).to(tl.int32)
        symbol_index += tl.minimum(tl.maximum(rank, 0), count)
        bits -= count << (16 - length)
    is_code = (code_length <= 16) & (indices != _INVALID_INDEX)
    symbol = tl.load(counts + 16 + symbol_index, is_code, 0).to(tl.int32)
    run, value_bits = symbol >> 4, symbol & 15
    advance = tl.where(is_dc, 1, tl.where((value_bits == 0) & (run != 15), 64, run + 1))
    entry = advance << 9 | value_bits << 5 | (code_length + value_bits)
    tl.store(entries + indices, tl.where(is_code, entry, 0).to(tl.uint16))


@triton.jit
def _reorder_quantization_tables(
    head: tl.tensor, image: tl.tensor, block_order: tl.tensor, output: tl.tensor
) -> None:
    zigzag = tl.arange(0, 64)
    targets = tl.load(block_order + zigzag).to(tl.int32)
    for component in tl.static_range(3):
        table = head + load_image_field(image + component, "quantization_tables")
        is_16_bit = tl.load(table).to(tl.int32) >> 4
        low = tl.load(table + 1 + is_16_bit + (zigzag << is_16_bit)).to(tl.int32)
        high = tl.load(table + 1 + 2 * zigzag, is_16_bit != 0, 0).to(tl.int32)
        tl.store(output + 64 * component + targets, high << 8 | low)


@triton.jit
def _locate_tiles(
    head: tl.tensor, image: tl.tensor, image_index: tl.tensor, tiles: tl.tensor
) -> None:
    """Write two words per tile of the region: its offset, and `image index << 16 | length`."""
    across, column_count = (
        load_image_field(image, "tiles_across"),
        load_image_field(image, "column_count"),
    )
    first_row, first_column = (
        load_image_field(image, "first_row"),
        load_image_field(image, "first_column"),
    )
    end = (first_row + load_image_field(image, "row_count")) * across
    offset = load_image_offset(image, "scan_offset")
    tile_start = load_image_field(image, "tile_start")
    first = end * 0
    while first < end:
        indices = first + tl.arange(0, _LOOKUP_SIZE // 4)
        length_bytes = head + _TILE_LENGTHS_OFFSET + 2 * indices
        lengths = tl.load(length_bytes, indices < end, 0).to(tl.int32)
        lengths |= tl.load(length_bytes + 1, indices < end, 0).to(tl.int32) << 8
        row, column = indices // across - first_row, indices % across - first_column
        is_needed = (indices < end) & (row >= 0) & (column >= 0) & (column < column_count)
        output = tiles + 2 * (tile_start + row * column_count + column)
        tl.store(output, offset + (tl.cumsum(lengths, 0) - lengths), is_needed)
        tl.store(output + 1, image_index.to(tl.int64) << 16 | lengths, is_needed)
        offset += tl.sum(lengths)
        first += _LOOKUP_SIZE // 4


@triton.jit(do_not_specialize=["first_image"])
def prepare_images(
    records: tl.tensor,
    images: tl.tensor,
    first_image: tl.tensor,
    block_order: tl.tensor,
    lookup_tables: tl.tensor,
    quantization_tables: tl.tensor,
    tiles: tl.tensor,
    errors: tl.tensor,
) -> None:
    """Expand each image's tables. The grid is images × PREPARE_TASK_COUNT."""
    index, task = tl.program_id(0), tl.program_id(1)
    image = images + (first_image + index) * IMAGE_STRIDE
    head = records + load_image_offset(image, "head_offset")
    if task < _TABLE_COUNT:
        counts = head + load_image_field(image + task, "huffman_tables")
        entries = lookup_tables + (index * _TABLE_COUNT + task) * _LOOKUP_SIZE
        _build_lookup_table(counts, entries, task == _DC_TABLE)
    elif task == _TABLE_COUNT:
        _reorder_quantization_tables(head, image, block_order, quantization_tables + index * 192)
        tl.store(errors + first_image + index, 0)
    else:
        _locate_tiles(head, image, index, tiles)


@triton.jit
def _remove_stuffing(
    word: tl.tensor, byte_count: tl.tensor, follows_ff: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Drop the byte after each 0xFF from the first `byte_count` bytes of `word`.

    Return the data, its bit count, whether it ends in 0xFF, and the OR of the dropped bytes.
    """
    data = tl.zeros_like(word)
    bit_count, dropped = tl.zeros_like(byte_count), data
    for index in tl.static_range(4):
        byte = (word >> 8 * index) & 0xFF
        is_present = byte_count > index
        is_data = is_present & ~follows_ff
        data = tl.where(is_data, data << 8 | byte, data)
        bit_count += tl.where(is_data, 8, 0)
        dropped = tl.where(is_present & follows_ff, dropped | byte, dropped)
        follows_ff = tl.where(is_present, byte == 0xFF, follows_ff)
    return data, bit_count, follows_ff, dropped


@triton.jit(do_not_specialize=["first_image", "tile_count"])
def decode_tiles(
    records: tl.tensor,
    record_words: tl.tensor,
    images: tl.tensor,
    first_image: tl.tensor,
    tiles: tl.tensor,
    tile_count: tl.tensor,
    block_order: tl.tensor,
    lookup_tables: tl.tensor,
    coefficients: tl.tensor,
    errors: tl.tensor,
    LANES: tl.constexpr,
    SYMBOLS_PER_REFILL: tl.constexpr,
) -> None:
    """Write nonzero coefficients into a zeroed buffer, and flag the images with invalid tiles."""
    tile = tl.program_id(0) * LANES + tl.arange(0, LANES)
    is_tile = tile < tile_count
    offset = tl.load(tiles + 2 * tile, is_tile, 0)
    index_and_length = tl.load(tiles + 2 * tile + 1, is_tile, 0)
    image_index = (index_and_length >> 16).to(tl.int32)
    image = images + (first_image + image_index) * IMAGE_STRIDE
    blocks_per_mcu = load_image_field(image, "blocks_per_mcu")
    luma_blocks = load_image_field(image, "luma_x") * load_image_field(image, "luma_y")
    blocks_per_tile = load_image_field(image, "mcus_per_tile") * blocks_per_mcu
    block = load_image_field(image, "block_start")
    block += (tile - load_image_field(image, "tile_start")) * blocks_per_tile
    end_block = tl.where(is_tile, block + blocks_per_tile, block)
    tables = lookup_tables + image_index * (_TABLE_COUNT * _LOOKUP_SIZE)

    bytes_left = (index_and_length & 0xFFFF).to(tl.int32) - 2  # Without the marker.
    is_invalid = tl.load(records + offset + bytes_left, is_tile, 0xFF) != 0xFF
    # Two aligned words cover any four bytes. The record buffer has padding for the last loads.
    words, word_shift = record_words + (offset >> 2), ((offset & 3) * 8).to(tl.uint64)
    low_word, high_word = tl.load(words, is_tile, 0), tl.load(words + 1, is_tile, 0)
    follows_ff = tl.zeros((LANES,), tl.int1)
    bit_buffer = tl.zeros((LANES,), tl.uint64)  # Left-aligned.
    zeros = tl.zeros((LANES,), tl.int32)
    bit_count, zigzag, block_in_mcu, dc_y, dc_cb, dc_cr = zeros, zeros, zeros, zeros, zeros, zeros

    while tl.max(end_block - block) > 0:
        is_refilled = (bit_count <= 32) & (bytes_left > 0)
        word = ((high_word.to(tl.uint64) << 32 | low_word.to(tl.uint64)) >> word_shift).to(
            tl.uint32
        )
        byte_count = tl.where(is_refilled, bytes_left, 0)
        data, data_bits, follows_ff, dropped = _remove_stuffing(word, byte_count, follows_ff)
        is_invalid |= dropped != 0
        bit_count += data_bits
        bit_buffer |= data.to(tl.uint64) << ((64 - bit_count) & 63).to(tl.uint64)
        bytes_left -= tl.where(is_refilled, 4, 0)
        words += is_refilled.to(tl.int32)
        low_word = tl.where(is_refilled, high_word, low_word)
        high_word = tl.load(words + 1, is_refilled, high_word)

        for symbol in tl.static_range(SYMBOLS_PER_REFILL):
            bits = (bit_buffer >> 32).to(tl.uint32)
            inverted = (bits >> 16) ^ 0xFFFF
            index = (inverted.to(tl.float32).to(tl.int32, bitcast=True) >> 16) - _INDEX_BIAS
            index = tl.where(inverted == 0, _INVALID_INDEX, index)
            component = tl.maximum(block_in_mcu - luma_blocks + 1, 0)
            is_dc = zigzag == 0
            table = tl.where(is_dc, _DC_TABLE, component)
            entry = tl.load(tables + (table * _LOOKUP_SIZE + index)).to(tl.int32)
            is_decoded = (block < end_block) & (entry != 0) & ((entry & 31) <= bit_count)
            if symbol == 0:
                # A lane that can neither refill nor decode stops, which bounds the loop.
                is_stuck = (block < end_block) & ~is_decoded & ~is_refilled
                is_invalid |= is_stuck
                end_block = tl.where(is_stuck, block, end_block)

            entry = tl.where(is_decoded, entry, 0)
            total_bits, value_mask = entry & 31, (1 << ((entry >> 5) & 15)) - 1
            raw = ((bits >> 1).to(tl.int32) >> (31 - total_bits)) & value_mask
            value = tl.where(2 * raw > value_mask, raw, raw - value_mask)
            bit_buffer <<= total_bits.to(tl.uint64)
            bit_count -= total_bits

            value += tl.where(
                is_dc, tl.where(component == 0, dc_y, tl.where(component == 1, dc_cb, dc_cr)), 0
            )
            dc_y = tl.where(is_dc & (component == 0), value, dc_y)
            dc_cb = tl.where(is_dc & (component == 1), value, dc_cb)
            dc_cr = tl.where(is_dc & (component == 2), value, dc_cr)

            zigzag += entry >> 9
            is_stored = is_decoded & (value != 0)
            # As in libjpeg, a run that overshoots the block writes its last coefficient.
            target = tl.load(block_order + (tl.minimum(zigzag, 64) - 1), is_stored, 0).to(tl.int32)
            tl.store(coefficients + (block * 64 + target), value.to(tl.int16), is_stored)
            is_block_end = zigzag >= 64
            zigzag = tl.where(is_block_end, 0, zigzag)
            block += is_block_end.to(tl.int32)
            block_in_mcu += is_block_end.to(tl.int32)
            block_in_mcu = tl.where(block_in_mcu == blocks_per_mcu, 0, block_in_mcu)

    # Only padding bits, and a stuffed zero, may remain before the marker.
    is_invalid |= (bit_count >= 8) | (bytes_left > follows_ff.to(tl.int32))
    tl.store(errors + first_image + image_index, 1, is_tile & is_invalid)
