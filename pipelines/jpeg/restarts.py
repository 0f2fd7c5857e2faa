"""Copies a sequential Huffman-coded scan with a new restart interval.

The input is a user's file: invalid data raises ValueError before any out-of-bounds access.
"""

import numba
import numpy as np

from .entropy import (
    BLOCK_WORDS,
    lookup_symbol,
    pad_to_byte,
    peek_bits,
    read_dc_difference,
    stuff_tiles,
    unstuff_scan,
    write_bits,
    write_dc_difference,
)
from .splice import BYTES_IN


@numba.njit((BYTES_IN, numba.uint16[:, ::1], numba.int64[:, ::1], *[numba.int64] * 3), cache=True)
def insert_restarts(
    scan: np.ndarray,
    tables: np.ndarray,
    blocks: np.ndarray,
    old_interval: int,
    interval: int,
    tiles: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Copy `scan` with a restart every `interval` MCUs. AC bits pass unchanged.

    `blocks` lists the (component, DC table, AC table) of each block in an MCU.
    """
    source, source_bits = unstuff_scan(scan)
    block_count = tiles * interval * len(blocks)
    if 2 * block_count > source_bits:
        raise ValueError("too few bits for the declared size")
    # A block grows by at most its new DC value, 20 bits, and a tile by its padding.
    target = np.zeros(len(source) + block_count + BLOCK_WORDS, np.uint32)
    ends = np.empty(tiles, np.int64)
    old_dc, new_dc = np.zeros(3, np.int64), np.zeros(3, np.int64)
    read = written = since_restart = 0

    for tile in range(tiles):
        new_dc[:] = 0
        for _ in range(interval):
            if since_restart == old_interval != 0:
                old_dc[:] = 0
                read, since_restart = read + 7 & ~7, 0
            since_restart += 1

            for block in range(len(blocks)):
                component, ac_table = blocks[block, 0], blocks[block, 2]
                difference, read = read_dc_difference(source, read, tables, blocks[block, 1])
                old_dc[component] += difference
                difference = old_dc[component] - new_dc[component]
                written = write_dc_difference(target, written, difference)
                new_dc[component] = old_dc[component]

                start, coefficient = read, 1
                while coefficient < 64:
                    entry = lookup_symbol(tables, ac_table, peek_bits(source, read))
                    read += (entry >> 8) + (entry & 15)
                    if entry & 15 == 0 and entry & 0xFF != 0xF0:
                        break
                    coefficient += (entry >> 4 & 15) + 1
                if entry == 0 or read > source_bits:
                    raise ValueError("bad AC code, or the scan ends early")
                for bit in range(start, read, 32):
                    length = min(read - bit, 32)
                    written = write_bits(
                        target, written, peek_bits(source, bit) >> 32 - length, length
                    )

        written = pad_to_byte(target, written)
        ends[tile] = written >> 3
    return stuff_tiles(target, ends)
