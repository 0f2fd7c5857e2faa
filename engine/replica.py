"""The method as the step calls it: under DistributedDataParallel when there are several ranks."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from ..models.outputs import get_auxiliary_outputs, get_main_output
from .distributed import DistributedConfig, World
from .methods import Method, Pass

_POWERSGD_MEMORY = ("error_dict", "p_memory_dict", "q_memory_dict")


class Replica:
    def __init__(self, method: Method, config: DistributedConfig, world: World) -> None:
        self._device = world.device
        self._module: nn.Module = method
        self._powersgd: PowerSGDState | None = None
        self._is_reducing = False
        self._loss: Tensor | None = None
        if world.size == 1:
            return
        self._module = ddp = _wrap(method)
        if config.allreduce == "powersgd":
            self._powersgd = PowerSGDState(None, config.powersgd_rank, config.powersgd_start)
            ddp.register_comm_hook(self._powersgd, _ordered_powersgd_hook)
        elif config.allreduce != "plain":
            ddp.register_comm_hook(
                None, getattr(default_hooks, f"{config.allreduce}_compress_hook")
            )

    def __call__(self, *arguments: Any) -> Pass:
        result = self._module(*arguments)
        if self._is_reducing:
            self._loss = result[0]
        return result

    def reducing(self, enabled: bool) -> AbstractContextManager[None]:
        """Wrap a forward and backward pass. Gradients are averaged over ranks only if enabled."""
        if not isinstance(self._module, DistributedDataParallel):
            return nullcontext()
        return self._complete_reduction(self._module) if enabled else self._module.no_sync()

    @contextmanager
    def _complete_reduction(self, ddp: DistributedDataParallel) -> Iterator[None]:
        """Give zero gradients to parameters that this pass skipped, as layer drop does.

        DDP would wait for them forever. A pass that skips none pays for one flag check.
        """
        self._is_reducing = True
        yield
        loss, self._loss, self._is_reducing = self._loss, None, False
        try:
            ddp._check_reducer_finalized()
        except RuntimeError:
            assert loss is not None
            used = _find_leaves(loss)
            skipped = [p for p in ddp.parameters() if p.requires_grad and p not in used]
            torch.autograd.backward(skipped, [torch.zeros_like(p) for p in skipped])

    def state_dict(self) -> dict[str, Any]:
        """What gradient compression remembers on this rank."""
        keys = ("iter", *_POWERSGD_MEMORY) if self._powersgd else ()
        return {key: getattr(self._powersgd, key) for key in keys}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if self._powersgd and saved:
            self._powersgd.iter = saved["iter"]
            for key in _POWERSGD_MEMORY:
                memory = {k: v.to(self._device, copy=True) for k, v in saved.get(key, {}).items()}
                setattr(self._powersgd, key, memory)


def has_unused_parameters(network: nn.Module, example: Tensor) -> bool:
    """Whether a training pass on `example` leaves any trainable parameter out of the loss."""
    network = copy.deepcopy(network)  # The pass updates BN statistics.
    outputs = network(example)
    used = _find_leaves(get_main_output(outputs), *get_auxiliary_outputs(outputs))
    return any(p.requires_grad and p not in used for p in network.parameters())


def _find_leaves(*outputs: Tensor) -> set[Tensor]:
    """Return the leaf tensors of the autograd graph of `outputs`."""
    pending: list[Any] = [output.grad_fn for output in outputs]
    visited = set()
    while pending:
        if (node := pending.pop()) is not None and node not in visited:
            visited.add(node)
            pending += (parent for parent, _ in node.next_functions)
    return {node.variable for node in visited if hasattr(node, "variable")}


class _Primable(nn.Module):
    """Called without arguments, it gives every parameter a gradient and needs no data."""

    def __init__(self, method: Method) -> None:
        super().__init__()
        self.method = method

    def forward(self, *arguments: Any) -> Any:
        return self.method(*arguments) if arguments else sum(p.sum() for p in self.parameters())


def _wrap(method: Method) -> DistributedDataParallel:
    with warnings.catch_warnings():
        # Its replacement, forward_sync_buffers, is missing from the older torch releases.
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
        ddp = DistributedDataParallel(
            _Primable(method),
            broadcast_buffers=False,
            gradient_as_bucket_view=True,
            find_unused_parameters=method.leaves_parameters_unused,
        )
    # DDP regroups its buckets after the first backward pass, which changes the order of its sums.
    # With that pass spent here, the first step after a resume adds up as it would have without one.
    if not method.leaves_parameters_unused:
        ddp().backward()
        ddp.zero_grad()
    return ddp


def _ordered_powersgd_hook(state: PowerSGDState, bucket: dist.GradBucket) -> Future[Tensor]:
    future = powerSGD_hook(state, bucket)
    if not bucket.buffer().is_cuda:
        # gloo runs the hook's later exchanges on threads, where buckets could overtake each other.
        future.wait()
    return future
