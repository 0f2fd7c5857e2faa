"""This process's place among the ranks, and the few things that the ranks say to each other.

Gradients travel through DDP, over NCCL on CUDA. Everything here goes over a gloo group of its own,
so it never waits for the device, and it fails at once when another rank has died.
"""

import logging
import os
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from ..pipelines.resources import usable_cores
from .errors import RunError
from .launch import slurm_environment
from .rendezvous import meet
from .section import Section

T = TypeVar("T")

_GPU_HINT = "NCCL needs one GPU per rank: start fewer processes, or set run.device=cpu"


class DistributedConfig(Section):
    allreduce: Literal["plain", "fp16", "bf16", "powersgd"] = "plain"
    powersgd_rank: PositiveInt = 4
    powersgd_start: int = Field(default=1000, ge=2)
    sync_bn: bool = False
    timeout: PositiveFloat = 600


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    group: Any = None

    @property
    def leads(self) -> bool:
        """Whether this is the rank that reads and writes the run folder."""
        return self.rank == 0

    def sum(self, tensors: Mapping[T, Tensor]) -> dict[T, Tensor]:
        """Sum each tensor over the ranks, in one exchange. The sums are float64, on the host."""
        if not tensors:
            return {}
        flat = torch.cat([tensor.flatten().double() for tensor in tensors.values()]).cpu()
        if self.size > 1:
            dist.all_reduce(flat, group=self.group)
        sums = flat.split([tensor.numel() for tensor in tensors.values()])
        return {k: total.view(v.shape) for (k, v), total in zip(tensors.items(), sums, strict=True)}

    def gather(self, value: T) -> list[T]:
        """Every rank's value on the leader, and an empty list elsewhere."""
        values = [value] * self.size if self.leads else []
        if self.size > 1:
            dist.gather_object(value, values or None, dst=0, group=self.group)
        return values

    def from_leader(self, action: Callable[[], T]) -> T:
        """Run `action` on the leader, and give every rank its result."""
        result: list[Any] = [action() if self.leads else None]
        if self.size > 1:
            dist.broadcast_object_list(result, src=0, group=self.group)
        return result[0]


@contextmanager
def join_world(device_kind: str = "auto", timeout: float = 600) -> Iterator[World]:
    """Join the other ranks that torchrun or srun started, if there are any."""
    os.environ.update(slurm_environment(os.environ))
    device = choose_device(device_kind)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(usable_cores())
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield World(device)
        return
    limit = timedelta(seconds=timeout)
    store, rank, size = meet(limit)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=limit, store=store, rank=rank, world_size=size)
    world = World(device, rank, size, dist.new_group(backend="gloo", timeout=limit))
    if not world.leads:
        logging.getLogger("headrace").setLevel(logging.ERROR)
    try:
        if device.type == "cuda":
            uuid = torch.cuda.get_device_properties(device).uuid
            validate_distinct_gpus(world, f"GPU {uuid} of {socket.gethostname()}")
        yield world
    except RuntimeError as error:
        # gloo has no exception of its own, and its traceback would bury the first cause.
        if "by peer" not in str(error):
            raise
        raise RunError(f"rank {world.rank} stops because another rank has ended") from error
    # Not reached after a failure: a rank keeps its connections until it has said what went wrong.
    dist.destroy_process_group()


def choose_device(kind: str) -> torch.device:
    if kind == "cpu" or (kind == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise RunError("run.device: cuda was asked for, but torch finds no CUDA device")
    local_rank, device_count = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    # srun or a wrapper script may show each rank only its own GPUs. `join_world` verifies that.
    is_srun_task = "SLURM_LOCALID" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ
    may_be_bound = is_srun_task or (device_count == 1 and "CUDA_VISIBLE_DEVICES" in os.environ)
    if local_rank >= device_count and not may_be_bound:
        raise RunError(f"LOCAL_RANK={local_rank}, but the GPU count is {device_count}. {_GPU_HINT}")
    index = local_rank % device_count
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def validate_distinct_gpus(world: World, gpu_name: str) -> None:
    """Raise RunError on every rank if two ranks pass the same `gpu_name`."""
    gathered = world.gather(gpu_name)
    first_ranks: dict[str, int] = {}
    for rank, name in enumerate(world.from_leader(lambda: gathered)):
        if (first_rank := first_ranks.setdefault(name, rank)) != rank:
            raise RunError(f"ranks {first_rank} and {rank} both use {name}. {_GPU_HINT}")
