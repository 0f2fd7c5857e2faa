"""The checks in their order: each one's command, requirements and targets."""

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from headrace.pipelines.resources import usable_cores

from . import outcomes
from .inputs import Inputs, PackName
from .outcomes import Outcome

CHECKOUT = Path(__file__).resolve().parents[2]
GPU, CLONE, TRITON = "a GPU", "a clone, with its tests", "a GPU or TRITON_INTERPRET=1"
_DALI = "nvidia.dali"
_CORE_COUNT = 4

Command = Sequence[object]
"""The arguments after `python -m`."""


@dataclass(frozen=True)
class Check:
    name: str
    command: Command
    evaluate: Callable[[str], Outcome]
    timeout: float
    requirements: Sequence[str] = ()
    """GPU, CLONE, TRITON, or modules."""
    packs: Sequence[PackName] = ()
    precompile: Command = ()
    """Fills torch.compile's disk cache for `command`, in parallel with other untimed work."""
    is_timed: bool = True


def list_checks(inputs: Inputs, device_kind: str) -> list[Check]:
    """Every command names its backend, because `auto` could fall back to another one."""
    scale = inputs.scale
    timing = f"--rounds={scale.rounds}", "--seconds=1"
    # One core is left for the main process.
    worker_count = min(_CORE_COUNT - 1, scale.batch_size - 1)
    restriction = f"--cores={_CORE_COUNT}", f"data.workers={worker_count}"

    def get_recipe(pack: PackName, backend: str = scale.backend) -> list[str]:
        is_video = pack != "photo_pack"
        return [
            *("-c", "kinetics400/tsn" if is_video else "imagenet/resnet18", *timing),
            *(f"data.train={inputs.get_pack_path(pack)}", f"data.backend={backend}"),
            f"data.batch_size={scale.video_batch_size if is_video else scale.batch_size}",
            *(f"data.size={scale.crop_size}", f"run.device={device_kind}"),
        ]

    def get_bench_command(pack: PackName, backend: str = scale.backend) -> list[str]:
        options = "--json", "--loader-only", f"--samples={scale.photo_count}"
        return ["headrace.tools.bench_loader", *options, *get_recipe(pack, backend)]

    def compare_with_dali(name: str, pack: PackName, target: float, *overrides: str) -> Check:
        originals = inputs.photos if pack == "photo_pack" else inputs.videos
        command = [*get_bench_command(pack), *restriction, "data.crop.kind=random_resized"]
        command += [*overrides, "--peers=dali", f"--originals={originals}"]
        evaluate = partial(outcomes.evaluate_ratios, {"dali": target})
        return Check(name, command, evaluate, 120, [_DALI], [pack])

    def time_training(name: str, model: str, **targets: float) -> Check:
        command = ["headrace.benchmarks.training", *get_recipe("photo_pack")]
        command += [f"model.name={model}", "model.num_classes=1000"]
        options = [
            f"--originals={inputs.photos}",
            "--peers",
            "timm" if "timm" in targets else "none",
        ]
        options += ["--synthetic", "--seconds=1.5"] if "synthetic" in targets else []
        precompile = [*command, "--peers=none", "--rounds=1", "--seconds=0.01"]
        evaluate = partial(outcomes.evaluate_ratios, targets)
        return Check(name, [*command, *options], evaluate, 180, [], ["photo_pack"], precompile)

    def time_backend(name: str, pack: PackName, backend: str, *requirements: str) -> Check:
        command = [*get_bench_command(pack, backend), "--peers=none", "--seconds=0.6"]
        return Check(name, command, partial(outcomes.evaluate_ratios, {}), 40, requirements, [pack])

    triton_packs: list[PackName] = ["photo_pack", "jpeg_pack"]
    triton = [
        *("headrace.benchmarks.gpu.triton_rates", *map(inputs.get_pack_path, triton_packs)),
        *(f"--device={device_kind}", f"--batch-size={scale.batch_size}"),
        *(f"--size={scale.crop_size}", f"--cores={_CORE_COUNT}", f"--workers={worker_count}"),
        *(f"--rounds={scale.rounds}", "--seconds=0.6"),
    ]
    triton_timeout = 120 if device_kind == "cuda" else 400
    dense = "data.video.frames=16", "data.video.sampling=dense", "data.video.stride=4"
    tiles = ["headrace.benchmarks.gpu.tiles", *get_recipe("photo_pack", "dali")]
    tiles += [f"--originals={inputs.photos}", "--seconds=0.6"]
    scaling = ["headrace.benchmarks.supply_checks", "scaling", *get_recipe("photo_pack", "cpu")]
    graphs = [
        *("headrace.benchmarks.step_checks", "--check=defaults", "--network=resnet18"),
        *("--choice=train.cuda_graphs=true", "data.backend=cpu"),
    ]
    precompile_graphs = [*graphs, "--steps=1"]
    return [
        Check("triton", triton, outcomes.evaluate_triton, triton_timeout, [TRITON], triton_packs),
        compare_with_dali("loader", "photo_pack", 5),
        compare_with_dali("video", "jpeg_pack", 10),
        _create_tests_check(inputs.directory / "tests.xml"),
        time_training("resnet50", "resnet50", synthetic=0.95),
        time_training("resnet18", "resnet18", synthetic=0.85, timm=2),
        compare_with_dali("video_dense", "jpeg_pack", 10, *dense),
        Check("tiles", tiles, outcomes.evaluate_tiles, 40, [_DALI], ["photo_pack"]),
        time_backend("dali_backend", "photo_pack", "dali", _DALI),
        time_backend("cpu_backend", "photo_pack", "cpu"),
        time_backend("h264_cpu", "h264_pack", "cpu"),
        time_backend("h264_hybrid", "h264_pack", "hybrid", GPU, _DALI),
        Check(
            "scaling", [*scaling, "--rounds=2"], outcomes.evaluate_scaling, 60, [], ["photo_pack"]
        ),
        Check("cuda_graphs", graphs, outcomes.evaluate_graphs, 150, [GPU], [], precompile_graphs),
        time_training("mobilenet_v2", "mobilenetv2_100", timm=2),
    ]


def is_installed(module: str) -> bool:
    parent = module.rpartition(".")[0]
    return (not parent or is_installed(parent)) and bool(importlib.util.find_spec(module))


def _create_tests_check(results: Path) -> Check:
    command = ["pytest", CHECKOUT / "tests", "-m", "gpu", "-q", "-p", "no:cacheprovider"]
    command += ["--continue-on-collection-errors", "--durations=10", f"--junitxml={results}"]
    if is_installed("xdist"):
        # The other cores compile the networks of later checks.
        command += [f"--numprocesses={min(usable_cores() // 2, 8)}", "--dist=worksteal"]
    requirements = GPU, CLONE, "pytest"
    return Check(
        "tests",
        command,
        lambda _: outcomes.evaluate_tests(results),
        240,
        requirements,
        is_timed=False,
    )
