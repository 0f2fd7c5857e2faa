"""The checksums and the content fingerprint that the writer stores."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from isal.isal_zlib import crc32

from .image_headers import IMAGE_HEADER, TILED_HEADER, parse_image_headers

RECORD_SUMMARY = np.dtype([("checksum", "<u4"), ("image_header", IMAGE_HEADER)])
"""A record's entries in the tables `record_checksums` and `image_headers`."""

# These affect how the tables are interpreted. The options that produced the records do not.
_CONTENT_KEYS = ("kind", "classes", "label_shape", "target_columns", "text_fields")


def summarize_records(records: Sequence[bytes]) -> np.ndarray:
    # The bytes dtype truncates or zero-pads each record to the header's size.
    prefixes = np.array(records, f"S{TILED_HEADER.itemsize}").view(TILED_HEADER)
    headers = parse_image_headers(prefixes, np.array([len(record) for record in records]))
    headers["head_checksum"] = [
        crc32(record[:size])
        for record, size in zip(records, headers["head_size"].tolist(), strict=True)
    ]
    summaries = np.empty(len(records), RECORD_SUMMARY)
    summaries["checksum"] = [crc32(record) for record in records]
    summaries["image_header"] = headers
    return summaries


def order_by_sample(values: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """Reorder per-record `values` by sample, which a resumed conversion's records may not be."""
    counts = spans["count"].astype(np.int64)
    shifts = spans["first"] - (np.cumsum(counts) - counts)
    return values[np.repeat(shifts, counts) + np.arange(counts.sum())]


def compute_fingerprint(manifest: Mapping[str, Any], tables: Mapping[bytes, Any]) -> str:
    """Hash the manifest's description of the content, and the contiguous buffers in `tables`."""
    description = {key: manifest.get(key) for key in _CONTENT_KEYS}
    digest = hashlib.sha256(json.dumps(description).encode())
    for name, table in sorted(tables.items()):
        digest.update(b"%s %d " % (name, memoryview(table).nbytes))
        digest.update(table)
    return digest.hexdigest()[:32]
