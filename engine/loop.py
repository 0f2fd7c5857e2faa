"""The training loop. It names no method, and reads nothing back from the device."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from . import batchnorm
from .batch import Batch
from .optimizers import set_rates
from .seeding import seed_everything
from .state import State


def run(state: State) -> None:
    with started(state):
        while state.step < state.clock.total_steps:
            train_step(state)


@contextmanager
def started(state: State) -> Iterator[None]:
    """Start the hooks, and close them in whatever way the steps end."""
    with batchnorm.explaining_lone_values(), ExitStack() as stack:
        for hook in state.hooks.values():
            stack.callback(hook.close)
        for hook in state.hooks.values():
            hook.on_start(state)
        yield


def train_step(state: State) -> None:
    config, hooks = state.config, state.hooks.values()
    state.batch = Batch(*state.feed.next(state.step))
    seed_everything(state.world.device, config.run.seed, state.step + 1, state.world.rank)
    for hook in hooks:
        hook.before_step(state)

    if config.train.cuda_graphs:
        # Unmarked, each pass would count as a new step, whose replay overwrites the gradients and
        # the carry of the pass before. No output of a pass may be kept beyond its step.
        torch.compiler.cudagraph_mark_step_begin()
    parts = state.batch.split(config.train.accumulate)
    variants = state.method.plan(state.step)
    passes_left = len(parts) * len(variants)
    for part in parts:
        share, carry = len(part.inputs) / len(state.batch.inputs), None
        for variant in variants:
            passes_left -= 1
            with state.replica.reducing(passes_left == 0):
                with state.autocast():
                    loss, metrics, carry = state.replica(part, variant, carry)
                state.scaler.scale(loss * share).backward()
            state.loss_total += loss.detach()
            state.meter.add(metrics)

    set_rates(state.optimizer, state.rate_factor(state.step))
    state.scaler.unscale_(state.optimizer)
    for hook in hooks:
        hook.after_backward(state)
    if state.step >= state.clock.steps(config.schedule.hold):
        state.scaler.step(state.optimizer)
    state.scaler.update()
    state.optimizer.zero_grad()

    state.step += 1
    for hook in hooks:
        hook.after_step(state)
