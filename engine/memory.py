"""Keeping the host memory that one step frees for the next."""

import ctypes
import os
import platform
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_USERS_SETTINGS = {"GLIBC_TUNABLES", "MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_MAX_"}


@cache
def keep_freed_memory() -> None:
    """glibc returns large blocks to the kernel, so each step would fault its activations in again.

    This holds for the rest of the process, and gives way to the user's own settings.
    """
    if platform.libc_ver()[0] == "glibc" and not _USERS_SETTINGS & os.environ.keys():
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        # A worker that is forked later would hold a copy of all that is kept.
        os.register_at_fork(before=lambda: libc.malloc_trim(0))
