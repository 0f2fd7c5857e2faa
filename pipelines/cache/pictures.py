"""Keeps a small training set's decoded pictures, so that later epochs only crop and resize."""

import ctypes
import fcntl
import math
import mmap
import os
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

import numpy as np

from ..device import HOST
from ..errors import SAMPLE_ERRORS
from ..pictures import DecodedPicture, Picture, Scratch
from ..render import LARGE_PIXELS
from ..ring import shared_array
from ..sources.base import ImageSource
from . import budget

_PROBES = 16
# The estimate from the probes is rough. Only the pages that are written take memory.
_HEADROOM = 1.5
_MFD_CLOEXEC = 1


class KeptPictures:
    """A source's pictures, in memory that all the workers share. Once it is full, no more join."""

    def __init__(self, source: ImageSource, claim: budget.Claim) -> None:
        self._source, self.claim = source, claim
        self._file = _file_in_memory(b"headrace-pictures")
        weakref.finalize(self, os.close, self._file)
        os.ftruncate(self._file, claim.size)
        self._pixels = np.frombuffer(mmap.mmap(self._file, 0, prot=mmap.PROT_READ), np.uint8)
        self._used = shared_array((1,), np.int64)
        self._entries = shared_array((len(source), 4), np.int64)
        """Offset, height, width and orientation, which is 0 until the picture is kept."""
        self._scratch = Scratch()

    @classmethod
    def if_they_fit(cls, source: ImageSource, subset: np.ndarray) -> Self | None:
        room, sizes = budget.available(HOST) // 2, []  # Evaluation gains more, but comes later.
        for index in subset[:: -(-len(subset) // _PROBES)].tolist():
            with suppress(*SAMPLE_ERRORS):  # It is reported when its turn comes.
                sizes.append(_bytes_to_keep(source.picture(index)))
            if sum(sizes) * len(subset) / _PROBES > room:
                return None
        if not any(sizes) or (needed := int(np.mean(sizes) * len(subset))) > room:
            return None
        claim = budget.claim(min(int(needed * _HEADROOM), room), HOST)
        with suppress(OSError):  # `ulimit -f` holds for a file in memory too.
            return cls(source, claim) if claim else None
        return None

    def advise(self, indices: Sequence[int]) -> None:
        self._source.advise([index for index in indices if not self._entries[index, 3]])

    def picture(self, index: int) -> Picture:
        if not self._entries[index, 3]:
            picture = self._source.picture(index)
            if not self._keep(index, picture):
                return picture
        offset, height, width, orientation = self._entries[index].tolist()
        pixels = self._pixels[offset : offset + height * width * 3]
        return DecodedPicture(pixels.reshape(height, width, 3), orientation)

    def _keep(self, index: int, picture: Picture) -> bool:
        size = _bytes_to_keep(picture)
        if not 0 < size <= len(self._pixels) - self._used[0]:
            return False
        try:
            pixels = picture.decode(0, 0, picture.height, picture.width, self._scratch).data
        except SAMPLE_ERRORS:
            return False  # As without a cache, only a crop that reaches the damage fails.
        fcntl.lockf(self._file, fcntl.LOCK_EX)
        try:
            offset = int(self._used[0])
            if not self._entries[index, 3] and offset + size <= len(self._pixels):
                self._used[0] += size
                # Written through the map, every page would be a fault.
                if os.pwrite(self._file, pixels.data, offset) < size:
                    return False
                self._entries[index, :3] = offset, picture.height, picture.width
                self._entries[index, 3] = picture.orientation  # Last, as readers take no lock.
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN)
        return bool(self._entries[index, 3])


def _file_in_memory(name: bytes) -> int:
    """From the C library, since conda's Python is built without `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name, _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return descriptor


def _bytes_to_keep(picture: Picture) -> int:
    """None of a large photo's: the scale at which it is decoded depends on the crop."""
    pixels = math.prod(picture.upright_size)
    return 3 * pixels if pixels <= LARGE_PIXELS else 0
