"""The memory that all the caches of a process may take together."""

import weakref

import torch

from ..resources import usable_memory

HOST_SHARE = 0.25
GPU_SHARE = 0.05


class Claim:
    """A part of the budget. It returns to the budget when nothing refers to it."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.size, self.device = size, device


_claims: weakref.WeakSet[Claim] = weakref.WeakSet()


def available(device: torch.device, gpu_fraction: float = GPU_SHARE) -> int:
    if device.type == "cuda":
        budget = gpu_fraction * torch.cuda.get_device_properties(device).total_memory
    else:
        budget = HOST_SHARE * usable_memory()
    return int(budget) - sum(each.size for each in _claims if each.device == device)


def claim(size: int, device: torch.device, gpu_fraction: float = GPU_SHARE) -> Claim | None:
    if size > available(device, gpu_fraction):
        return None
    _claims.add(granted := Claim(size, device))
    return granted
