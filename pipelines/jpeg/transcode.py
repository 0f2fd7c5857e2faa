"""Rewrites a progressive or multi-scan JPEG as a single-scan one with the same coefficients."""

from . import header as markers
from .coefficients import read_coefficients
from .entropy import DC_TABLE
from .header import AC_TABLE_FLAG, Header, encode_segment
from .scan_encoder import encode_scan


def transcode_to_baseline(data: bytes, header: Header) -> bytes:
    """Raise ValueError if `data` cannot be transcoded. Metadata other than JFIF is dropped."""
    blocks, component_tables = read_coefficients(data, header)
    ac_tables, scan_data = encode_scan(blocks, header.mcu_components)
    segments = [(markers.JFIF, body) for body in header.bodies(markers.JFIF)]

    # The tables are renumbered, since a file may redefine one identifier between scans.
    quantization_tables = list(dict.fromkeys(component_tables))
    for index, table in enumerate(quantization_tables):
        precision = len(table) // 128
        segments.append((markers.QUANTISATION_TABLES, bytes([precision << 4 | index]) + table))
    frame = bytearray(header.frame)
    frame[8::3] = map(quantization_tables.index, component_tables)
    # 16-bit tables need the extended frame marker. The scan is coded identically.
    is_extended = any(len(table) == 128 for table in quantization_tables)
    segments.append((markers.EXTENDED if is_extended else markers.BASELINE, bytes(frame)))

    for index, table in enumerate(ac_tables):
        segments.append((markers.HUFFMAN_TABLES, bytes([index]) + DC_TABLE))
        segments.append((markers.HUFFMAN_TABLES, bytes([AC_TABLE_FLAG | index]) + table))
    names = header.frame[6::3]
    selectors = b"".join(bytes([name, 0x11 * (index > 0)]) for index, name in enumerate(names))
    segments.append((markers.SCAN, bytes([len(names)]) + selectors + b"\0\x3f\0"))
    return b"\xff\xd8" + b"".join(encode_segment(*segment) for segment in segments) + scan_data
