"""The search of AtomNAS and HR-NAS: penalise BN scales by their cost, and remove what dies."""

import logging
from pathlib import Path
from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from ...models.prunable import prunables
from ..clock import Clock, Duration, Period
from ..errors import RunError
from ..files import replacing
from ..pruning import Costs, Masks, cut_checkpoint, searched, sizes_after, survivors
from ..recipes import dump_recipe
from ..run_folder import CONFIG, FOUND
from ..state import State
from .base import Hook

log = logging.getLogger(__name__)


class Prune(Hook):
    def __init__(
        self,
        *,
        rho: NonNegativeFloat,
        free: Duration = "0 steps",
        warmup: Duration = "0 steps",
        stepwise: bool = True,
        equal_penalty: bool = False,
        threshold: PositiveFloat = 1e-3,
        every: Period = "1 epochs",
        min_macs: NonNegativeFloat = 1e6,
        multiple: PositiveInt = 8,
    ) -> None:
        self._rho, self._free, self._warmup, self._stepwise = rho, free, warmup, stepwise
        self._equal_penalty, self._threshold = equal_penalty, threshold
        self._every, self._min_macs, self._multiple = every, min_macs, multiple
        self._normaliser = 0.0
        self._network: nn.Module | None = None

    def check(self, state: State) -> None:
        config = state.config
        if not prunables(state.network):
            raise RunError(
                f"hooks: prune needs an atomnas or hrnas network, not {config.model.name}"
            )
        if not config.val.calibration_batches:
            raise RunError("hooks: prune needs val.calibration_batches, to repair the BNs")
        if sum(hook.kind == "prune" for hook in config.hooks) > 1:
            raise RunError("hooks: prune is listed twice")

    def on_start(self, state: State) -> None:
        self._survey(state)
        if self._scales and not self._normaliser:  # The mean cost in the very first supernet.
            self._normaliser = self._whole.item() / sum(self._costs.counts)

    def rho(self, step: int, clock: Clock) -> float:
        """Zero until `free`, then a linear rise that ends at `warmup`."""
        now = step if self._stepwise else step - step % clock.steps_per_epoch
        start, end = clock.steps(self._free), clock.steps(self._warmup)
        if now < start:
            return 0.0
        return self._rho * float((now - start) / (end - start)) if now < end else self._rho

    @torch.no_grad()
    def after_backward(self, state: State) -> None:
        self._survey(state)
        if not self._scales:
            return
        scales, costs = torch.cat(self._scales), self._costs
        alive = scales.abs() > self._threshold
        weights = 1.0 if self._equal_penalty else costs.marginal(alive) / self._normaliser
        pull = self.rho(state.step, state.clock) * weights * scales.sign()
        gradients: list[Any] = [scale.grad for scale in self._scales]
        torch._foreach_add_(gradients, pull.split(costs.counts))
        dead_macs = self._whole - costs.shares(alive).sum()
        macs = torch.full_like(dead_macs, costs.total)
        state.meter.add({"macs": macs, "live_macs": macs - dead_macs, "penalty": pull @ scales})

    def after_step(self, state: State) -> None:
        self._survey(state)
        if self._scales and state.clock.is_due(self._every, state.step):
            state.check_finite()  # A NaN would count as dead.
            state.journal.histogram("train/bn_scales", torch.cat(self._scales).abs(), state.step)
            if masks := state.world.from_leader(lambda: self._choose(state)):
                self._shrink(state, masks)
        if state.step == state.clock.total_steps:
            state.world.from_leader(lambda: self._write_found(state))

    def state_dict(self) -> dict[str, Any]:
        return {"normaliser": self._normaliser}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._normaliser = saved["normaliser"]

    def _survey(self, state: State) -> None:
        """Take stock if the network has been built anew, by this hook or another."""
        if state.network is self._network:
            return
        self._network = state.network
        copy = state.method.extract(state.network, state.method.eval_variants()[0]).eval()
        self._costs = Costs(copy, state.config.data.example_inputs(1).to(state.world.device))
        self._scales = [part.scales for part in searched(state.network).values()]
        everything = torch.ones(sum(self._costs.counts), dtype=torch.bool)
        self._whole = self._costs.shares(everything.to(state.world.device)).sum()

    def _survivors(self, state: State) -> Masks:
        """A unit lives on in the raw weights or in the EMA. In the end, only the EMA counts."""
        networks, multiple = list(state.networks.values()), self._multiple
        if state.step == state.clock.total_steps:
            networks, multiple = networks[-1:], 1
        importance = torch.stack([_importance(network) for network in networks]).amax(0).cpu()
        parts = zip(
            searched(state.network).items(), importance.split(self._costs.counts), strict=True
        )
        return {
            name: survivors(part, own, self._threshold, multiple) for (name, part), own in parts
        }

    def _choose(self, state: State) -> Masks:
        """The masks to shrink by, or none if they would save too little to pay for a rebuild."""
        parts = searched(state.network)
        masks = {
            name: keep | (not parts[name].removable)
            for name, keep in self._survivors(state).items()
        }
        kept = torch.cat(list(masks.values())).to(state.world.device)
        saving = (self._whole - self._costs.shares(kept).sum()).item()
        if saving < self._min_macs and state.step < state.clock.total_steps:
            return {}
        return {name: keep for name, keep in masks.items() if not keep.all()}

    def _shrink(self, state: State, masks: Masks) -> None:
        before = self._costs.total
        state.build(cut_checkpoint(state.state_dict(), state.network, masks))
        self._survey(state)
        log.info(
            "Step %d: shrank from %s to %s MACs",
            state.step,
            f"{before:,}",
            f"{self._costs.total:,}",
        )

    def _write_found(self, state: State) -> None:
        """A recipe that trains the living units afresh."""
        config, folder = state.config, Path(state.config.run.dir)
        sizes = sizes_after(state.network, self._survivors(state) if self._scales else {})
        recipe = {
            "base": CONFIG,
            "run": {"dir": str(folder / "found")},
            "model": {"pretrained": False, "args": {"sizes": sizes}},
            "method": {"kind": "plain"},
            "hooks": [
                hook.model_dump(mode="json") for hook in config.hooks if hook.kind != "prune"
            ],
        }
        with replacing(folder / FOUND) as partial:
            partial.write_text(dump_recipe(recipe), encoding="utf-8")


def _importance(network: nn.Module) -> Tensor:
    return torch.cat([part.scales.detach() for part in searched(network).values()]).abs()
