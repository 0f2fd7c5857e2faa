"""Times the training step on one batch of drawn shapes, so that the loader plays no part.

overhead: `train`, with its EMA and logging, takes turns with a bare PyTorch loop.
defaults: the step under each other choice of layout, precision or compiling.
optimisers: the update alone, with torch's fused kernels and without them.
"""

import argparse
import json
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from statistics import fmean, median
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.nn.functional as F

from headrace.engine import loop
from headrace.engine.config import Config, load_config
from headrace.engine.distributed import choose_device, join_world
from headrace.engine.errors import RunError
from headrace.engine.networks import place
from headrace.engine.optimizers import OptimizerConfig
from headrace.engine.seeding import choose_algorithms
from headrace.engine.state import State
from headrace.engine.train import prepared
from headrace.tools import arguments, cli

from .machine import hardware
from .steps import OneBatch, one_step_forever

Step = Callable[[], object]
Report = dict[str, Any]

# The recipe, the number of classes, and the batch size on the CPU and on CUDA.
NETWORKS = {
    "resnet8": ("cifar10/resnet8", 10, {"cpu": 128, "cuda": 128}),
    "resnet18": ("imagenet/resnet18", 1000, {"cpu": 8, "cuda": 256}),
    "mobilenet_v2": ("imagenet/mobilenet_v2", 1000, {"cpu": 16, "cuda": 256}),
}
CHOICES = {
    "cpu": ("train.channels_last=false", "train.precision=bf16", "train.compile=true"),
    "cuda": (
        *("train.channels_last=false", "train.precision=fp16", "train.precision=fp32"),
        *("train.compile=false", "train.cuda_graphs=true"),
    ),
}
# Short turns share the machine's noise evenly. On CUDA, the host must have time to run ahead.
_STEPS_A_TURN = {"cpu": 1, "cuda": 25}
_WARM_TURNS = 2


def overhead(network: str, overrides: Sequence[str], steps: int) -> Report:
    with TemporaryDirectory() as folder:
        config = _recipe(network, ["ema.decay=0.999", *overrides, f"run.dir={folder}"])
        with prepared(config) as state, loop.started(state):
            state.feed = OneBatch(config, state.world)
            contenders: dict[str, Step] = {
                "engine": partial(loop.train_step, state),
                "bare": _bare_loop(state).__next__,
            }
            engine, bare = _take_turns(contenders, state.world.device, steps).values()
    return {
        "batch_size": config.data.batch_size,
        # Means, since a median would leave out the steps that write a log line.
        "ms_per_step": {"engine": fmean(engine), "bare": fmean(bare)},
        "overhead_percent": 100 * (sum(engine) / sum(bare) - 1),
        "median_turn_percent": 100 * median(e / b - 1 for e, b in zip(engine, bare, strict=True)),
    }


def defaults(
    network: str, overrides: Sequence[str], steps: int, choices: Sequence[str] = ()
) -> Report:
    config = _recipe(network, overrides)
    choose_algorithms(config.run.deterministic)
    with join_world(config.run.device) as world:
        feed = OneBatch(config, world)
        configs = {"default": config} | {
            choice: _recipe(network, [*overrides, choice])
            for choice in choices or CHOICES[world.device.type]
        }
        # Building a state drops all compiled code, so none may step before the last is built.
        states = {name: State(own, world, feed, None) for name, own in configs.items()}
        contenders = {name: one_step_forever(state).__next__ for name, state in states.items()}
        times = _median_ms(contenders, world.device, steps)
    return {"batch_size": config.data.batch_size, "ms_per_step": times}


def optimisers(network: str, overrides: Sequence[str], steps: int) -> Report:
    from timm.optim import RMSpropTF

    peers: dict[str, Callable[..., torch.optim.Optimizer]] = {
        "sgd": partial(torch.optim.SGD, momentum=0.9, foreach=True),
        "adamw": partial(torch.optim.AdamW, foreach=True),
        "rmsprop": partial(RMSpropTF, momentum=0.9),
    }
    config = _recipe(network, overrides)
    with join_world(config.run.device) as world:

        def fresh_parameters() -> dict[str, torch.nn.Parameter]:
            model = config.model.create(config.model.num_classes)
            place(model, world.device, config.train.channels_last)
            for parameter in model.parameters():
                parameter.grad = torch.randn_like(parameter)
            return dict(model.named_parameters())

        contenders: dict[str, Step] = {}
        for name, unfused in peers.items():
            options: dict[str, Any] = {"lr": 1e-4, "weight_decay": 1e-4}
            ours = OptimizerConfig.model_validate(options | {"name": name, "decay_rule": "all"})
            contenders[name] = ours.build(fresh_parameters(), head="", batch_size=1).step
            contenders[f"{name}, unfused"] = unfused(fresh_parameters().values(), **options).step
        return {"ms_per_step": _median_ms(contenders, world.device, steps)}


def _bare_loop(state: State) -> Iterator[None]:
    """The engine's layout, precision, optimiser and compiling, and nothing else."""
    config, device = state.config, state.world.device
    inputs, targets = state.feed.next(0)
    network = place(config.model.create(state.task.num_classes), device, config.train.channels_last)
    optimizer = config.optimizer.build(dict(network.named_parameters()), "", len(inputs))
    scaler = torch.GradScaler(device.type, enabled=state.scaler.is_enabled())

    def forward(inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(network(inputs), targets)

    mode = "reduce-overhead" if config.train.cuda_graphs else "default"
    compute_loss = torch.compile(forward, dynamic=False, mode=mode) if state.compiles else forward
    while True:
        if config.train.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        with state.autocast():
            loss = compute_loss(inputs, targets)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        yield


def _recipe(network: str, overrides: Sequence[str]) -> Config:
    recipe, classes, batch_sizes = NETWORKS[network]
    device = choose_device(load_config(recipe, overrides).run.device)
    keys = [
        *("data.train=sample:shapes/train", "data.val=sample:shapes/val", "data.cache=false"),
        *(f"data.batch_size={batch_sizes[device.type]}", f"model.num_classes={classes}"),
        # A run that never ends, and whose loss stays ordinary on a batch that never changes.
        *("train.epochs=100000", "val.every=100000 epochs"),
        *("optimizer.lr=1e-4", "schedule.warmup=0"),
    ]
    return load_config(recipe, [*keys, *overrides])


def _median_ms(contenders: Mapping[str, Step], device: torch.device, steps: int) -> Report:
    return {name: median(times) for name, times in _take_turns(contenders, device, steps).items()}


def _take_turns(
    contenders: Mapping[str, Step], device: torch.device, steps: int
) -> dict[str, list[float]]:
    """Each contender's milliseconds a step, in each of its turns after the warm-up."""
    turn = _STEPS_A_TURN[device.type]
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(_WARM_TURNS + -(-steps // turn)):
        for name, step in contenders.items():
            start = _now(device)
            for _ in range(turn):
                step()
            times[name].append(1e3 * (_now(device) - start) / turn)
    return {name: own[_WARM_TURNS:] for name, own in times.items()}


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def command(options: argparse.Namespace) -> None:
    if options.steps < 1:
        raise RunError("--steps must be at least 1")
    logging.getLogger("headrace").setLevel(logging.WARNING)
    checks: dict[str, Callable[[str, Sequence[str], int], Report]] = {
        "overhead": overhead,
        "defaults": partial(defaults, choices=options.choice),
        "optimisers": optimisers,
    }
    check, networks = checks[options.check], options.network or list(NETWORKS)
    report = {network: check(network, options.overrides, options.steps) for network in networks}
    device = choose_device(_recipe(networks[0], options.overrides).run.device)
    print(json.dumps(report | hardware(device), indent=2))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    checks = ("overhead", "defaults", "optimisers")
    parser.add_argument("--check", choices=checks, default="overhead", help="default: overhead")
    parser.add_argument("--network", choices=NETWORKS, action="append", help="default: all")
    parser.add_argument("--steps", type=int, default=50, help="to time, for each contender (50)")
    parser.add_argument(
        "--choice", action="append", metavar="key=value", help="for defaults: compare only these"
    )
    arguments.add_overrides(parser)
    cli.run(parser, command, argv)


if __name__ == "__main__":
    main()
