"""Encodes DCT coefficients as one interleaved baseline scan with optimal AC Huffman tables."""

import numba
import numpy as np

from .entropy import encode_amplitude, pad_to_byte, stuff_tiles, write_bits, write_dc_difference

_END_OF_BLOCK, _SIXTEEN_ZEROS = 0x00, 0xF0
_MAX_CODE_LENGTH = 16


def encode_scan(blocks: np.ndarray, mcu_components: list[int]) -> tuple[list[bytes], bytes]:
    """Return the AC tables (luma, then any chroma) and the scan's data, which ends with EOI.

    DC differences use `DC_TABLE`. Raise ValueError for a coefficient outside the baseline range.
    """
    components = np.array(mcu_components)
    frequencies = np.zeros((2 if components.any() else 1, 256), np.int64)
    codes, lengths = np.zeros_like(frequencies), np.zeros_like(frequencies)
    _encode_blocks(blocks, components, frequencies, codes, lengths, np.empty(0, np.uint32))

    tables = [build_optimal_table(row) for row in frequencies]
    for index, table in enumerate(tables):
        codes[index], lengths[index] = _assign_codes(table)
    max_bits = 20 * len(blocks) + (frequencies * (lengths + np.arange(256) % 16)).sum()
    words = np.zeros(max_bits // 32 + 3, np.uint32)
    byte_count = _encode_blocks(blocks, components, frequencies, codes, lengths, words)
    return tables, stuff_tiles(words, np.array([byte_count]))[0].tobytes()


def build_optimal_table(frequencies: np.ndarray) -> bytes:
    """Return the DHT table of a minimal code for the symbols' `frequencies`, by package-merge.

    The table satisfies `has_short_suffixes`: the code is complete, so each unassigned prefix
    leads to a symbol, and baseline JPEG has only 162 AC symbols.
    """
    symbols = np.argsort(frequencies, kind="stable")[np.count_nonzero(frequencies == 0) :]
    # A leaf of weight 0 reserves the all-ones code, which JPEG forbids.
    weights = np.concatenate([[0], frequencies[symbols]])
    packages, leaf_masks = weights[:0], []
    for _ in range(_MAX_CODE_LENGTH):
        items = np.concatenate([weights, packages])
        order = np.argsort(items, kind="stable")
        leaf_masks.append(order < len(weights))
        packages = items[order[:-1:2]] + items[order[1::2]]

    lengths = np.zeros(len(weights), np.int64)
    selected_count = 2 * len(symbols)
    for is_leaf in reversed(leaf_masks):
        leaf_count = int(is_leaf[:selected_count].sum())
        lengths[:leaf_count] += 1
        selected_count = 2 * (selected_count - leaf_count)
    counts = np.bincount(lengths[1:], minlength=_MAX_CODE_LENGTH + 1)[1:]
    return bytes(counts.tolist() + symbols[::-1].tolist())


def _assign_codes(table: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Return the canonical code and the code length of each of the 256 symbols."""
    codes, lengths = np.zeros((2, 256), np.int64)
    symbols = list(table[16:])
    lengths[symbols] = np.repeat(np.arange(1, _MAX_CODE_LENGTH + 1), list(table[:16]))
    spans = 1 << _MAX_CODE_LENGTH - lengths[symbols]
    codes[symbols] = np.cumsum(spans) // spans - 1
    return codes, lengths


@numba.njit(cache=True)
def _encode_blocks(
    blocks: np.ndarray,
    components: np.ndarray,
    frequencies: np.ndarray,
    codes: np.ndarray,
    lengths: np.ndarray,
    words: np.ndarray,
) -> int:
    """Write the scan to `words` and return its byte count; if `words` is empty, count symbols."""
    is_counting = len(words) == 0
    predictors = np.zeros(3, np.int64)
    indices = np.empty(64, np.int64)
    bit = 0
    for block in range(len(blocks)):
        component = components[block % len(components)]
        table = np.uint64(component > 0)
        if not is_counting:
            bit = write_dc_difference(words, bit, blocks[block, 0] - predictors[component])
            predictors[component] = blocks[block, 0]

        # Listing the nonzero coefficients first avoids an unpredictable branch on each.
        nonzero_count = 0
        for index in range(1, 64):
            indices[np.uint64(nonzero_count)] = index
            nonzero_count += blocks[block, index] != 0

        index = position = 0
        while index < 63:
            amplitude = size = 0
            if position == nonzero_count:
                symbol, index = _END_OF_BLOCK, 63
            elif indices[position] - index > 16:
                symbol, index = _SIXTEEN_ZEROS, index + 16
            else:
                zero_run, index = indices[position] - index - 1, indices[position]
                # In int16, abs(-32768) is negative and the size loop would not terminate.
                value = np.int64(blocks[block, index])
                amplitude, size = encode_amplitude(value)  # type: ignore[arg-type]
                if size > 10:
                    raise ValueError("AC coefficient exceeds 10 bits")
                symbol, position = zero_run << 4 | size, position + 1
            if is_counting:
                frequencies[table, symbol] += 1
            else:
                code = codes[table, symbol] << size | amplitude
                bit = write_bits(words, bit, code, lengths[table, symbol] + size)
    return pad_to_byte(words, bit) >> 3
