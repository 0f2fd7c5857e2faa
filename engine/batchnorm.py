"""Batch-norm statistics: freezing them, averaging them over ranks, and measuring them afresh."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from .distributed import World
from .errors import RunError


def batch_norms(network: nn.Module) -> dict[str, _BatchNorm]:
    return {
        name: layer
        for name, layer in network.named_modules()
        if isinstance(layer, _BatchNorm) and layer.track_running_stats
    }


def running_statistics(network: nn.Module) -> dict[str, Tensor]:
    """The running means and variances, under their `state_dict` names."""
    return {
        f"{name}.{statistic}": getattr(layer, statistic)
        for name, layer in batch_norms(network).items()
        for statistic in ("running_mean", "running_var")
    }


def freeze(network: nn.Module) -> None:
    """Normalise with the stored statistics. Scale and shift still train."""
    for layer in batch_norms(network).values():
        layer.training = False


@contextmanager
def explaining_lone_values() -> Iterator[None]:
    """Turn torch's refusal to normalise a single value into an error that names the remedies."""
    try:
        yield
    except (ValueError, RuntimeError) as error:  # torch.compile wraps it in the second.
        if "more than 1 value per channel" not in str(error):
            raise
        raise RunError(
            "data.batch_size: a pass has one sample, and a BN on a 1×1 map cannot train on one. "
            "Raise it to 2 × ranks × train.accumulate, raise data.size, or set train.freeze_bn"
        ) from error


def averaged_statistics(network: nn.Module, world: World) -> dict[str, Tensor]:
    """Each statistic's mean over ranks. The network keeps its own, or saving would alter a run."""
    statistics = running_statistics(network)
    totals = world.sum(statistics)
    return {name: (totals[name] / world.size).to(own) for name, own in statistics.items()}


@torch.no_grad()
def calibrate(network: nn.Module, batches: Iterable[Tensor], world: World) -> None:
    """Set each layer's statistics to those of all its inputs, over all batches and ranks.

    Sums of moments are pooled. A mean of per-batch variances would miss the spread between batches.
    """
    layers = list(batch_norms(network).values())
    moments: dict[nn.Module, Tensor] = {}

    def observe(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        inputs = arguments[0]
        variance, mean = torch.var_mean(inputs, [0, *range(2, inputs.ndim)], correction=0)
        mean = mean.double()
        batch = torch.stack([torch.ones_like(mean), mean, variance + mean**2])
        moments[layer] = moments.get(layer, 0) + batch * (inputs.numel() // len(mean))

    network.eval()
    handles = [layer.register_forward_pre_hook(observe) for layer in layers]
    for layer in layers:
        layer.training = True
    for inputs in batches:
        network(inputs)
    network.eval()
    for handle in handles:
        handle.remove()
    for used, (count, total, squares) in world.sum(moments).items():
        mean = total / count
        used.get_buffer("running_mean").copy_(mean)
        used.get_buffer("running_var").copy_((squares - total * mean).clamp(min=0) / (count - 1))
