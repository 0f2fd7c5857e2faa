"""Mixup and CutMix, on the device. Each sample is mixed with another sample of its rank's batch."""

import math
import random
from collections.abc import Callable

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from .section import Section, Share

GetPartners = Callable[[Tensor], Tensor]
"""Maps a batch to the rows that its rows are mixed with."""


class MixConfig(Section):
    mixup: NonNegativeFloat = 0.0
    cutmix: NonNegativeFloat = 0.0
    probability: Share = 1.0

    def apply(
        self, inputs: Tensor, targets: Tensor, repeats: int = 1, position: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Mix images or clips, and their N×K targets. With both methods on, one is drawn.

        `position` is the first row's in the epoch, where each sample fills `repeats` positions.
        """
        if random.random() >= self.probability:
            return inputs, targets
        get_partners = _pair_rows(len(inputs), repeats, position, inputs.device)
        if self.cutmix and (not self.mixup or random.random() < 0.5):
            return _cutmix(inputs, targets, self.cutmix, get_partners)
        return _mixup(inputs, targets, self.mixup, get_partners)


def _pair_rows(row_count: int, repeats: int, position: int, device: torch.device) -> GetPartners:
    """Pair each row with a row of another sample. Rows `repeats` or more apart always qualify."""
    if row_count >= 2 * repeats:
        return lambda values: values.roll(repeats, 0)
    # One sample may fill most of so small a batch, so some rows must be partners more than once.
    rows = torch.arange(row_count, device=device)
    first_sample_end = repeats - position % repeats
    partners = torch.where(rows < first_sample_end, row_count - 1, rows % first_sample_end)
    return lambda values: values[partners]


def _mixup(
    inputs: Tensor, targets: Tensor, alpha: float, get_partners: GetPartners
) -> tuple[Tensor, Tensor]:
    concentration = torch.full((len(inputs),), alpha, device=inputs.device)
    # Validating the arguments would read them back from the device.
    share = torch.distributions.Beta(concentration, concentration, validate_args=False).sample()

    def blend(values: Tensor) -> Tensor:
        return values.lerp(get_partners(values), share.view(-1, *[1] * (values.ndim - 1)))

    return blend(inputs), blend(targets)


def _cutmix(
    inputs: Tensor, targets: Tensor, alpha: float, get_partners: GetPartners
) -> tuple[Tensor, Tensor]:
    side = math.sqrt(random.betavariate(alpha, alpha))

    def span(length: int) -> slice:
        centre, half = random.random() * length, side * length / 2
        return slice(max(0, round(centre - half)), round(centre + half))

    box = (..., span(inputs.shape[-2]), span(inputs.shape[-1]))
    mixed = inputs.clone()
    mixed[box] = get_partners(inputs[box])
    return mixed, targets.lerp(get_partners(targets), inputs[box].numel() / inputs.numel())
