"""Decodes one progressive or sequential scan into DCT coefficients (ITU-T T.81, annexes F and G).

The input is a user's file: invalid data raises ValueError before any out-of-bounds access.
"""

import numba
import numpy as np

from .entropy import decode_amplitude, lookup_symbol, peek_bits, read_dc_difference, unstuff_scan


@numba.njit(inline="always")
def _read_ac_symbol(
    words: np.ndarray, bit: int, tables: np.ndarray, table: int
) -> tuple[int, int, int]:
    """Return the symbol's zero run, its coefficient or 0, and the bit offset after both."""
    bits = peek_bits(words, bit)
    entry = lookup_symbol(tables, table, bits)
    if entry == 0:
        raise ValueError("invalid AC code")
    length, size = entry >> 8, entry & 15
    return entry >> 4 & 15, decode_amplitude(bits, length, size), bit + length + size


@numba.njit(inline="always")
def _read_eob_run(words: np.ndarray, bit: int, exponent: int) -> tuple[int, int]:
    """Return the number of blocks that an end-of-band symbol ends, and the next bit offset."""
    return (1 << exponent) + (peek_bits(words, bit) >> 32 - exponent), bit + exponent


@numba.njit(cache=True)
def decode_scan(
    data: np.ndarray,
    coefficients: np.ndarray,
    block_indices: np.ndarray,
    mcu_blocks: np.ndarray,
    tables: np.ndarray,
    restart_interval: int,
    band_start: int,
    band_end: int,
    shift: int,
    is_refinement: bool,
) -> None:
    """Add the scan in `data` to `coefficients`, which has one row per block, in zigzag order.

    `block_indices[mcu, slot]` is a row of `coefficients`, and `mcu_blocks[slot]` is that block's
    (component, DC table, AC table). The caller ensures `0 <= band_start <= band_end <= 63`.
    """
    words, bit_count = unstuff_scan(data)
    predictors = np.zeros(3, np.int64)
    is_sequential = band_start == 0 and band_end > 0
    bit = eob_run = 0

    for mcu in range(len(block_indices)):
        if restart_interval and mcu % restart_interval == 0:
            predictors[:] = 0
            bit, eob_run = bit + 7 & ~7, 0
        for slot in range(len(mcu_blocks)):
            block = np.uint64(block_indices[mcu, slot])
            component, ac_table = mcu_blocks[slot, 0], mcu_blocks[slot, 2]
            if band_start == 0 and is_refinement:
                coefficients[block, 0] |= peek_bits(words, bit) >> 31 << shift
                bit += 1
            elif band_start == 0:
                difference, bit = read_dc_difference(words, bit, tables, mcu_blocks[slot, 1])
                predictors[component] += difference
                coefficients[block, 0] = predictors[component] << shift

            index = max(band_start, 1)
            while index <= band_end:
                zero_run = value = 0
                if eob_run == 0:
                    zero_run, value, bit = _read_ac_symbol(words, bit, tables, ac_table)
                    if value == 0 and zero_run < 15:
                        eob_run, bit = _read_eob_run(words, bit, 0 if is_sequential else zero_run)
                if eob_run:
                    # A run longer than any band skips the rest of this block.
                    zero_run, eob_run = 64, eob_run - 1

                if is_refinement:
                    # The run counts only zeros. Each other coefficient has one correction bit.
                    while index <= band_end:
                        previous = np.int64(coefficients[block, np.uint64(index)])
                        if previous:
                            correction = peek_bits(words, bit) >> 31 << shift
                            coefficients[block, np.uint64(index)] += np.sign(previous) * correction
                            bit += 1
                        elif zero_run:
                            zero_run -= 1
                        else:
                            break
                        index += 1
                else:
                    index += zero_run

                if value:
                    if index > band_end:
                        raise ValueError("AC coefficient index exceeds band_end")
                    coefficients[block, np.uint64(index)] = value << shift
                index += 1
            if bit > bit_count:
                raise ValueError("scan data ends before the last block")
