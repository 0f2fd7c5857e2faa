"""Rewrites a JPEG, without loss, with a restart marker after every tile."""

from contextlib import suppress

import numpy as np

from . import header as markers
from .entropy import DC_TABLE, has_short_suffixes, stack_decoding_tables
from .header import (
    AC_TABLE_FLAG,
    CHROMA_REACH,
    Header,
    encode_segment,
    parse_huffman_tables,
    read_header,
)
from .restarts import insert_restarts
from .splice import TiledJpeg, Tiling
from .transcode import transcode_to_baseline

# Narrower tiles waste less decoding beside a crop, but each costs about six bytes.
_MAX_TILE_WIDTH = 32


def tile(data: bytes, header: Header) -> TiledJpeg | None:
    """Return None for a file that cannot be tiled. Metadata is dropped."""
    if _needs_transcoding(header):
        # After a failure, a single-scan file can still be tiled with its original tables.
        with suppress(ValueError):
            baseline = transcode_to_baseline(data, header)
            if baseline_header := read_header(baseline):
                data, header = baseline, baseline_header
    return _tile_sequential(data, header)


def _needs_transcoding(header: Header) -> bool:
    """Whether the file has several scans, or an AC table that the GPU decoder cannot resolve."""
    tables = parse_huffman_tables(header.bodies(markers.HUFFMAN_TABLES))
    return not header.sequential or not all(
        has_short_suffixes(np.frombuffer(table[:16], np.uint8))
        for name, table in tables.items()
        if name & AC_TABLE_FLAG
    )


def _tile_sequential(data: bytes, header: Header) -> TiledJpeg | None:
    tables = parse_huffman_tables(header.bodies(markers.HUFFMAN_TABLES))
    scan = header.segments[-1][1]
    if not header.sequential or scan[1:-3:2] != header.frame[6::3] or scan[-3:] != b"\0\x3f\0":
        return None
    selectors = [(byte >> 4, AC_TABLE_FLAG | byte & 15) for byte in scan[2:-3:2]]
    used = sorted({name for pair in selectors for name in pair})
    if len(selectors) != header.frame[5] or any(name not in tables for name in used):
        return None

    luma_x, luma_y = header.luma_sampling
    components = header.mcu_components
    blocks = [(component, *map(used.index, selectors[component])) for component in components]
    mcu_width, mcu_height = 8 * luma_x, 8 * luma_y
    mcus_across = -(-header.width // mcu_width)
    # Restarts come at a fixed interval, so it has to divide a row for tiles to line up.
    interval = max(k for k in range(1, _MAX_TILE_WIDTH // mcu_width + 1) if mcus_across % k == 0)

    head = b"\xff\xd8"
    for marker in (markers.JFIF, markers.QUANTISATION_TABLES):
        head += b"".join(encode_segment(marker, body) for body in header.bodies(marker))
    size_offset = len(head) + 5
    kind = markers.BASELINE if header.bodies(markers.BASELINE) else markers.EXTENDED
    head += encode_segment(kind, header.frame)
    for name in used:
        table = tables[name] if name & AC_TABLE_FLAG else DC_TABLE
        head += encode_segment(markers.HUFFMAN_TABLES, bytes([name]) + table)
    head += encode_segment(markers.RESTART_INTERVAL, interval.to_bytes(2, "big"))
    head += encode_segment(markers.SCAN, scan)

    tiling = Tiling(
        header.height,
        header.width,
        tile_height=mcu_height,
        tile_width=interval * mcu_width,
        margin_y=CHROMA_REACH * (luma_y > 1),
        margin_x=CHROMA_REACH * (luma_x > 1),
        size_offset=size_offset,
        scan_offset=len(head),
    )
    old_interval = [b"", *header.bodies(markers.RESTART_INTERVAL)][-1][:2]
    try:
        tiles, lengths = insert_restarts(
            np.frombuffer(data, np.uint8)[header.scan_offset :],
            stack_decoding_tables(tables[name] for name in used),
            np.array(blocks),
            int.from_bytes(old_interval, "big"),
            interval,
            tiling.tiles,
        )
    except ValueError:
        return None
    return TiledJpeg(tiling, lengths, np.concatenate([np.frombuffer(head, np.uint8), tiles]))
