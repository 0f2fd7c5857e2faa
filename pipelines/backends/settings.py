"""The loader's arguments that backends are built from."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..augment.augmenter import Augmenter
from ..augment.policies import Policy
from ..device import HOST
from ..plan import Plan
from ..reader import Reader
from ..render import Interpolation
from .cpu import CpuBackend, Transform
from .reference import Reference


@dataclass(frozen=True, kw_only=True)
class BackendSettings:
    plan: Plan
    reader: Reader
    device: torch.device
    interpolation: Interpolation
    mean: Sequence[float]
    std: Sequence[float]
    transform: Transform | None
    augment: Sequence[Policy]
    workers: int | None
    """None selects the backend's default."""
    cache: bool
    device_cache_fraction: float
    decode_counts: Counter[str]
    """An output: the samples that each decoder has delivered."""

    def create_augmenter(self, device: torch.device) -> Augmenter | None:
        style = self.reader.shape, self.interpolation, self.mean, self.std, device
        return Augmenter(self.augment, self.plan, *style) if self.augment else None

    def create_cpu_backend(self, augments: bool = True) -> CpuBackend:
        augmenter = self.create_augmenter(HOST) if augments else None
        options = self.interpolation, self.device, self.transform, augmenter
        return CpuBackend(self.reader, *options, decode_once=self.plan.repeats > 1)

    def create_reference(self) -> Reference:
        return Reference(self.plan, self.reader, self.interpolation)
