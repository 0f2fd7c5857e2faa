"""Optimisers, their parameter groups, and their state by parameter name."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import nn
from torch.optim import Optimizer

from .errors import RunError
from .rmsprop import RmsProp
from .section import Section

Momentum = Annotated[float, Field(ge=0, lt=1)]
_KINDS: dict[str, Callable[..., Optimizer]] = {
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "rmsprop": RmsProp,
}
_OWN_KEYS = {
    "sgd": ("momentum", "nesterov"),
    "adam": ("betas", "eps"),
    "adamw": ("betas", "eps"),
    "rmsprop": ("momentum", "alpha", "eps"),
}


class GroupConfig(Section):
    match: str
    lr: NonNegativeFloat | None = None
    weight_decay: NonNegativeFloat | None = None
    constant: bool = False


class OptimizerConfig(Section):
    name: Literal["sgd", "adam", "adamw", "rmsprop"] = "sgd"
    lr: NonNegativeFloat = 0.1
    reference_batch: PositiveInt | None = None
    weight_decay: NonNegativeFloat = 0.0
    decay_rule: Literal["weights", "all", "mnas", "slimmable"] = "weights"
    groups: tuple[GroupConfig, ...] = ()
    momentum: Momentum = 0.9
    nesterov: bool = False
    betas: tuple[Momentum, Momentum] = (0.9, 0.999)
    alpha: Momentum = 0.9
    eps: PositiveFloat = 1e-8

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        self.refuse_unused(self.name, _OWN_KEYS)
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov needs a momentum above 0")
        return self

    @property
    def updates_weights(self) -> bool:
        return bool(self.lr or any(group.lr for group in self.groups))

    def batch_scale(self, batch_size: int) -> float:
        return batch_size / (self.reference_batch or batch_size)

    def build(
        self,
        parameters: Mapping[str, nn.Parameter],
        head: str,
        batch_size: int,
        no_decay_patterns: Collection[str] = (),
    ) -> Optimizer:
        """`head` is the name of the classifier layer, which the `mnas` rule treats apart."""
        groups = self._group(parameters, head, self.batch_scale(batch_size), no_decay_patterns)
        options = {key: getattr(self, key) for key in _OWN_KEYS[self.name]}
        # Fused kernels are the fastest on the CPU too, and skip an fp16 overflow without a read.
        fused = all(p.is_floating_point() and not p.is_meta for p in parameters.values())
        optimizer = _KINDS[self.name](groups, fused=fused, **options)
        if all(parameter.is_cpu for parameter in parameters.values()):
            optimizer.register_step_pre_hook(_align_layouts)
        if self.name == "sgd" and self.momentum:
            # Fused SGD makes its buffers on the first step only, and leaves them uninitialised if
            # the loss scaler skips that step. Starting from zero gives the same updates.
            for parameter in parameters.values():
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer

    def _group(
        self,
        parameters: Mapping[str, nn.Parameter],
        head: str,
        scale: float,
        no_decay_patterns: Collection[str],
    ) -> list[dict[str, Any]]:
        for group in self.groups:
            if not any(fnmatchcase(name, group.match) for name in parameters):
                raise RunError(
                    f"optimizer.groups: {group.match} matches no parameter; "
                    f"their names look like {list(parameters)[-1]}"
                )
        groups = (*self.groups, GroupConfig(match="*"))
        members = defaultdict(list)
        for name, parameter in parameters.items():
            group = next(group for group in groups if fnmatchcase(name, group.match))
            lr = scale * (self.lr if group.lr is None else group.lr)
            decay = group.weight_decay
            if decay is None:
                is_exempt = any(fnmatchcase(name, pattern) for pattern in no_decay_patterns)
                is_head_bias = name == f"{head}.bias"
                decay = self.weight_decay * self._decays(parameter, is_head_bias, is_exempt)
            members[lr, decay, group.constant].append((name, parameter))
        return [
            {"params": named, "lr": lr, "peak_lr": lr, "weight_decay": decay, "constant": constant}
            for (lr, decay, constant), named in members.items()
        ]

    def _decays(self, parameter: nn.Parameter, is_head_bias: bool, is_exempt: bool) -> bool:
        is_weight = parameter.ndim > 1 and not is_exempt
        is_depthwise = parameter.ndim > 2 and parameter.shape[1] == 1
        return {
            "all": True,
            "weights": is_weight,
            "mnas": is_weight or is_head_bias,
            "slimmable": is_weight and not is_depthwise,
        }[self.decay_rule]


def find_no_decay_patterns(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """Yield the names from timm's `no_weight_decay()`, also of a backbone inside `module`."""
    if get_patterns := getattr(module, "no_weight_decay", None):
        yield from (prefix + pattern for pattern in sorted(get_patterns()))
        return
    for name, child in module.named_children():
        yield from find_no_decay_patterns(child, f"{prefix}{name}.")


def set_rates(optimizer: Optimizer, factor: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = group["peak_lr"] * (1 if group["constant"] else factor)


def named_state(optimizer: Optimizer) -> dict[str, dict[str, Any]]:
    """The state by parameter name. Rates and groups are not in it: the recipe gives them."""
    return {name: optimizer.state[p] for name, p in _named(optimizer) if p in optimizer.state}


def load_named_state(optimizer: Optimizer, saved: Mapping[str, dict[str, Any]]) -> None:
    def like(parameter: nn.Parameter, value: torch.Tensor) -> torch.Tensor:
        return _laid_out_as(parameter, value) if value.ndim else value.clone()

    state = {
        index: {key: like(parameter, torch.as_tensor(value)) for key, value in saved[name].items()}
        for index, (name, parameter) in enumerate(_named(optimizer))
        if name in saved
    }
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def _laid_out_as(parameter: nn.Parameter, value: torch.Tensor) -> torch.Tensor:
    """Fused kernels pair the values of a parameter, its gradient and its moments by address."""
    return torch.empty_like(parameter).copy_(value)


def _align_layouts(optimizer: Optimizer, *_: Any) -> None:
    """A hook may give a gradient or a weight another layout, which only CUDA would refuse."""
    for _name, parameter in _named(optimizer):
        if parameter.grad is None or parameter.ndim < 2:
            continue
        for value in (parameter.grad, *optimizer.state.get(parameter, {}).values()):
            alike = value.is_contiguous() and parameter.is_contiguous()
            if value.ndim and not alike and value.stride() != parameter.stride():
                value.data = _laid_out_as(parameter, value)


def _named(optimizer: Optimizer) -> list[tuple[str, nn.Parameter]]:
    return [
        pair
        for group in optimizer.param_groups
        for pair in zip(group["param_names"], group["params"], strict=True)
    ]
