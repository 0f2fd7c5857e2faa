"""Runs an exported program. Between its input and its output there are only integers."""

import json
import os
from collections.abc import Sequence
from typing import Any, Self

import numba
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .program import Program


class IntegerNetwork:
    def __init__(self, program: Program, input_shape: Sequence[int] | None = None) -> None:
        self.description, self._tensors = program
        self._input_shape = input_shape

    @classmethod
    def load(cls, path: str | os.PathLike) -> Self:
        """From the .safetensors file that `headrace export` writes for a `hawq` checkpoint."""
        from safetensors import safe_open
        from safetensors.torch import load_file

        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        if "program" not in metadata:
            raise ValueError(f"{path} holds no integer program; export a hawq checkpoint")
        program = Program(json.loads(metadata["program"]), load_file(path))
        return cls(program, json.loads(metadata["preprocessing"])["input_shape"])

    def quantise(self, inputs: Tensor) -> Tensor:
        """Normalised float images as the integers that the network takes."""
        given = self.description["input"]
        return (inputs.double() / given["scale"]).round().clamp(given["low"], given["high"]).long()

    def __call__(self, integers: Tensor) -> Tensor:
        """int64 logits, in units of `description["output_scale"]`."""
        # The multipliers include the area of global pooling, so another size would be misscaled.
        if self._input_shape and list(integers.shape[1:]) != list(self._input_shape):
            raise ValueError(
                f"the program was exported for input shape {list(self._input_shape)}, not "
                f"{list(integers.shape[1:])}; export it again with another data.val_size"
            )
        steps, values = self.description["steps"], {"input": integers}
        last_use = {name: step["name"] for step in steps for name in step["inputs"]}
        for step in steps:
            values[step["name"]] = self._run(step, *(values[name] for name in step["inputs"]))
            values = {k: v for k, v in values.items() if last_use.get(k) != step["name"]}
        return values[steps[-1]["name"]]

    def _run(self, step: dict[str, Any], x: Tensor, *others: Tensor) -> Tensor:
        def tensor(key: str) -> Tensor:
            return self._tensors[f"{step['name']}.{key}"]

        def by_channel(key: str) -> Tensor:
            return tensor(key).view(-1, *[1] * (x.ndim - 2))

        match step["kind"]:
            case "rescale":
                shift = by_channel("shift")
                x = (x * by_channel("multiplier")).add_(1 << shift - 1).bitwise_right_shift_(shift)
                return x.clamp_(step["low"], step["high"]) if "low" in step else x
            case "convolution":
                return _convolve(x, tensor("weight"), step).add_(by_channel("bias"))
            case "linear":
                return F.linear(x, tensor("weight").long(), tensor("bias").long())
            case "relu":
                limited = f"{step['name']}.top" in self._tensors
                return x.relu().minimum(by_channel("top")) if limited else x.relu()
            case "add":
                return x + others[0]
            case "concatenate":
                return torch.cat([x, *others], 1)
            case "global_sum":
                sums = x.reshape(*x.shape[:2], -1).sum(2)
                return sums.view(*sums.shape, *[1] * (step["axes"] - 2))
            case "max_pool":
                return F.max_pool2d(x, *step["window"])
            case "sum_pool":
                return F.avg_pool2d(x, *step["window"], divisor_override=1)  # type: ignore[misc]
        raise ValueError(f"the program has an unknown step, {step['kind']!r}")


def _convolve(x: Tensor, weight: Tensor, step: dict[str, Any]) -> Tensor:
    (down, across), groups = step["padding"], step["groups"]
    x = F.pad(x.short(), (across, across, down, down))
    for axis, (stride, gap) in enumerate(zip(step["stride"], step["dilation"], strict=True), 2):
        x = x.unfold(axis, gap * (weight.shape[axis] - 1) + 1, stride)[..., ::gap]
    count, _, height, width, *_ = x.shape
    patches = x.unflatten(1, (groups, -1)).permute(1, 0, 3, 4, 5, 6, 2)
    patches = patches.reshape(groups, count * height * width, -1).contiguous()
    filters = weight.short().movedim(1, -1).reshape(groups, len(weight) // groups, -1).contiguous()
    if patches.shape[2] != filters.shape[2]:
        raise ValueError(f"{step['layer']} does not fit its input")
    sums = torch.from_numpy(_products(patches.numpy(), filters.numpy()))
    return sums.view(count, height, width, -1).movedim(3, 1)


@numba.njit(nogil=True, cache=True)
def _products(patches: np.ndarray, filters: np.ndarray) -> np.ndarray:
    """torch has no vectorised integer convolution on every CPU."""
    out = np.empty((patches.shape[1], len(filters), filters.shape[1]), np.int64)
    for group in range(len(filters)):
        for place in range(patches.shape[1]):
            for channel in range(filters.shape[1]):
                total = np.int32(0)
                for k in range(filters.shape[2]):
                    total = np.int32(total + patches[group, place, k] * filters[group, channel, k])
                out[place, group, channel] = total
    return out
