"""Measures the device time of each CUDA kernel and copy that a loader launches."""

from collections import Counter

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from .timing import consume
from .work import Batches

_BATCH_COUNT = 32
# The demangled names of torch's kernels run to hundreds of characters.
_MAX_NAME_LENGTH = 72


def measure_kernel_ms(batches: Batches) -> dict[str, float]:
    """Milliseconds per batch by name, largest first. Empty for batches on the CPU.

    The profiler can slow later launches of the process, so measure rates first.
    """
    if not next(batches).is_cuda:
        return {}
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        consume(batches, _BATCH_COUNT)
    microseconds: Counter[str] = Counter()
    for event in profiler.events():
        if event.device_type == DeviceType.CUDA and not event.is_user_annotation:
            microseconds[event.name[:_MAX_NAME_LENGTH]] += event.time_range.elapsed_us()
    return {name: total / 1e3 / _BATCH_COUNT for name, total in microseconds.most_common()}


def sum_compute_ms(kernel_ms: dict[str, float]) -> float:
    """Without the copies, which run on the copy engines concurrently with kernels."""
    return sum(ms for name, ms in kernel_ms.items() if not name.startswith("Memcpy"))
