"""RMSprop in TensorFlow's form, as timm's RMSpropTF computes it, on torch's fused kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT
from torch.optim.sgd import sgd


class RmsProp(Optimizer):
    """The mean square starts at 1, `eps` is under the root, and the rate is in the momentum.

    Both changes of state are written as SGD steps, whose fused kernel skips itself after an fp16
    overflow. Otherwise the loss scaler would read the device at every step, to skip on the host.
    """

    def __init__(
        self, groups: ParamsT, *, fused: bool, momentum: float, alpha: float, eps: float
    ) -> None:
        super().__init__(groups, {"momentum": momentum, "alpha": alpha, "eps": eps})
        self._fused = self._step_supports_amp_scaling = fused

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        assert getattr(self, "grad_scale", None) is None, "the gradients must be unscaled first"
        for group in self.param_groups:
            if parameters := [p for p in group["params"] if p.grad is not None]:
                self._update(parameters, group)

    def _update(self, parameters: list[Any], group: dict[str, Any]) -> None:
        for parameter in parameters:
            if not (state := self.state[parameter]):
                state["square_avg"] = torch.ones_like(parameter)
                if group["momentum"]:
                    state["momentum_buffer"] = torch.zeros_like(parameter)
        squares = [self.state[p]["square_avg"] for p in parameters]
        velocities = [self.state[p].get("momentum_buffer") for p in parameters]
        gradients = [p.grad for p in parameters]
        if group["weight_decay"]:
            torch._foreach_add_(gradients, parameters, alpha=group["weight_decay"])
        excess = torch._foreach_addcmul(squares, gradients, gradients, value=-1)
        self._descend(squares, excess, [None] * len(squares), 1 - group["alpha"], 0)
        torch._foreach_copy_(roots := excess, squares)  # Fresh memory would cost more than this.
        torch._foreach_add_(roots, group["eps"])
        torch._foreach_sqrt_(roots)
        torch._foreach_div_(gradients, roots)
        torch._foreach_mul_(gradients, group["lr"])
        self._descend(parameters, gradients, velocities, 1, group["momentum"])

    def _descend(
        self, values: list[Tensor], slopes: Any, velocities: list[Any], lr: float, momentum: float
    ) -> None:
        sgd(
            *(values, list(slopes), velocities),
            fused=self._fused,
            found_inf=getattr(self, "found_inf", None),
            lr=lr,
            momentum=momentum,
            weight_decay=0,
            dampening=0,
            nesterov=False,
            maximize=False,
        )
