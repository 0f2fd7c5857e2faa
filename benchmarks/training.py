"""Times whole training, with no decoded cache, beside plain PyTorch loops over other loaders."""

import argparse
import json
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from headrace.engine import plugins
from headrace.engine.config import Config, load_config
from headrace.engine.feed import Feed
from headrace.engine.loop import started, train_step
from headrace.engine.state import State
from headrace.engine.train import prepared
from headrace.tools import arguments, cli

from . import image_peers
from .compare import (
    OURS,
    choose_peers,
    count_peer_workers,
    known_peers,
    peers_work,
    summarize_rates,
)
from .machine import hardware, versions
from .steps import OneBatch
from .timing import Contender, consume, interleaved_rates
from .work import PEER_ERRORS, Batches, Peer, Work, summarize_error

SYNTHETIC = "synthetic"
# Inputs that a peer has normalised already are taken as they are.
_NORMALISING_PEERS: dict[str, Peer] = {"timm": image_peers.timm_normalised}
# Nothing but steps, and none that could overflow.
_ENDLESS = (
    *("train.epochs=1000000", "val.every=1000000 epochs", "run.save_every=1000000 epochs"),
    *("optimizer.lr=1e-3", "data.cache=false"),
)
_WARM_STEPS = 4


class Patches(nn.Sequential):
    """One convolution and a classifier: light enough for any loader to be the limit."""

    def __init__(self, num_classes: int, width: int = 16) -> None:
        stem = nn.Conv2d(3, width, 8, stride=16, bias=False), nn.BatchNorm2d(width), nn.ReLU()
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, num_classes)
        super().__init__(*stem, *head)

    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs.flatten(2, -2))  # A clip's frames are one tall picture.


def race(
    recipe: str,
    overrides: Sequence[str],
    peers: Sequence[str] | None,
    originals: str | None,
    rounds: int,
    seconds: float,
    synthetic: bool = False,
) -> dict[str, Any]:
    """With `synthetic`, the same compiled step also takes turns on one batch on the device."""
    plugins.allow("headrace.benchmarks.training")
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        source = load_config(recipe, overrides).data.source("train")
        places = f"data.val={json.dumps(source)}", f"run.dir={scratch / 'run'}"
        config = load_config(recipe, [*overrides, *_ENDLESS, *places])
        state = stack.enter_context(prepared(config))
        stack.enter_context(started(state))
        waits: list[float] = []
        loader = state.feed.loader
        contenders: dict[str, Batches] = {
            OURS: Contender(_run_steps(state, state.feed, waits), loader.workers)
        }
        if synthetic:
            steps = _run_steps(state, OneBatch(config, state.world), [])
            contenders[SYNTHETIC] = Contender(steps, loader.workers)
        for steps in contenders.values():
            consume(steps, _WARM_STEPS)

        known = {**known_peers(config), **({} if config.data.video else _NORMALISING_PEERS)}
        unavailable, peer_workers = {}, count_peer_workers(loader)
        if chosen := choose_peers(known, peers):
            work = peers_work(config, loader, originals, scratch, peer_workers)
        for name, peer in chosen.items():
            try:
                steps = _plain_steps(peer(work), work, state)
                consume(steps, _WARM_STEPS)
                contenders[name] = steps
            except PEER_ERRORS as error:
                unavailable[name] = summarize_error(error)
        waits.clear()
        results = summarize_rates(interleaved_rates(contenders, peer_workers, rounds, seconds))

    # On CUDA the host runs ahead of the device, so its waiting need not delay any step.
    data_wait = statistics.fmean(waits) * results[OURS]["rate"] / config.data.batch_size
    return {
        "model": config.model.name,
        "batch_size": config.data.batch_size,
        "backend": loader.backend,
        "results": results,
        "data_wait": data_wait if loader.device.type == "cpu" else None,
        "unavailable": unavailable,
        "hardware": hardware(loader.device),
        "versions": versions(),
    }


def _run_steps(state: State, feed: Feed, waits: list[float]) -> Batches:
    while True:
        state.feed = feed
        train_step(state)
        waits.append(feed.delivered_at - feed.asked_at)
        yield state.batch.inputs


def _plain_steps(batches: Batches, work: Work, state: State) -> Iterator[Tensor]:
    """The usual loop, in the engine's precision. Its labels are constant, which spares it work."""
    config: Config = state.config
    device, on_gpu = work.device, work.device.type == "cuda"
    network = config.model.create(state.task.num_classes).to(device)
    layout = torch.channels_last if on_gpu and not config.data.video else torch.preserve_format
    network.to(memory_format=layout)  # type: ignore[call-overload]
    optimizer = torch.optim.SGD(network.parameters(), 1e-3, momentum=0.9, weight_decay=1e-4)
    scaler = torch.GradScaler(device.type, enabled=state.dtype == torch.float16)
    shape = (-1, *[1] * (3 if config.data.video else 2))
    mean, std = (
        255 * torch.tensor(values, device=device).view(shape)
        for values in (config.data.mean, config.data.std)
    )
    targets = torch.zeros(config.data.batch_size, dtype=torch.int64, device=device)
    for inputs in batches:
        if inputs.dtype == torch.uint8:
            inputs = inputs.float().sub_(mean).div_(std)
        with state.autocast():
            outputs = network(inputs.to(memory_format=layout))
            loss = F.cross_entropy(outputs, targets[: len(inputs)])
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        yield inputs


def command(options: argparse.Namespace) -> None:
    inputs = options.config, options.overrides, options.peers, options.originals
    report = race(*inputs, options.rounds, options.seconds, options.synthetic)
    print(json.dumps(report, indent=2))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    arguments.add_recipe(parser)
    arguments.add_comparison(parser)
    parser.add_argument(
        "--synthetic", action="store_true", help="also time the step on one batch on the device"
    )
    cli.run(parser, command, argv)


if __name__ == "__main__":
    main()
