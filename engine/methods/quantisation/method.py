"""Training with fake quantisation, at one precision or at a family of them on shared weights."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....models.outputs import get_main_output
from ....models.quantisation import convert, costs
from ....models.quantisation.layers import Precision, QuantisedLayer, quantised_layers
from ....models.quantisation.quantisers import DoReFa, InputRange, Lsq, Pact, Quantiser, WeightRange
from ....models.video import TemporalAggregation
from ...batch import Batch
from ...config import Config
from ...errors import RunError
from ...objective import Objective
from ..base import Method, Pass, labelled
from .options import AdaBitsOptions, AnyPrecisionOptions, Options

_DISTANCES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "l2": F.mse_loss,
    "l1": F.l1_loss,
    "qdl": lambda x, y: ((x * y).sum() / y.square().sum().clamp(min=1e-12) - 1).abs(),
}


class Time(NamedTuple):
    """Everything that changes in a run is a function of this, so a resume is exact."""

    step: int = 0
    steps_per_epoch: int = 1
    total_steps: int = 1
    warmup_steps: int = 0

    def since(self, epoch: float) -> int:
        return self.step - round(epoch * self.steps_per_epoch)

    def has_reached(self, share: float) -> bool:
        return self.step >= round(share * self.total_steps)


class Quantised(Method):
    Options: ClassVar[type[Options]] = Options
    layer_kind: ClassVar[type[QuantisedLayer]] = QuantisedLayer
    leaves_parameters_unused = True

    def __init__(self, network: nn.Module, objective: Objective, **options: Any) -> None:
        super().__init__(network, objective)
        self.options: Any = self.Options.model_construct(**options)
        self.names = [str(w) if w == a else f"w{w}a{a}" for w, a in self.options.bits]
        self.time = Time()
        self.revision = 0
        """Counts the calls of `seek` that may have changed anything in the layers."""
        self._phase: tuple | None = None

    def prepare(self, example: Tensor) -> None:
        options = self.options
        try:
            self.layers = convert.convert(self.network, example, self._equip, self.layer_kind)
            self._complete(example)
        except (ValueError, RuntimeError) as error:
            raise RunError(
                f"model.name: this method cannot convert the network: {error}"
            ) from error
        for rule in (*options.policy, *filter(None, [options.dump])):
            if not any(fnmatchcase(layer.name, rule.match) for layer in self.layers):
                raise RunError(
                    f"method: {rule.match} matches no layer; their names "
                    f"look like {self.layers[len(self.layers) // 2].name}"
                )
        self._tams = [m for m in self.network.modules() if isinstance(m, TemporalAggregation)]
        if options.sparsity and not self._tams:
            raise RunError("method.sparsity: it needs the tam network")
        shared = self.layers[0].shared
        shared.distance = _DISTANCES[options.distance] if options.quantisation_loss else None
        shared.deviations = {} if options.gradient_statistics else None
        self.seek(self.time)

    def check(self, config: Config) -> None:
        super().check(config)
        if config.train.cuda_graphs:
            raise RunError("train.cuda_graphs: quantisers change as the run goes on")

    def get_extra_state(self) -> dict[str, Any]:
        return {"time": list(self.time)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.time, self._phase = Time(*state["time"]), None

    def seek(self, time: Time) -> None:
        """Make the network what it is at this point of the run."""
        self.time, options = time, self.options
        epoch = time.step // time.steps_per_epoch
        shared, blends = self.layers[0].shared, epoch < options.prox_epochs
        device = self.layers[0].weight.device
        shared.blend = (
            torch.full((), 1 - epoch / options.prox_epochs, device=device) if blends else None
        )
        windows = options.windows or [(0, 1)] * len(self.names)
        self._scales = [
            scale * (time.has_reached(start) and (end == 1 or not time.has_reached(end)))
            for scale, (start, end) in zip(
                options.loss_scales or [1] * len(windows), windows, strict=True
            )
        ]
        if (phase := self._current_phase()) != self._phase:
            self._phase, self.revision = phase, self.revision + 1
            self._enter_phase()

    def is_starting(self) -> bool:
        """Whether a quantiser is still taking its first range or step size from the data."""
        return any(layer.age < self.options.start_steps for layer in self.layers)

    def idle_parameters(self) -> list[Tensor]:
        """The scalars that no pass uses for now, such as the clip value of an unrounded input."""
        return [
            parameter
            for layer in self.layers
            for role in Precision._fields
            if all(getattr(precision, role) is None for precision in layer.precisions)
            for parameter in getattr(layer, f"{role}_quantiser").parameters()
        ]

    def constants(self) -> tuple:
        """What a compiled graph takes for granted."""
        shared = self.layers[0].shared
        precisions = [(layer.precisions, layer.fractional) for layer in self.layers]
        return precisions, self._scales, shared.folded, shared.blend is None

    def plan(self, step: int) -> list[int]:
        return list(range(len(self.names)))

    def forward(self, batch: Batch, variant: int, carry: Tensor | None) -> Pass:
        options, first = self.options, self.layers[0]
        first.switch.position = variant
        outputs = self.network(batch.inputs)
        loss, metrics = self._supervise(outputs, batch, carry)
        if first.shared.losses:
            loss = loss + options.quantisation_loss * torch.stack(first.shared.losses).sum()
            first.shared.losses.clear()
        if options.sparsity:
            taps = torch.cat([tam.weight for tam in self._tams], 1)
            loss = loss + options.sparsity * taps.abs().sum(0).mean()
        if variant:
            return Pass(loss * self._scales[variant], labelled(metrics, self.names[variant]), carry)
        return Pass(loss * self._scales[0], metrics, get_main_output(outputs).detach())

    def eval_variants(self) -> list[str]:
        return self.names

    def extract(self, network: nn.Module, variant: str) -> nn.Module:
        network = super().extract(network, variant)
        convert.keep_member(network, self.names.index(variant))
        self._settle(quantised_layers(network))
        return network

    def table(self) -> str:
        """Each layer's bit-widths, as weight/input, and each member's cost."""
        width = max(len(layer.name) for layer in self.layers) + 2
        lines = [f"{'layer':<{width}}{'MACs':>14}" + "".join(f"{name:>12}" for name in self.names)]
        for layer in self.layers:
            cells = [f"{w or 'float'}/{a or 'float'}".rjust(12) for w, a in layer.precisions]
            lines.append(f"{layer.name:<{width}}{layer.facts.macs:>14,}" + "".join(cells))
        members = [[costs.counted_bits(each, m) for each in self.layers] for m in self.plan(0)]
        for unit, cost in (("GBitOPs", costs.giga_bitops), ("MB", costs.megabytes)):
            cells = [f"{cost(self.layers, bits):>12.5g}" for bits in members]
            lines.append(f"{unit:<{width + 14}}" + "".join(cells))
        return "\n".join(lines)

    def _complete(self, example: Tensor) -> None:
        """What is left to do once the layers are converted."""
        switch = self.layers[0].switch
        convert.switch_norms(self.network, switch, len(self.names), self.options.switch_bn)

    def _current_phase(self) -> tuple:
        """All that `time` decides about the layers, found without walking through them."""
        options, shared = self.options, self.layers[0].shared
        epochs = (0, *(rule.epoch for rule in options.policy))
        ages = [min(max(self.time.since(epoch), -1), options.start_steps) for epoch in epochs]
        return ages, self._scales, shared.folded, shared.blend is None

    def _enter_phase(self) -> None:
        self._apply_policy(self.layers)

    def _settle(self, layers: list[QuantisedLayer]) -> None:
        """Fix the bit-widths of a copy that is to be scored."""
        self._apply_policy(layers)

    def _supervise(
        self, outputs: Any, batch: Batch, first: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        if self.options.loss == "ce":
            return self.objective(outputs, batch)
        loss, metrics = self.objective(outputs, batch._replace(teacher_outputs=None))
        teacher = first if batch.teacher_outputs is None else batch.teacher_outputs
        if teacher is None:
            return loss, metrics
        imitation = self.objective.task.distillation_loss(get_main_output(outputs), teacher, 1.0)
        if self.options.loss == "kd" and first is not None:
            return imitation, metrics
        return loss + self.options.kd_weight * imitation, metrics

    def _apply_policy(self, layers: list[QuantisedLayer]) -> None:
        rules = [rule for rule in self.options.policy if self.time.since(rule.epoch) >= 0]
        rules.sort(key=lambda rule: rule.epoch)
        for layer in layers:
            members = [self._default_precision(layer, *bits) for bits in self.options.bits]
            age = self.time.step
            for rule in rules:
                if fnmatchcase(layer.name, rule.match):
                    changed = [
                        Precision(rule.weight_bits or w, rule.input_bits or a) for w, a in members
                    ]
                    age = age if changed == members else self.time.since(rule.epoch)
                    members = changed
            layer.precisions, layer.age = members, min(age, self.options.start_steps)

    def _default_precision(self, layer: QuantisedLayer, weight: int, input_: int) -> Precision:
        if not self._is_end(layer):
            return Precision(weight, input_)
        if self.options.ends == "float":
            return Precision(None, None)
        return Precision(max(weight, 8), input_ if layer.order else None)

    def _is_end(self, layer: QuantisedLayer) -> bool:
        """Whether it is the first or last layer, and the recipe treats those apart."""
        return self.options.ends != "same" and layer.is_end

    def _equip(self, layer: QuantisedLayer) -> tuple[Quantiser, Quantiser]:
        options, members, signed = self.options, len(self.names), layer.facts.signed
        weights: Quantiser
        if options.weights == "dorefa":
            widths = [w for w, _ in options.bits] + [
                rule.weight_bits or 0 for rule in options.policy
            ]
            fan_out = None if layer.facts.norm else layer.weight[:, 0].numel()
            weights = DoReFa(options.rounding, max(8 * self._is_end(layer), *widths), fan_out)
        elif options.weights == "lsq":
            weights = Lsq(True, members, options.start_steps, batched=False)
        else:
            weights = WeightRange(options.per_channel, options.weight_percentile)
        if options.inputs == "lsq":
            return weights, Lsq(signed, members, options.start_steps, batched=True)
        if options.inputs in ("pact", "sat"):
            start = options.clip or (10.0 if isinstance(layer, nn.Linear) else 8.0)
            clips = members if options.switch_clip else 1
            return weights, Pact(signed, float(start), clips, options.inputs == "sat")
        signed |= options.inputs == "symmetric"
        return weights, InputRange(signed, members, options.input_percentile, options.momentum)


class AdaBits(Quantised):
    Options = AdaBitsOptions


class AnyPrecision(Quantised):
    Options = AnyPrecisionOptions
