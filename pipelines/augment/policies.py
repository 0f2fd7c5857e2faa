"""The augmentation policies: their options, and the sampler that each one calls."""

import functools
import math
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from ..crops import Size
from ..errors import DataError
from ..sampling.rng import RandomStreams
from . import samplers
from .steps import Operation


class Policy(Protocol):
    def sample_steps(self, size: Size, rng: RandomStreams) -> np.ndarray:
        """Return float32 steps, len(rng) × slots × `STEP_WIDTH`, with a constant slot count."""


def _validate_range(name: str, value: float, low: float, high: float = math.inf) -> None:
    if not low <= value <= high:
        raise DataError(f"{name} must be from {low} to {high}, not {value}")


@dataclass(frozen=True)
class RandAugment:
    """timm's `rand-m9-mstd0.5-inc1`, with its operations and strengths."""

    magnitude: float = 9
    magnitude_std: float = 0.5
    layers: int = 2
    probability: float = 0.5
    kind: Literal["rand_augment"] = "rand_augment"

    def __post_init__(self) -> None:
        _validate_range("magnitude", self.magnitude, 0, 10)
        _validate_range("magnitude_std", self.magnitude_std, 0)
        _validate_range("layers", self.layers, 1, 100)
        _validate_range("probability", self.probability, 0, 1)

    def sample_steps(self, size: Size, rng: RandomStreams) -> np.ndarray:
        # Numba would compile again for each mix of int and float arguments.
        magnitude, std = float(self.magnitude), float(self.magnitude_std)
        return samplers.sample_rand_augment(
            rng.counters, size, magnitude, std, self.layers, float(self.probability)
        )


@dataclass(frozen=True)
class TrivialAugment:
    """One operation at a uniform strength, from the wide space, as in torchvision."""

    kind: Literal["trivial_augment"] = "trivial_augment"

    def sample_steps(self, size: Size, rng: RandomStreams) -> np.ndarray:
        return samplers.sample_trivial_augment(rng.counters, size)


@dataclass(frozen=True)
class AutoAugment:
    """The published sub-policies, with torchvision's strengths."""

    policy: Literal["imagenet", "cifar10", "svhn"] = "imagenet"
    kind: Literal["auto_augment"] = "auto_augment"

    def __post_init__(self) -> None:
        _load_sub_policies(self.policy)  # Validates the name.

    def sample_steps(self, size: Size, rng: RandomStreams) -> np.ndarray:
        return samplers.sample_auto_augment(rng.counters, size, _load_sub_policies(self.policy))


@functools.cache
def _load_sub_policies(name: str) -> np.ndarray:
    from torchvision import transforms

    if name not in (names := [policy.value for policy in transforms.AutoAugmentPolicy]):
        raise DataError(f"policy must be one of {', '.join(names)}, not {name!r}")
    return np.array(
        [
            [
                (samplers.Transform[transform], probability, (level or 0) / 9)
                for transform, probability, level in sub_policy
            ]
            for sub_policy in transforms.AutoAugment(transforms.AutoAugmentPolicy(name)).policies
        ]
    )


@dataclass(frozen=True)
class ColorJitter:
    """Factors within 1 ± each option, and a hue rotation within ± `hue`, in a random order."""

    brightness: float = 0.4
    contrast: float = 0.4
    saturation: float = 0.4
    hue: float = 0
    kind: Literal["color_jitter"] = "color_jitter"

    def __post_init__(self) -> None:
        for name in ("brightness", "contrast", "saturation"):
            _validate_range(name, getattr(self, name), 0)
        _validate_range("hue", self.hue, 0, 0.5)

    def sample_steps(self, size: Size, rng: RandomStreams) -> np.ndarray:
        spreads = {
            Operation.BRIGHTNESS: self.brightness,
            Operation.CONTRAST: self.contrast,
            Operation.SATURATION: self.saturation,
        }
        ranges = [
            (operation, max(1 - spread, 0), 1 + spread)
            for operation, spread in spreads.items()
            if spread
        ]
        if self.hue:
            ranges.append((Operation.HUE, -self.hue, self.hue))
        return samplers.sample_shuffled_steps(rng.counters, np.array(ranges, float).reshape(-1, 3))


@dataclass(frozen=True)
class Lighting:
    """AlexNet's color noise, along the principal components of ImageNet's pixels."""

    std: float = 0.1
    kind: Literal["lighting"] = "lighting"

    def __post_init__(self) -> None:
        _validate_range("std", self.std, 0)

    def sample_steps(self, size: Size, rng: RandomStreams) -> np.ndarray:
        return samplers.sample_lighting(rng.counters, float(self.std))


@dataclass(frozen=True)
class RandomErasing:
    """A rectangle of noise that is standard normal after normalization: timm's `pixel` mode."""

    probability: float = 0.25
    area: tuple[float, float] = (0.02, 1 / 3)
    ratio: tuple[float, float] = (0.3, 1 / 0.3)
    kind: Literal["random_erasing"] = "random_erasing"

    def __post_init__(self) -> None:
        _validate_range("probability", self.probability, 0, 1)
        _validate_range("area[0]", self.area[0], 0, self.area[1])
        _validate_range("area[1]", self.area[1], 0, 1)
        _validate_range("ratio[0]", self.ratio[0], 0.001, self.ratio[1])

    def sample_steps(self, size: Size, rng: RandomStreams) -> np.ndarray:
        areas = float(self.area[0]), float(self.area[1])
        ratios = float(self.ratio[0]), float(self.ratio[1])
        return samplers.sample_erasing(rng.counters, size, float(self.probability), areas, ratios)
