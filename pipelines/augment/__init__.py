"""Augmentation: `policies` sample `steps`, which `augmenter` applies with `operations`."""

from .policies import (
    AutoAugment,
    ColorJitter,
    Lighting,
    RandAugment,
    RandomErasing,
    TrivialAugment,
)

__all__ = [
    "AutoAugment",
    "ColorJitter",
    "Lighting",
    "RandAugment",
    "RandomErasing",
    "TrivialAugment",
]
