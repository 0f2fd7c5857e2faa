"""Compiles every kernel that loaders launch, for a GPU that need not exist. Prints JSON.

Usage: python compile_kernels.py PACK CAPABILITY. It must run without TRITON_INTERPRET.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from headrace.pipelines import ImageLoader
from headrace.pipelines.augment import RandAugment
from headrace.pipelines.backends.triton import backend

compiled = {}
run_kernel = JITFunction.run


def compile_without_launch(function, *arguments, grid, warmup, **options):
    kernel = run_kernel(function, *arguments, grid=grid, warmup=True, **options)
    compiled[kernel.hash] = kernel
    dict(zip(function.arg_names, arguments, strict=False)).get("errors", torch.empty(0)).zero_()


class TritonLoader(ImageLoader):
    def _select_backends(self, name):
        return ["triton"]


def run_epoch(pack, **options):
    options = {"batch_size": 32, "size": 32, "cache": False, **options}
    augment = [RandAugment(layers=8, probability=1)]
    for _ in TritonLoader(pack, device="cpu", workers=0, augment=augment, **options):
        pass


def get_resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    counts = {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    return {"name": kernel.name, **counts}


def main(pack, capability):
    target = GPUTarget("cuda", int(capability), 32)
    driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    JITFunction.run = compile_without_launch
    backend.compare_with_cpu = lambda *arguments: None
    for interpolation in ("bilinear", "bicubic"):
        run_epoch(pack, interpolation=interpolation, drop_last=True)
    full_batch_count = len(compiled)
    for options in ({}, {"batch_size": 1}, {"batch_size": 7, "size": (17, 1)}, {"cache": True}):
        run_epoch(pack, **options)
    kernels = [get_resources(kernel) for kernel in compiled.values()]
    print(json.dumps({"kernels": kernels, "recompiled": len(compiled) - full_batch_count}))


if __name__ == "__main__":
    main(*sys.argv[1:])
