"""Reads the DCT coefficients and quantization tables of a JPEG with any number of scans."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from . import header as markers
from .entropy import stack_decoding_tables
from .header import AC_TABLE_FLAG, Header, iter_segments, parse_huffman_tables
from .scan_decoder import decode_scan

# Encoders write about ten scans. Each costs a pass over the image, however few bytes it has.
MAX_SCAN_COUNT = 256
_MAX_SHIFT = 13
_NOT_DECODED = -1
# Any marker but a restart. 0xFF 0x00 is a stuffed byte, and 0xFF 0xFF starts with a fill byte.
_SCAN_END = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")


class Coefficients(NamedTuple):
    blocks: np.ndarray
    """int16, one row of 64 per block in zigzag order; rows in the order of an interleaved scan."""
    quantization_tables: list[bytes]
    """Per component: 64 entries of one or two bytes."""


def read_coefficients(data: bytes, header: Header) -> Coefficients:
    """Raise ValueError if the file is invalid or has more than `MAX_SCAN_COUNT` scans."""
    reader = _CoefficientReader(header, len(data))
    for marker, body, scan_data in _iter_file_segments(data):
        if marker == markers.HUFFMAN_TABLES:
            reader.huffman_tables |= parse_huffman_tables([body])
        elif marker == markers.QUANTISATION_TABLES:
            reader.quantization_tables |= _parse_quantization_tables(body)
        elif marker == markers.RESTART_INTERVAL:
            reader.restart_interval = int.from_bytes(body[:2], "big")
        elif marker == markers.SCAN:
            reader.read_scan(body, scan_data)
    return reader.get_coefficients()


def _iter_file_segments(data: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """Yield each marker, its body and, for a scan, its data with the marker that follows."""
    offset = 2
    while not data.startswith(b"\xff\xd9", offset):
        start = offset
        for marker, body, end in iter_segments(data, start):
            offset, scan_data = end, b""
            if marker == markers.SCAN:
                if not (match := _SCAN_END.search(data, end)):
                    raise ValueError(f"no marker ends the scan at offset {end}")
                offset, scan_data = match.start(), data[end : match.end()]
            yield marker, body, scan_data
        if offset == start:
            raise ValueError(f"invalid or unsupported segment at offset {offset}")


def _parse_quantization_tables(body: bytes) -> dict[int, bytes]:
    tables = {}
    while body:
        end = 129 if body[0] >> 4 else 65
        if len(body) < end:
            raise ValueError(f"quantization table has {len(body)} bytes, expected {end}")
        tables[body[0] & 15], body = body[1:end], body[end:]
    return tables


class _CoefficientReader:
    """The decoder state that persists between scans."""

    def __init__(self, header: Header, file_size: int) -> None:
        self.huffman_tables: dict[int, bytes] = {}
        self.quantization_tables: dict[int, bytes] = {}
        self.restart_interval = 0
        self._header = header
        self._is_progressive = bool(header.bodies(markers.PROGRESSIVE))
        self._scan_count = 0
        self._component_tables: dict[int, bytes] = {}
        # Per component and coefficient: the lowest bit decoded so far.
        self._shifts = np.full((header.frame[5], 64), _NOT_DECODED)

        luma_x, luma_y = header.luma_sampling
        rows, columns = -(-header.height // (8 * luma_y)), -(-header.width // (8 * luma_x))
        # A DC code has at least one bit, so this bounds the allocation by the file's size.
        if rows * columns * header.frame[5] > 8 * file_size:
            raise ValueError(
                f"{file_size} bytes cannot hold {header.width} x {header.height} pixels"
            )
        block_count = rows * columns * len(header.mcu_components)
        self._blocks = np.zeros((block_count, 64), np.int16)
        self._block_grid = np.arange(block_count, dtype=np.int32).reshape(rows, columns, -1)

    def get_coefficients(self) -> Coefficients:
        component_count = self._header.frame[5]
        if len(self._component_tables) != component_count:
            raise ValueError(
                f"scans cover {len(self._component_tables)} of {component_count} components"
            )
        tables = [self._component_tables[index] for index in range(component_count)]
        return Coefficients(self._blocks, tables)

    def read_scan(self, body: bytes, data: bytes) -> None:
        """Decode the scan with the SOS segment `body` and the entropy-coded `data`."""
        self._scan_count += 1
        if self._scan_count > MAX_SCAN_COUNT:
            raise ValueError(f"scan count exceeds MAX_SCAN_COUNT={MAX_SCAN_COUNT}")
        components = [self._header.frame[6::3].find(name) for name in body[1:-3:2]]
        if not components or len(body) != 4 + 2 * body[0] or -1 in components:
            raise ValueError(f"invalid scan header {body[:16].hex()}")
        band_start, band_end = body[-3:-1]
        previous_shift, shift = divmod(body[-1], 16)
        self._validate_band(len(components), band_start, band_end, previous_shift, shift)

        for component in components:
            shifts = self._shifts[component, band_start : band_end + 1]
            if (shifts != (previous_shift or _NOT_DECODED)).any():
                raise ValueError(
                    f"scan {self._scan_count} repeats or skips bits of component {component}"
                )
            shifts[:] = shift
            self._latch_quantization_table(component)

        # Two rows per component. A row that the scan does not read may have no table defined.
        tables = []
        for selector in body[2:-3:2]:
            tables.append(self._get_huffman_table(selector >> 4, band_start == previous_shift == 0))
            tables.append(self._get_huffman_table(AC_TABLE_FLAG | selector & 15, band_end > 0))
        block_indices, positions = self._get_block_order(components)
        decode_scan(
            np.frombuffer(data, np.uint8),
            self._blocks,
            np.ascontiguousarray(block_indices),
            np.array([(components[index], 2 * index, 2 * index + 1) for index in positions]),
            stack_decoding_tables(tables),
            self.restart_interval,
            band_start,
            band_end,
            shift,
            previous_shift > 0,
        )

    def _validate_band(
        self, component_count: int, start: int, end: int, previous_shift: int, shift: int
    ) -> None:
        if self._is_progressive:
            is_valid = start == end == 0 or (0 < start <= end < 64 and component_count == 1)
            is_valid &= shift <= _MAX_SHIFT and previous_shift in (0, shift + 1)
        else:
            is_valid = (start, end, previous_shift, shift) == (0, 63, 0, 0)
        if not is_valid:
            raise ValueError(
                f"invalid scan parameters Ss={start}, Se={end}, Ah={previous_shift}, Al={shift}"
            )

    def _latch_quantization_table(self, component: int) -> None:
        """As in libjpeg, a component keeps the table that is defined at its first scan."""
        identifier = self._header.frame[8 + 3 * component]
        if identifier not in self.quantization_tables:
            raise ValueError(f"quantization table {identifier} is undefined")
        self._component_tables.setdefault(component, self.quantization_tables[identifier])

    def _get_huffman_table(self, identifier: int, is_used: bool) -> bytes:
        if not is_used:
            return bytes(16)
        if identifier not in self.huffman_tables:
            raise ValueError(f"Huffman table {identifier:#04x} is undefined")
        return self.huffman_tables[identifier]

    def _get_block_order(self, components: list[int]) -> tuple[np.ndarray, list[int]]:
        """Return the block indices of each MCU of a scan, and each slot's index in `components`."""
        header, grid = self._header, self._block_grid
        if components == [0]:
            # A non-interleaved scan is in raster order, and omits the blocks that only pad an MCU.
            luma_x, luma_y = header.luma_sampling
            mcus = grid[:, :, : luma_x * luma_y].reshape(len(grid), -1, luma_y, luma_x)
            luma = mcus.swapaxes(1, 2).reshape(len(grid) * luma_y, -1)
            return luma[: -(-header.height // 8), : -(-header.width // 8)].reshape(-1, 1), [0]
        slots, positions = [], []
        for position, component in enumerate(components):
            for slot, slot_component in enumerate(header.mcu_components):
                if slot_component == component:
                    slots.append(slot)
                    positions.append(position)
        return grid[:, :, slots].reshape(-1, len(slots)), positions
