"""Plain training, and the interface of every other method."""

import copy
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..batch import Batch
from ..checkpoint import DEFAULT_VARIANT
from ..config import Config
from ..errors import RunError
from ..objective import Objective


class Pass(NamedTuple):
    """The result of one forward pass. Only the loss may carry gradients."""

    loss: Tensor
    metrics: dict[str, Tensor]
    carry: Any = None


def labelled(metrics: dict[str, Tensor], variant: str) -> dict[str, Tensor]:
    """Keep one pass's figures from being averaged with another's."""
    return {f"{name}/{variant}": value for name, value in metrics.items()}


class Method(nn.Module):
    """Owns the network and any other trainable parts. This is the module that DDP wraps.

    Keyword-only constructor arguments are the recipe's `method` keys.
    """

    leaves_parameters_unused = False
    """Whether a step's last pass may skip parameters, which DDP must then search for."""
    needs_calibration = False
    """Whether training leaves the variants without BN statistics of their own."""
    draws_new_shapes = False
    """Whether passes keep meeting new shapes, at which cuDNN must not stop to time its kernels."""

    def __init__(self, network: nn.Module, objective: Objective) -> None:
        super().__init__()
        self.network = network
        self.objective = objective

    def prepare(self, example: Tensor) -> None:
        """Make the changes to the network that need an example of its inputs."""

    def check(self, config: Config) -> None:
        """Refuse the rest of the recipe, if this method cannot be trained by it."""
        if self.needs_calibration and not config.val.calibration_batches:
            raise RunError(f"val.calibration_batches: {config.method.kind} needs at least 1")

    def plan(self, step: int) -> list[Any]:
        """The variants to train on this step's batch, in order. The same on every rank."""
        return [DEFAULT_VARIANT]

    def forward(self, batch: Batch, variant: Any, carry: Any) -> Pass:
        """One pass. `carry` comes from the previous variant's pass over the same samples."""
        return Pass(*self.objective(self.network(batch.inputs), batch))

    def eval_variants(self) -> list[str]:
        """The variants to calibrate, score and export. The first is exported by default."""
        return [DEFAULT_VARIANT]

    def find_variant(self, name: str) -> str:
        """The variant that a user means. It may be one that is not validated in training."""
        if name not in (known := self.eval_variants()):
            raise RunError(f"the checkpoint holds no {name} network, only {', '.join(known)}")
        return name

    def arguments(self, variant: str) -> dict[str, Any]:
        """The `model.args` that differ in what `extract` gives."""
        return {}

    def extract(self, network: nn.Module, variant: str) -> nn.Module:
        """A copy of `network`, the trained one or its EMA, that computes this variant alone."""
        return copy.deepcopy(network)

    def trainable_parameters(self) -> dict[str, nn.Parameter]:
        """By the names that `optimizer.groups` match: the network's own, without a prefix."""
        return {
            name.removeprefix("network."): parameter
            for name, parameter in self.named_parameters()
            if parameter.requires_grad
        }
