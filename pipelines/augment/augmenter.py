"""Samples a batch's steps, and runs them in torch: one call per slot and operation."""

from collections.abc import Sequence

import numpy as np
import torch

from ..device import upload
from ..errors import DataError
from ..plan import Plan
from .operations import OPERATION_FUNCTIONS
from .policies import Policy
from .steps import Operation, Style

_RANDOM_STREAM = 1
_CPU_CHUNK_BYTES = 1 << 18


class Augmenter:
    def __init__(
        self,
        policies: Sequence[Policy],
        plan: Plan,
        shape: tuple[int, ...],
        interpolation: str,
        mean: Sequence[float],
        std: Sequence[float],
        device: torch.device,
    ) -> None:
        for policy in policies:
            if not hasattr(policy, "sample_steps"):
                raise DataError(
                    f"augment takes the policies of headrace.pipelines.augment, not "
                    f"{type(policy).__module__}.{type(policy).__name__}; pass it as transform"
                )
        if shape[-1] != 3:
            raise DataError(f"augment requires RGB pixels, but samples have {shape[-1]} channels")
        self._policies, self._plan = policies, plan
        self._size = height, width = shape[-3], shape[-2]
        fill = 255 * torch.tensor(mean).expand(3)
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(2 * height, 2 * width, 3, generator=generator)
        noise = (fill + 255 * torch.tensor(std) * noise).round().clamp(0, 255).to(torch.uint8)
        self.style = Style(interpolation, fill.round().to(device), noise.to(device))
        # This call also compiles the samplers, so that forked workers inherit them.
        self.step_count: int = self.sample_steps(0, range(1)).shape[1]

    def sample_steps(self, epoch: int, positions: range) -> np.ndarray:
        """Return float32 steps, len(positions) × `step_count` × `STEP_WIDTH`. Uses no device.

        Each policy keeps its own slots. Compacting across policies would mix their operations in
        every slot, which takes more torch calls and more kernel launches.
        """
        rng = self._plan.create_streams(epoch, positions, _RANDOM_STREAM)
        steps = [policy.sample_steps(self._size, rng) for policy in self._policies]
        return steps[0] if len(steps) == 1 else np.concatenate(steps, axis=1)

    def __call__(self, pixels: torch.Tensor, epoch: int, positions: range) -> None:
        """Augment the samples at `positions`, in place. The frames of a clip share their steps."""
        samples = pixels.view(len(positions), -1, *self._size, 3)
        run_steps(samples, self.sample_steps(epoch, positions), self.style)


def run_steps(samples: torch.Tensor, steps: np.ndarray, style: Style) -> None:
    """Apply `steps` in place to uint8 `samples`, N × frames × H × W × 3, with torch operations."""
    for slot in range(steps.shape[1]):
        codes = steps[:, slot, 0]
        for code in set(codes.tolist()):
            if code != Operation.NONE:
                (rows,) = (codes == code).nonzero()
                _run_operation(Operation(int(code)), samples, rows, steps[:, slot, 1:], style)


def _run_operation(
    operation: Operation,
    samples: torch.Tensor,
    rows: np.ndarray,
    parameters: np.ndarray,
    style: Style,
) -> None:
    function, frame_count = OPERATION_FUNCTIONS[operation], samples.shape[1]
    # On a CPU, a chunk's temporaries should fit in the cache. A GPU needs few, large calls.
    sample_bytes = samples.numel() // samples.shape[0]
    chunk_size = max(_CPU_CHUNK_BYTES // sample_bytes, 1) if samples.is_cpu else len(rows)
    for start in range(0, len(rows), chunk_size):
        chunk = rows[start : start + chunk_size]
        first, last = int(chunk[0]), int(chunk[-1])
        is_consecutive = last - first + 1 == len(chunk)
        index = slice(first, last + 1) if is_consecutive else upload(chunk, samples.device)
        frame_parameters = parameters[chunk].repeat(frame_count, axis=0)
        result = function(samples[index].flatten(0, 1), frame_parameters, style)
        samples[index] = result.unflatten(0, (-1, frame_count))
