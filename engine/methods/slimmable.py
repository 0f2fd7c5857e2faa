"""Slimmable and universally slimmable networks (Yu et al., 2019; Yu and Huang, 2019)."""

from typing import Annotated, Any, Literal, NamedTuple, cast

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from ...models.scalable import Scalable, Width
from ...models.slimmable import extract_width, make_slimmable
from ..batch import Batch
from ..config import Config
from ..errors import RunError
from ..objective import Objective
from ..section import Share
from .base import Method, Pass, labelled

Widths = Annotated[tuple[PositiveFloat, ...], Field(min_length=2)]
_SAMPLED = -1


class Slice(NamedTuple):
    """The part of the network that one pass trains. `position` counts from the widest."""

    position: int
    width: Width
    channels: tuple[int, ...]


class Slimmable(Method):
    """Trains every listed width on each batch, each with a BN of its own."""

    network: Scalable
    leaves_parameters_unused = True

    def __init__(
        self, network: nn.Module, objective: Objective, *, widths: Widths, distill: Share = 0.0
    ) -> None:
        if not isinstance(network, Scalable):
            raise RunError("model.name: this method needs one of the slimmable_ networks")
        super().__init__(network, objective)
        self.widths, self.distill = sorted(widths, reverse=True), distill
        if len(set(widths)) != len(widths):
            raise RunError("method.widths: a width is listed twice")
        if network.width != self.widths[0]:
            raise RunError(
                f"method.widths: the widest is {self.widths[0]}, "
                f"so model.args.width must be that too, not {network.width}"
            )
        self.names = [str(width) for width in self.widths]
        self.slices = [self._slice(width, position) for position, width in enumerate(self.widths)]
        self.switch = make_slimmable(network, () if self.needs_calibration else self.widths)

    def plan(self, step: int) -> list[Slice]:
        return self.slices

    def forward(self, batch: Batch, variant: Slice, carry: Tensor | None) -> Pass:
        self.switch.position, self.switch.channels = variant.position, variant.channels
        outputs = self.network(batch.inputs)
        loss, metrics = self.objective(outputs, batch)
        if carry is None:
            return Pass(loss, metrics, outputs.detach())
        if self.distill:
            imitation = self.objective.task.distillation_loss(outputs, carry, 1.0)
            loss = (1 - self.distill) * loss + self.distill * imitation
        is_sampled = variant.position == _SAMPLED
        return Pass(
            loss, {} if is_sampled else labelled(metrics, self.names[variant.position]), carry
        )

    def eval_variants(self) -> list[str]:
        return self.names

    def find_variant(self, name: str) -> str:
        return super().find_variant(_spell(_parse(name)))

    def arguments(self, variant: str) -> dict[str, Any]:
        return {"width": _parse(variant)}

    def extract(self, network: nn.Module, variant: str) -> nn.Module:
        position = self.names.index(variant) if variant in self.names else _SAMPLED
        return extract_width(cast(Scalable, network), _parse(variant), position)

    def _slice(self, width: Width, position: int) -> Slice:
        return Slice(position, width, self.network.channels_at(width))


class UniversallySlimmable(Slimmable):
    """The sandwich rule: the widest, the narrowest and random widths between, with shared BNs."""

    leaves_parameters_unused = False
    needs_calibration = True

    def __init__(
        self,
        network: nn.Module,
        objective: Objective,
        *,
        widths: Widths,
        distill: Share = 1.0,
        passes: Annotated[int, Field(ge=2)] = 4,
        sampling: Literal["uniform", "nonuniform", "listed"] = "uniform",
    ) -> None:
        super().__init__(network, objective, widths=widths, distill=distill)
        if sampling == "listed" and passes > len(widths):
            raise RunError(f"method.passes: only {len(widths)} widths are listed, not {passes}")
        self.draws, self.sampling = passes - 2, sampling
        self.draws_new_shapes = self.draws > 0 and sampling != "listed"
        self._key = torch.initial_seed()  # The builder's: the same on each rank and each resume.
        self._listed_pass: Any = None

    def check(self, config: Config) -> None:
        super().check(config)
        if config.distributed.sync_bn:
            raise RunError("distributed.sync_bn: SyncBatchNorm cannot be shared among widths")
        if config.train.cuda_graphs:
            raise RunError("train.cuda_graphs: the widths of us_slimmable change at every step")

    def plan(self, step: int) -> list[Slice]:
        widest, *between, narrowest = self.slices
        random = np.random.default_rng((self._key, step))
        if self.sampling == "listed":
            drawn = [between[i] for i in random.permutation(len(between))[: self.draws]]
        else:
            groups = [len(self.network.groups)] if self.sampling == "nonuniform" else []
            widths = random.uniform(self.widths[-1], self.widths[0], (self.draws, *groups))
            drawn = [self._slice(width, _SAMPLED) for width in widths.tolist()]
        return [widest, narrowest, *drawn]

    def forward(self, batch: Batch, variant: Slice, carry: Tensor | None) -> Pass:
        if self._listed_pass and variant.position != _SAMPLED:
            return self._listed_pass(batch, variant, carry)
        return super().forward(batch, variant, carry)

    def compile(self, **options: Any) -> None:  # type: ignore[override]
        """Only the listed widths: each random one would be a new graph."""
        self._listed_pass = torch.compile(super().forward, **options)

    def find_variant(self, name: str) -> str:
        width, low, high = _parse(name), self.widths[-1], self.widths[0]
        if not all(low <= each <= high for each in np.atleast_1d(width)):
            raise RunError(f"variant {name}: the network was trained from width {low} to {high}")
        try:
            self.network.channels_at(width)
        except ValueError as error:
            raise RunError(f"variant {name}: {error}") from None
        return _spell(width)


def _parse(variant: str) -> Width:
    try:
        widths = [float(text) for text in variant.split(",")]
    except ValueError:
        raise RunError(f"variant {variant}: expected a width, such as 0.5") from None
    return widths if len(widths) > 1 else widths[0]


def _spell(width: Width) -> str:
    return ",".join(map(str, np.atleast_1d(width)))
