"""Restricts this process and its descendants to a few cores."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

_CPU_DIRECTORY = Path("/sys/devices/system/cpu")


def select_cpus(core_count: int) -> list[int]:
    """`core_count` logical CPUs of the affinity mask, on distinct physical cores if possible."""
    first_siblings: dict[str, int] = {}
    allowed = sorted(os.sched_getaffinity(0))
    for cpu in allowed:
        path = _CPU_DIRECTORY / f"cpu{cpu}/topology/thread_siblings_list"
        first_siblings.setdefault(path.read_text() if path.exists() else str(cpu), cpu)
    preferred = set(first_siblings.values())
    return sorted(allowed, key=lambda cpu: cpu not in preferred)[:core_count]


@contextmanager
def restrict_cores(core_count: int | None) -> Iterator[None]:
    """Applies to every thread of the process tree. None restricts nothing."""
    if core_count is None:
        yield
        return
    cpus, process_mask = select_cpus(core_count), os.sched_getaffinity(0)
    torch_thread_count = torch.get_num_threads()
    # Saved per thread, because DALI pins its decoder threads.
    saved_masks = {}
    try:
        for thread_id in _list_thread_ids():
            with suppress(ProcessLookupError):
                saved_masks[thread_id] = os.sched_getaffinity(thread_id)
                os.sched_setaffinity(thread_id, cpus)
        torch.set_num_threads(min(torch_thread_count, len(cpus)))
        yield
    finally:
        torch.set_num_threads(torch_thread_count)
        for thread_id in _list_thread_ids():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread_id, saved_masks.get(thread_id, process_mask))


def list_process_tree() -> list[psutil.Process]:
    process = psutil.Process()
    return [process, *process.children(recursive=True)]


def _list_thread_ids() -> list[int]:
    thread_ids = []
    for process in list_process_tree():
        with suppress(psutil.NoSuchProcess):
            thread_ids += [thread.id for thread in process.threads()]
    return thread_ids
