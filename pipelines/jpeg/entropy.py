"""Bit I/O and Huffman tables for entropy-coded scans. Every function compiles on first use.

The bit reader and writer do not check bounds: their callers do, once per block.
"""

from collections.abc import Iterable

import numba
import numpy as np

from .header import END_OF_IMAGE, RESTART_0

# A restart resets the DC predictor, so differences of any size can occur. This is the JPEG
# standard's luminance table, which has all twelve; an optimised table may not.
DC_TABLE = bytes([0, 1, 5, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, *range(12)])
_DC_CODE = np.array([0, 2, 3, 4, 5, 6, 14, 30, 62, 126, 254, 510])
_DC_CODE_LENGTH = np.array([2, 3, 3, 3, 3, 3, 4, 5, 6, 7, 8, 9])

# Most codes are this short, and a table of them stays in the first-level cache.
_SHORT_BITS = 10
_SHORT_ENTRIES = 1 << _SHORT_BITS
# A block is 64 symbols of at most 31 bits, so bounds are checked once a block, with this slack.
BLOCK_WORDS = 68
# The GPU decoder indexes its tables by a code's count of leading ones and this many further bits.
MAX_SUFFIX_BITS = 7


@numba.njit(cache=True)
def has_short_suffixes(counts: np.ndarray) -> bool:
    """Whether every code has at most `MAX_SUFFIX_BITS` bits after its first zero bit.

    `counts` holds the number of codes of each length from 1 to 16. The result is also False
    for an overfull table and for one that uses an all-ones code.
    """
    if len(counts) != 16:
        return False
    free_codes = 1
    for index in range(16):
        count = int(counts[index])
        free_codes *= 2
        # The first code of a length has the longest suffix. It is the complement of
        # `free_codes - 1`, whose highest set bit is therefore the code's first zero.
        if count and (count >= free_codes or free_codes > 2 << MAX_SUFFIX_BITS):
            return False
        free_codes -= count
    return True


@numba.njit(cache=True)
def _build_decoding_table(table: np.ndarray) -> np.ndarray:
    """Map the next 10, then 16, bits to `code length << 8 | symbol`; 0 where no code matches."""
    if len(table) < 16 or len(table) != 16 + table[:16].sum():
        raise ValueError("incomplete Huffman table")
    entries = np.zeros(_SHORT_ENTRIES + (1 << 16), np.uint16)
    short, full = entries[:_SHORT_ENTRIES], entries[_SHORT_ENTRIES:]
    start, symbol_at = 0, 16
    for length in range(1, 17):
        for _ in range(table[length - 1]):
            end = start + (1 << 16 - length)
            if end > len(full):
                raise ValueError("overfull Huffman table")
            entry = length << 8 | table[symbol_at]
            if length <= _SHORT_BITS:
                short[start >> 16 - _SHORT_BITS : end >> 16 - _SHORT_BITS] = entry
            else:
                full[start:end] = entry
            start, symbol_at = end, symbol_at + 1
    return entries


def stack_decoding_tables(tables: Iterable[bytes]) -> np.ndarray:
    """Return the array for `lookup_symbol`, with one row for each of the DHT `tables`."""
    return np.stack([_build_decoding_table(np.frombuffer(table, np.uint8)) for table in tables])


@numba.njit(inline="always")
def peek_bits(words: np.ndarray, bit: int) -> int:
    """The 32 bits that start at `bit`."""
    at = np.uint64(bit >> 5)
    pair = np.int64(words[at]) << 32 | np.int64(words[at + np.uint64(1)])
    return pair >> 32 - (bit & 31) & 0xFFFFFFFF  # type: ignore[return-value]


@numba.njit(inline="always")
def write_bits(words: np.ndarray, bit: int, value: int, length: int) -> int:
    """Append up to 32 bits to a zeroed buffer."""
    at = np.uint64(bit >> 5)
    pair = value << 64 - length - (bit & 31)
    words[at] |= pair >> 32 & 0xFFFFFFFF
    words[at + np.uint64(1)] = pair & 0xFFFFFFFF
    return bit + length


@numba.njit(inline="always")
def lookup_symbol(tables: np.ndarray, table: int, bits: int) -> int:
    entry = tables[np.uint64(table), np.uint64(bits >> 32 - _SHORT_BITS)]
    if entry == 0:
        entry = tables[np.uint64(table), np.uint64(_SHORT_ENTRIES + (bits >> 16))]
    return np.int64(entry)  # type: ignore[return-value]


@numba.njit(inline="always")
def pad_to_byte(words: np.ndarray, bit: int) -> int:
    padding = -bit & 7
    return write_bits(words, bit, (1 << padding) - 1, padding) if padding else bit


@numba.njit(inline="always")
def decode_amplitude(bits: int, code_length: int, size: int) -> int:
    """Return the signed value of the `size` bits that follow a code in the 32-bit `bits`."""
    value = bits >> 32 - code_length - size & (1 << size) - 1
    return value - ((1 << size) - 1) * (2 * value < 1 << size)


@numba.njit(inline="always")
def encode_amplitude(value: int) -> tuple[int, int]:
    """Return the bits that encode the signed `value`, and their count."""
    size = 0
    while abs(value) >> size:
        size += 1
    return value - (value < 0) & (1 << size) - 1, size


@numba.njit(inline="always")
def read_dc_difference(
    words: np.ndarray, bit: int, tables: np.ndarray, table: int
) -> tuple[int, int]:
    """Return the DC difference at `bit`, and the bit offset after it."""
    bits = peek_bits(words, bit)
    entry = lookup_symbol(tables, table, bits)
    length, size = entry >> 8, entry & 0xFF
    if entry == 0 or size > 11:
        raise ValueError("invalid DC code")
    return decode_amplitude(bits, length, size), bit + length + size


@numba.njit(inline="always")
def write_dc_difference(words: np.ndarray, bit: int, difference: int) -> int:
    """Append `difference`, coded with `DC_TABLE` in at most 20 bits."""
    amplitude, size = encode_amplitude(difference)
    if size > 11:
        raise ValueError("DC difference exceeds 11 bits")
    return write_bits(words, bit, _DC_CODE[size] << size | amplitude, _DC_CODE_LENGTH[size] + size)


@numba.njit(cache=True)
def unstuff_scan(scan: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the scan's bits as 32-bit words, without stuffing or restarts, and their count."""
    plain = np.zeros((len(scan) // 4 + BLOCK_WORDS) * 4, np.uint8)
    count = at = 0
    while at + 1 < len(scan):
        byte = scan[np.uint64(at)]
        at += 1
        if byte == 0xFF:
            marker = scan[at]
            at += 1
            if RESTART_0 <= marker < RESTART_0 + 8:
                continue
            if marker == 0xFF:  # A fill byte, which may precede any marker.
                at -= 1
                continue
            if marker:
                break
        plain[np.uint64(count ^ 3)] = byte  # Big-endian words, on a little-endian host.
        count += 1
    return plain.view(np.uint32), 8 * count


@numba.njit(cache=True)
def stuff_tiles(words: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the tiles that end at the bytes `ends`, stuffed and marked, and their lengths."""
    plain = words.view(np.uint8)
    out = np.empty(2 * ends[-1] + 2 * len(ends), np.uint8)
    lengths = np.empty(len(ends), np.uint16)
    source = at = 0
    for tile in range(len(ends)):
        start = at
        while source < ends[tile]:
            byte = plain[np.uint64(source ^ 3)]
            out[np.uint64(at)], out[np.uint64(at + 1)] = byte, 0
            at += 1 + (byte == 0xFF)
            source += 1
        out[at], out[at + 1] = 0xFF, RESTART_0 + tile % 8
        at += 2
        lengths[tile] = at - start
    out[at - 1] = END_OF_IMAGE
    return out[:at], lengths
