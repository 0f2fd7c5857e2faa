"""BitOPs and sizes, and whole bit-widths that meet a budget."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .layers import QuantisedLayer

TOLERANCE = 0.01


def counted_bits(layer: QuantisedLayer, member: int = 0) -> tuple[int, int]:
    """A float counts as 32 bits, and an image, whose pixels are bytes, as 8."""
    weight, input_ = layer.precisions[member]
    return weight or 32, input_ or (32 if layer.order else 8)


def giga_bitops(layers: Sequence[QuantisedLayer], bits: Sequence[Any]) -> Any:
    """`bits` has each layer's weight and input bit-widths, as numbers, arrays or tensors."""
    return sum(layer.facts.macs / 1e9 * w * a for layer, (w, a) in zip(layers, bits, strict=True))


def megabytes(layers: Sequence[QuantisedLayer], bits: Sequence[Any]) -> Any:
    """Weights, and biases at 32 bits. BN is not counted."""
    biases = sum(4e-6 * layer.bias.numel() for layer in layers if layer.bias is not None)
    pairs = zip(layers, bits, strict=True)
    return biases + sum(layer.weight.numel() / 8e6 * weight for layer, (weight, _) in pairs)


def assign_bits(
    learnt: np.ndarray,
    cost: Callable[[np.ndarray], Any],
    budget: float,
    low: int,
    high: int,
    may_exceed_budget: bool = False,
) -> np.ndarray:
    """Whole bit-widths near `learnt` that cost `budget`, to within TOLERANCE where any do.

    Otherwise they are the costliest found below `budget`, unless `may_exceed_budget` is set.
    `cost` takes one row for each bit-width, and a column for each candidate.
    """

    def error(candidates: np.ndarray) -> np.ndarray:
        return np.abs(cost(candidates.T) / budget - 1)

    # One rounding offset for all layers comes first: it keeps their order.
    offsets = np.linspace(-1, 1, 401)[:, None]
    candidates = np.round(learnt + offsets).clip(low, high)
    # With few layers that is too coarse, so one or two bit-widths are then moved at a time.
    moves = np.concatenate([np.eye(len(learnt)), -np.eye(len(learnt)), [np.zeros(len(learnt))]])
    pairs = np.array(list(itertools.combinations(range(len(moves)), 2)))
    best, best_error = learnt, np.inf
    best_below_budget = np.full(len(learnt), low)
    while True:
        errors = error(candidates)
        if (within := candidates[errors <= TOLERANCE]).size:
            return within[np.square(within - learnt).sum(1).argmin()].astype(int)
        below_budget = np.vstack([best_below_budget, candidates[cost(candidates.T) <= budget]])
        best_below_budget = below_budget[error(below_budget).argmin()]
        if errors.min() >= best_error:
            return (best if may_exceed_budget else best_below_budget).astype(int)
        best, best_error = candidates[errors.argmin()], errors.min()
        candidates = (best + moves[pairs].sum(1)).clip(low, high)
