"""Fingerprints of a data set that do not depend on its location or its container format."""

import hashlib
import json
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import TypedDict
from zlib import crc32

import numba
import numpy as np

from ..pipelines.dense.people import People
from ..pipelines.dense.scenes import Scenes
from ..pipelines.errors import SAMPLE_ERRORS
from ..pipelines.jpeg.splice import BYTES_IN
from ..pipelines.packs.reader import Pack
from ..pipelines.render import Renderer
from ..pipelines.sources.base import Source
from ..pipelines.video.base import VideoSource
from ..pipelines.video.files import VideoFiles
from .distributed import World
from .errors import RunError

# Reading every sample would delay each start by an epoch.
_MAX_IMAGE_COUNT, _MAX_VIDEO_COUNT = 1024, 16
_MAX_CONTENT_BYTES = 32 << 20
_VIDEO_PREFIX_BYTES = 1 << 20
_SLASH = ord("/")


class Fingerprint(TypedDict):
    annotations: str
    """A hash of every sample's base name and label."""
    checksums: list[int | None]
    """The content's CRC-32 for a fixed sequence of samples, or None for an unreadable one."""
    packs: dict[int, str]
    """`Pack.fingerprint` by pack format version. Empty for other sources."""


def compute_fingerprint(source: Source) -> Fingerprint:
    store = source.photos if isinstance(source, People) else source
    return Fingerprint(
        annotations=_hash_annotations(source),
        checksums=list(_compute_checksums(source)),
        packs={store.version: store.fingerprint} if isinstance(store, Pack) else {},
    )


def compute_shared_fingerprint(source: Source, world: World, key: str) -> Fingerprint:
    """Every rank must call it. Raise RunError on a rank whose data differs from rank 0's."""
    local = compute_fingerprint(source)
    shared = world.from_leader(lambda: local)
    subject = f"{key}: {source.path} on rank {world.rank}"
    validate_same_data(shared, local, subject, "Give every machine the same data")
    return shared


def validate_same_data(
    expected: Fingerprint | None, actual: Fingerprint, subject: str, remedy: str
) -> None:
    """Raise RunError if they differ. Checkpoints of release 0.1 have no `expected`."""
    if expected is None:
        return
    if expected["annotations"] != actual["annotations"]:
        raise RunError(f"{subject} has other file names or labels than the run's data. {remedy}")
    for version in expected["packs"].keys() & actual["packs"].keys():
        if expected["packs"][version] != actual["packs"][version]:
            raise RunError(f"{subject} is another pack than the run's. {remedy}")
        if version > 1:  # It covers every record's bytes, and does not depend on the decoders.
            return
    # Unreadable samples are not compared, so that a run resumes after a file is repaired.
    pairs = zip(expected["checksums"], actual["checksums"], strict=False)
    if any(old != new and None not in (old, new) for old, new in pairs):
        raise RunError(f"{subject} has other sample content than the run's data. {remedy}")


def _hash_annotations(source: Source) -> str:
    # Base names only: a list may hold absolute paths, which change when the data moves.
    # The compiled loop checks no bounds, and a version-1 pack's table has no checksum.
    bounds = np.maximum.accumulate(source.names.bounds.clip(0, len(source.names.text)))
    base_names = _join_base_names(source.names.text, bounds)
    text = base_names.tobytes().decode(errors="surrogateescape")
    text += json.dumps(source.classes, ensure_ascii=False)
    digest = hashlib.sha256(unicodedata.normalize("NFC", text).encode(errors="surrogateescape"))
    digest.update(np.ascontiguousarray(source.labels, "<i8").data)
    if isinstance(source, People):
        digest.update(source.everyone.tobytes())
    return digest.hexdigest()


@numba.njit((BYTES_IN, numba.types.Array(numba.int64, 1, "C", readonly=True)), cache=True)
def _join_base_names(text: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Join with NUL bytes. In Python, a million names would delay the start by a second."""
    output, size = np.zeros(len(text) + len(bounds), np.uint8), 0
    for index in range(len(bounds) - 1):
        start = end = bounds[index + 1]
        while start > bounds[index] and text[start - 1] != _SLASH:
            start -= 1
        for offset in range(end - start):
            output[size + offset] = text[start + offset]
        size += end - start + 1
    return output[: max(size - 1, 0)]


def _compute_checksums(source: Source) -> Iterator[int | None]:
    max_count = _MAX_VIDEO_COUNT if isinstance(source, VideoSource) else _MAX_IMAGE_COUNT
    # Of `Random`'s methods, only `random` has the same sequence in every Python version.
    rng, indices = Random(0), dict[int, None]()
    while len(indices) < min(max_count, len(source)):
        indices[int(rng.random() * len(source))] = None
    renderer, byte_count = Renderer(), 0
    for index in indices:
        checksum = None
        with suppress(*SAMPLE_ERRORS):
            content = _read_content(source, index, renderer)
            checksum, byte_count = crc32(content), byte_count + len(content)
        yield checksum
        if byte_count >= _MAX_CONTENT_BYTES:
            return


def _read_content(source: Source, index: int, renderer: Renderer) -> bytes:
    """Return decoded pixels where possible, because a lossless pack changes a file's bytes."""
    if isinstance(source, VideoSource):
        video = source.video(index)
        annotation = b"%d" % video.length
        if isinstance(source, VideoFiles):  # FFmpeg's pixels may differ between processors.
            frame_range = source.identity(index).removeprefix(source.name(index))
            annotation += frame_range.encode()
            with Path(source.file(index)).open("rb") as file:
                return annotation + file.read(_VIDEO_PREFIX_BYTES)
        picture = video.pictures([video.length // 2])[0]
    else:
        annotation = source.mask(index).record() if isinstance(source, Scenes) else b""
        picture = source.picture(index)  # type: ignore[attr-defined]
    return annotation + renderer.resized(picture, *picture.upright_size).tobytes()
