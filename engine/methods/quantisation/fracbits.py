"""FracBits (Yang and Jin, 2021): bit-widths are learnt as real numbers, under a budget."""

import logging
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ....models.quantisation import costs
from ....models.quantisation.layers import Precision, QuantisedLayer
from ...batch import Batch
from ...checkpoint import DEFAULT_VARIANT
from ...errors import RunError
from ..base import Pass
from .method import Quantised, Time
from .options import FracBitsOptions

log = logging.getLogger(__name__)


class FracBits(Quantised):
    Options = FracBitsOptions

    def _complete(self, example: Tensor) -> None:
        options, self.names = self.options, [DEFAULT_VARIANT]
        self._assigned: list[int] = []
        self._may_exceed_budget = False
        self._cost = costs.giga_bitops if options.cost == "bitops" else costs.megabytes
        self._apply_policy(self.layers)
        self._fixed = [costs.counted_bits(layer) for layer in self.layers]
        self.budget = options.budget or self._cost(self.layers, self._fixed)
        low, high = options.bit_range
        for layer in self.layers:
            # The ends' weights keep their bits. Inputs cost no bytes.
            is_end = self._is_end(layer)
            learns = {"weight": not is_end, "input": options.cost == "bitops"}
            for role, bits in layer.precision._asdict().items():
                if bits and learns[role]:
                    start = min(max(bits + 0.5, low), high)
                    layer.learnt_bits[role] = nn.Parameter(torch.tensor(float(start)))
        count = len(_learnt(self.layers))
        least, most = (self.cost([bits] * count) for bits in (low, high))
        if not (count and least <= self.budget <= most):
            raise RunError(
                f"method.budget: {self.budget:.5g} is outside what bit_range allows, "
                f"{least:.5g} to {most:.5g}"
            )

    def cost(self, learnt: Iterable[Any]) -> Any:
        """The network's cost, given a value for each learnt bit-width in turn."""
        return self._cost(self.layers, self._with(learnt))

    def forward(self, batch: Batch, variant: int, carry: Tensor | None) -> Pass:
        loss, metrics, carry = super().forward(batch, variant, carry)
        if self._assigned:
            return Pass(loss, metrics, carry)
        cost = self.cost(_learnt(self.layers))
        penalty = self._penalty * (cost - self.budget).abs()
        return Pass(loss + penalty, metrics | {self.options.cost: cost.detach()}, carry)

    def get_extra_state(self) -> dict[str, Any]:
        state = {"assigned": self._assigned, "may_exceed_budget": self._may_exceed_budget}
        return super().get_extra_state() | state

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self._assigned = state["assigned"]
        # Release 0.1.0 allowed it, and its checkpoints must round to the bits that were scored.
        self._may_exceed_budget = state.get("may_exceed_budget", True)

    @torch.no_grad()
    def seek(self, time: Time) -> None:
        self._penalty = self.options.penalty * (time.step >= time.warmup_steps)
        super().seek(time)
        if not self._assigned:
            learnt, (low, high) = _learnt(self.layers), self.options.bit_range
            torch._foreach_clamp_min_(learnt, low)
            torch._foreach_clamp_max_(learnt, high)

    def idle_parameters(self) -> list[Tensor]:
        return super().idle_parameters() + (_learnt(self.layers) if self._assigned else [])

    def constants(self) -> tuple:
        return *super().constants(), self._penalty

    def _current_phase(self) -> tuple:
        return *super()._current_phase(), self._penalty, self._is_time_to_assign()

    def _is_time_to_assign(self) -> bool:
        return self.time.step > 0 and self.time.has_reached(self.options.assign_at)

    def _enter_phase(self) -> None:
        super()._enter_phase()
        if not self._assigned and self._is_time_to_assign():
            self._assigned = self._choose(self.layers)
            log.info(
                "The whole bits cost %g; the budget is %g", self.cost(self._assigned), self.budget
            )
        if self._assigned:
            self._settle(self.layers)
            return
        for layer in self.layers:
            layer.fractional = True

    def _settle(self, layers: list[QuantisedLayer]) -> None:
        """Even before the assignment, what is scored and exported has whole bits."""
        whole = self._assigned or self._choose(layers)
        for layer, pair in zip(layers, self._with(whole), strict=True):
            own = zip(pair, Precision._fields, layer.precision, strict=True)
            precision = Precision(
                *(new if role in layer.learnt_bits else old for new, role, old in own)
            )
            layer.precisions, layer.fractional = [precision], False

    def _choose(self, layers: list[QuantisedLayer]) -> list[int]:
        learnt = np.array(torch.stack(_learnt(layers)).tolist())
        low, high = self.options.bit_range
        bits = costs.assign_bits(learnt, self.cost, self.budget, low, high, self._may_exceed_budget)
        return bits.tolist()

    def _with(self, learnt: Iterable[Any]) -> list[list[Any]]:
        values = iter(learnt)
        return [
            [
                next(values) if role in layer.learnt_bits else bits
                for role, bits in zip(Precision._fields, fixed, strict=True)
            ]
            for layer, fixed in zip(self.layers, self._fixed, strict=True)
        ]


def _learnt(layers: list[QuantisedLayer]) -> list[Tensor]:
    roles = Precision._fields
    return [layer.learnt_bits[r] for layer in layers for r in roles if r in layer.learnt_bits]
