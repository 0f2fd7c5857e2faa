"""Moves a quantised network through its run, and keeps its ranges the same on every rank."""

import logging
from collections import defaultdict
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...models.quantisation.layers import QuantisedLayer
from ...models.quantisation.quantisers import InputRange, Quantiser
from ..files import replacing
from ..methods.quantisation.method import Quantised, Time
from ..state import State
from .base import Hook

log = logging.getLogger(__name__)


class Quantisation(Hook):
    def __init__(self) -> None:
        self._surveyed: tuple = ()
        self._starting = False
        self._observed: list[Tensor] = []
        self._idle: list[Tensor] = []
        self._shown: list = []
        self._compiled_for: tuple = ()
        self._features: dict[str, Tensor] = {}
        self._handles: list[Any] = []

    def before_step(self, state: State) -> None:
        method, clock = cast(Quantised, state.method), state.clock
        warmup = int(clock.steps(state.config.schedule.warmup))
        method.seek(Time(state.step, clock.steps_per_epoch, clock.scheduled_steps, warmup))
        if (method, method.revision) != self._surveyed:
            self._survey(state, method)
        if self._idle:
            # At every step, DDP would wait for the device to tell whether other ranks used them.
            torch.stack(self._idle).sum().backward()
        dump = method.options.dump
        if dump and dump.step == state.step and state.world.leads:
            self._handles = [
                layer.register_forward_hook(partial(self._keep, method))
                for layer in method.layers
                if fnmatchcase(layer.name, dump.match)
            ]
        if state.compiles:
            # A start changes at every step, and compiled code would not call a new hook.
            eager = self._starting or self._handles
            torch.compiler.set_stance("force_eager" if eager else "default")

    def close(self) -> None:
        if self._compiled_for:
            torch.compiler.set_stance("default")

    def after_backward(self, state: State) -> None:
        method = cast(Quantised, state.method)
        for parameter in self._idle:
            parameter.grad = None
        by_member = defaultdict(list)
        for key, deviation in (method.layers[0].shared.deviations or {}).items():
            member, name = key.split("/")
            deviation = deviation / state.scaler.scale(torch.ones_like(deviation))
            prefix = f"gradient_std/{method.names[int(member)]}"
            by_member[prefix].append(deviation)
            state.meter.add({f"{prefix}/{name}": deviation})
        state.meter.add({key: torch.stack(each).mean() for key, each in by_member.items()})

    @torch.no_grad()
    def after_step(self, state: State) -> None:
        method = cast(Quantised, state.method)
        if state.world.size > 1 and (own := self._observed):
            flat = torch.cat([tensor.flatten() for tensor in own])
            extremes = method.options.inputs != "lsq" and method.options.momentum is None
            dist.all_reduce(flat, dist.ReduceOp.MAX if extremes else dist.ReduceOp.SUM)
            parts = (flat if extremes else flat / state.world.size).split([t.numel() for t in own])
            torch._foreach_copy_(own, [part.view_as(t) for part, t in zip(parts, own, strict=True)])
        if self._starting and state.ema and self._observed:
            # An average would remember the placeholders from before the data was seen.
            torch._foreach_copy_(_observed(state.ema.network, starting=True), self._observed)
        if self._handles:
            self._write_features(
                Path(state.config.run.dir, f"features_{state.step - 1}.safetensors")
            )

    def _survey(self, state: State, method: Quantised) -> None:
        """Walk through the layers, which only a few steps of a run need."""
        self._surveyed, self._starting = (method, method.revision), method.is_starting()
        self._observed = _observed(state.network, self._starting)
        self._idle = method.idle_parameters() if state.world.size > 1 else []
        if (precisions := [layer.precisions for layer in method.layers]) != self._shown:
            self._shown = precisions
            log.info("Bit-widths from step %d, as weight/input:", state.step)
            for row in method.table().splitlines():
                log.info("%s", row)
        if state.compiles and (constants := method.constants()) != self._compiled_for:
            self._compiled_for = constants
            torch.compiler.reset()  # Old graphs would count towards the limit of recompiles.

    def _keep(
        self, method: Quantised, layer: QuantisedLayer, inputs: tuple, output: Tensor
    ) -> None:
        prefix, x = f"{method.names[layer.switch.position]}/{layer.name}", inputs[0].detach()
        features = {"input": x, "output": output.detach()}
        if span := layer.input_span():
            span = span._replace(unit=span.unit.detach())
            features |= {"input_levels": span.levels(x), "input_scale": span.unit}
        self._features |= {f"{prefix}.{k}": v.contiguous().clone() for k, v in features.items()}

    def _write_features(self, path: Path) -> None:
        from safetensors.torch import save

        with replacing(path) as partial_file:
            partial_file.write_bytes(save(self._features))
        while self._handles:
            self._handles.pop().remove()
        self._features = {}


def _observed(network: nn.Module, starting: bool) -> list[Tensor]:
    """Ranges change at every step. LSQ's step sizes come from the data only at a start."""
    kind = Quantiser if starting else InputRange
    return [
        t for module in network.modules() if isinstance(module, kind) for t in module.observed()
    ]
