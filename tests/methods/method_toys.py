"""Tiny recipes for each method, and hooks that watch or steer their runs."""

import copy
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from headrace.engine.hooks import Hook
from headrace.engine.pruning import searched
from headrace.models.hrnas import HrNas

_COMMON = ["data.workers=0", "ema.decay=0.5"]
SLIMMABLE = [
    *_COMMON,
    "model={name: slimmable_resnet, args: {blocks: [1, 1], channels: 8, stem_kernel: 3}}",
    "method={kind: slimmable, widths: [1.0, 0.5, 0.25]}",
]
UNIVERSAL = [
    *SLIMMABLE,
    "method={kind: us_slimmable, widths: [1.0, 0.5, 0.25]}",
    "val.calibration_batches=2",
]
ATOMNAS = [
    *_COMMON,
    "model={name: atomnas, args: {stem: 4, first: 4, stages: [[6, 3, 2]], head: 8, expansion: 1}}",
    "val.calibration_batches=2",
]
HRNAS = [
    *_COMMON,
    "model={name: 'method_toys:PooledHrNas'}",
    "method.kind=twin_bn",
    "val.calibration_batches=1",
]
_RESNET = "{blocks: [1, 1], bottleneck: false, channels: 8, stem_kernel: 3}"
QUANTISED = {
    name: [*_COMMON, f"model={{name: slimmable_resnet, args: {_RESNET}}}", f"method={{{keys}}}"]
    for name, keys in {
        "lsq": "kind: quantised, policy: [{match: '*branch*', weight_bits: 3, epoch: 1}]",
        "adabits": "kind: adabits, bits: [8, 4], switch_bn: statistics",
        "any_precision": "kind: any_precision",
        "fracbits": "kind: fracbits, assign_at: 0.5",
        "hawq": "kind: hawq, scheme: 4848, momentum: 0.9, fold_at: 1",
    }.items()
}
PRUNE = "{kind: prune, rho: 1e-3, warmup: 9 steps, min_macs: 0, multiple: 1}"
WITHER = "{kind: 'method_toys:Wither', step: 6}"
SMALL_HRNAS = {"stem": 4, "resolutions": [2], "widths": [4, 6], "depths": [1, 0], "head": 6}
SMALL_HRNAS |= {"expansion": 1, "kernels": [3, 5], "tokens": 4}


class PooledHrNas(HrNas):
    def __init__(self, num_classes, sizes=None):
        super().__init__(num_classes, sizes=sizes, **SMALL_HRNAS)

    def forward(self, x):
        return super().forward(x).mean((2, 3))


class Maps(torch.nn.Conv2d):
    def __init__(self, num_classes):
        super().__init__(3, num_classes, 4, 4)


@torch.no_grad()
def wither(network):
    """Zero a third of all scales, the very first branch, and the last block that may go."""
    parts = list(searched(network).values())
    for part in parts:
        part.scales[::3] = 0
    parts[0].scales[: parts[0].sizes[0]] = 0
    [part for part in parts if part.removable and not part.essential][-1].scales.zero_()


class Wither(Hook):
    def __init__(self, *, step: int):
        self.step = step

    def after_step(self, state):
        if state.step == self.step:
            for network in state.networks.values():
                wither(network)


class Audit(Hook):
    """Works each step's gradients out without DDP, and notes how those of the run compare."""

    replica = None

    def before_step(self, state):
        if state.replica is not self.replica:
            self.replica = state.replica
            self.replica._module.register_comm_hook(None, self.count)
        self.reduced, self.twin, carry = 0, copy.deepcopy(state.method), None
        with torch.random.fork_rng():
            for variant in self.twin.plan(state.step):
                loss, _, carry = self.twin(state.batch, variant, carry)
                loss.backward()

    def count(self, group, bucket):
        self.reduced += bucket.buffer().numel()
        return allreduce_hook(group, bucket)

    def after_backward(self, state):
        ours, local = (
            torch.cat(
                [
                    (p.detach() * 0 if p.grad is None else p.grad).flatten()
                    for p in method.parameters()
                ]
            )
            for method in (state.method, self.twin)
        )
        dist.all_reduce(total := local.clone())
        mean = total / state.world.size
        used = self.replica._module.reducer._get_local_used_map()
        figures = {
            "error": (ours - mean).abs().max() / mean.abs().max(),
            "ranks_differ": not torch.allclose(local, mean),
            "reductions": self.reduced / len(ours),
            "parameters": len(ours),
            # For a parameter that this rank has not used, DDP reads the other ranks' answer.
            "all_used": used is None or bool(used.eq(state.world.size).all()),
        }
        name = f"seen-{state.step:03}-{state.world.rank}.pt"
        torch.save(figures, Path(state.config.run.dir, name))
