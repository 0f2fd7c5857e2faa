"""Where a figure was measured."""

import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from headrace import __version__
from headrace.pipelines.resources import usable_cores

_PACKAGES = (
    *("torch", "torchvision", "triton", "timm", "pillow", "simplejpeg", "numba", "lmdb", "av"),
    *("nvidia-dali-cuda120", "nvidia-dali-cuda130", "ffcv", "torchcodec", "decord"),
)


def hardware(device: torch.device) -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "cpu": models[0] if models else platform.machine(),
        "cores": usable_cores(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
    }


def versions() -> dict[str, str]:
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    found = {name: installed[name] for name in _PACKAGES if name in installed}
    return {"python": platform.python_version(), "headrace": __version__, **found}
