"""The share of the machine that this process may use."""

import math
import os
from itertools import cycle, islice
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Cores for this process, given its affinity, any CPU quota, and the ranks beside it."""
    limits = [quota / period for quota, period in _limits("cpu.max")]
    old_style = zip(_limits("cpu/cpu.cfs_quota_us"), _limits("cpu/cpu.cfs_period_us"), strict=False)
    limits += [quota / period for (quota,), (period,) in old_style]
    allowed = len(os.sched_getaffinity(0))
    shared = min([os.cpu_count() or allowed, *map(math.ceil, limits)]) // _local_ranks()
    return max(min(allowed // _count_ranks_sharing_affinity(), shared), 1)


def usable_memory() -> int:
    """Bytes for this process, given any memory limit and the ranks beside it."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = _limits("memory.max") + _limits("memory/memory.limit_in_bytes")
    return min([physical, *(limit for (limit,) in limits)]) // _local_ranks()


def _local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _count_ranks_sharing_affinity() -> int:
    """Return the number of local ranks that have this process's affinity mask."""
    bind_list = os.environ.get("SLURM_CPU_BIND_LIST")
    # The list is empty with --cpu-bind=none. torchrun's ranks inherit the mask of one SLURM task.
    if not bind_list or "TORCHELASTIC_RUN_ID" in os.environ:
        return _local_ranks()
    entries = (entry.partition("*") for entry in bind_list.split(","))
    masks = [mask for mask, _, repeat_count in entries for _ in range(int(repeat_count or 1))]
    # SLURM cycles through the list if a node has more tasks than masks.
    task_masks = list(islice(cycle(masks), _local_ranks()))
    return task_masks.count(task_masks[int(os.environ.get("LOCAL_RANK", 0)) % len(task_masks)])


def _limits(name: str) -> list[tuple[int, ...]]:
    """The numbers in a control file, for each cgroup above this process that sets a limit."""
    controller, _, file = name.rpartition("/")
    found = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for control in (_CGROUP / controller / at / file for at in (group, *group.parents)):
                words = control.read_text().split() if control.exists() else []
                if words and all(word.isdigit() for word in words):
                    found.append(tuple(map(int, words)))
    return found
