"""The hooks that shape a step's data, gradients and weights."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..errors import RunError
from ..methods import Quantised
from ..networks import place, validate_training_sizes
from ..state import State
from ..teacher import Teacher, load_teacher
from . import HOOKS, Hook
from .quantisation import Quantisation


class Mix(Hook):
    def check(self, state: State) -> None:
        data = state.config.data
        rank_batch_size = data.batch_size // state.world.size
        if data.repeats > 1 and rank_batch_size <= data.repeats:
            raise RunError(
                f"mix: with data.repeats={data.repeats}, a per-rank batch of {rank_batch_size} can "
                "contain a single sample; raise data.batch_size or lower data.repeats"
            )

    def before_step(self, state: State) -> None:
        batch, data, world = state.batch, state.config.data, state.world
        position = state.step % state.clock.steps_per_epoch * data.batch_size
        position += world.rank * data.batch_size // world.size
        inputs, targets = state.config.mix.apply(
            batch.inputs, state.task.soft_targets(batch.targets), data.repeats, position
        )
        state.batch = batch._replace(inputs=inputs, targets=targets)


class Teach(Hook):
    """Runs the frozen teacher once per batch, outside DDP, the EMA and the checkpoint."""

    def __init__(self, teacher: Teacher, weights_name: str) -> None:
        self._teacher, self._weights_name = teacher, weights_name

    def check(self, state: State) -> None:
        fingerprint = self._teacher.fingerprint
        if state.world.from_leader(lambda: fingerprint) != fingerprint:
            raise RunError(
                f"distill.teacher.pretrained: {self._weights_name} on rank {state.world.rank} "
                "differs from rank 0's. Give every machine the same file"
            )

    def state_dict(self) -> dict[str, Any]:
        return {"fingerprint": self._teacher.fingerprint}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        # Checkpoints of release 0.1 have no fingerprint.
        if saved.get("fingerprint") not in (None, self._teacher.fingerprint):
            raise RunError(
                f"distill.teacher.pretrained: {self._weights_name} has changed since the run "
                "began. Restore the file, or choose another run.dir"
            )

    def before_step(self, state: State) -> None:
        parts = state.batch.split(state.config.train.accumulate)
        with torch.no_grad(), state.autocast():
            outputs = torch.cat([self._teacher(part.inputs) for part in parts])
        state.batch = state.batch._replace(teacher_outputs=outputs)


class Clip(Hook):
    def __init__(self, norm: float) -> None:
        self._norm = norm

    def after_backward(self, state: State) -> None:
        # The optimiser has them in lists, which spares a walk through all modules.
        parameters = [p for group in state.optimizer.param_groups for p in group["params"]]
        nn.utils.clip_grad_norm_(parameters, self._norm)


class Average(Hook):
    def after_step(self, state: State) -> None:
        if state.ema:
            state.ema.update(state.step)


def training_hooks(state: State) -> Iterator[tuple[str, Hook]]:
    """The hooks that the recipe asks for, in order, under the names that key their saved state."""
    config = state.config
    if isinstance(state.method, Quantised):
        yield "quantisation", Quantisation()
    if config.mix.mixup or config.mix.cutmix:
        yield "mix", Mix()
    for index, plugin in enumerate(config.hooks):
        yield f"hooks.{index}", plugin.build(f"hooks.{index}", Hook, HOOKS)
    if config.distill:
        model, device = config.distill.teacher, state.world.device
        teacher = load_teacher(model, config.data, state.feed.labels)
        place(teacher, device, config.train.channels_last)
        validate_training_sizes(teacher, "distill.teacher", model.name, config.data, device)
        yield "teach", Teach(teacher, model.get_weights_name())
    if config.train.clip_norm:
        yield "clip", Clip(config.train.clip_norm)
    yield "average", Average()
