"""A TensorBoard event file with synchronous writes.

tensorboardX's own writer uses a thread that dies on a failed write, and then blocks its caller.
"""

import socket
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tensorboardX import summary
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import masked_crc32c

from .files import append_bytes

# TensorFlow's default buckets, which grow by 10% each.
_POSITIVE_BIN_EDGES = 1e-12 * 1.1 ** np.arange(774)
_BIN_EDGES = np.concatenate([-_POSITIVE_BIN_EDGES[::-1], [0], _POSITIVE_BIN_EDGES])


class EventFile:
    def __init__(self, directory: Path, first_step: int) -> None:
        """TensorBoard discards the events of earlier files from `first_step` on."""
        self._path = directory / f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}"
        append_bytes(
            self._path,
            _encode_event(0, file_version="brain.Event:2")
            + _encode_event(first_step, session_log=SessionLog(status=SessionLog.START)),
        )

    def add_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        self._add_summaries([summary.scalar(tag, value) for tag, value in scalars.items()], step)

    def add_image(self, tag: str, pixels: np.ndarray, step: int) -> None:
        self._add_summaries([summary.image(tag, pixels, dataformats="HWC")], step)

    def add_histogram(self, tag: str, values: np.ndarray, step: int) -> None:
        self._add_summaries([summary.histogram(tag, values, _BIN_EDGES)], step)

    def _add_summaries(self, summaries: list[Any], step: int) -> None:
        append_bytes(self._path, b"".join(_encode_event(step, summary=item) for item in summaries))


def _encode_event(step: int, **fields: Any) -> bytes:
    """Return one TFRecord: the length and the payload, each followed by its checksum."""
    payload = Event(wall_time=time.time(), step=step, **fields).SerializeToString()
    parts = (struct.pack("<Q", len(payload)), payload)
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
