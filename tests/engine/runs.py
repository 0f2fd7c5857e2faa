"""Running the trainer in this process, or as real ranks in others."""

import json
import multiprocessing
import os
import socket
import time
from types import SimpleNamespace

import psutil
import pytest
import torch

from headrace.engine.config import load_config
from headrace.engine.data import Labels
from headrace.engine.distributed import World
from headrace.engine.evaluate import evaluate
from headrace.engine.hooks.training import training_hooks
from headrace.engine.recipes import overridden_keys
from headrace.engine.state import State
from headrace.engine.train import train
from headrace.tools.train import main

# Forking from a server that has imported torch starts a rank in milliseconds.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["headrace.engine.train", "torch._dynamo", "tensorboardX"])

each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def state_without_data(config, device, batch_at):
    """Ready for `train_step` on `batch_at(step)`: 3 classes, 6 steps an epoch, and no files."""
    clock = config.clock(6 * config.data.batch_size)
    feed = SimpleNamespace(clock=clock, labels=Labels(3), samples=0, next=batch_at)
    state = State(config, World(torch.device(device)), feed, None)
    state.hooks = dict(training_hooks(state))
    return state


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def torchrun_environment(rank, size, port):
    names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    return names | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}


def _rank(argv, environment, output):
    os.setpgrp()
    os.environ.update({name: str(value) for name, value in environment.items()})
    torch.set_num_threads(1)
    os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    multiprocessing.set_start_method(None, force=True)
    main(argv)


class Run:
    def __init__(self, recipe, folder, overrides):
        self.recipe, self.folder = str(recipe), folder
        self.overrides = [f"run.dir={folder}", *overrides]
        self.ranks = []

    def argv(self, *more):
        return ["-c", self.recipe, "--import", "toys", *self.overrides, *more]

    def config(self, *more):
        return load_config(self.recipe, [*self.overrides, *more])

    def train(self, *more):
        return train(self.config(*more))

    def evaluate(self, *more):
        return evaluate(self.config(*more), overridden_keys(more))

    def start(self, size, *more, environment=torchrun_environment):
        port, output = free_port(), self.folder.with_suffix(".err")
        self.ranks = [
            PROCESSES.Process(
                target=_rank,
                args=(self.argv(*more), os.environ | environment(rank, size, port), output),
            )
            for rank in range(size)
        ]
        for rank in self.ranks:
            rank.start()
        return self

    def wait(self, seconds=90):
        """Each rank's exit status."""
        wait_until(lambda: not any(rank.is_alive() for rank in self.ranks), seconds)
        return [rank.exitcode for rank in self.ranks]

    def finish(self, size, *more, **options):
        assert self.start(size, *more, **options).wait() == [0] * size, self.errors()
        return self

    def kill(self):
        for rank in self.ranks:
            rank.kill()

    def errors(self):
        return self.folder.with_suffix(".err").read_text()

    def load(self, name="last.pt"):
        return torch.load(self.folder / name, weights_only=True)

    def seen(self):
        """What toys.Record kept, by step and then rank."""
        return [self.load(path.name) for path in sorted(self.folder.glob("seen-*.pt"))]

    def lines(self, phase=None):
        path = self.folder / "metrics.jsonl"
        texts = path.read_text().split("\n")[:-1] if path.exists() else []
        return [line for line in map(json.loads, texts) if phase in (None, line["phase"])]


def assert_same_end(run, reference):
    """Bit-identical weights, EMA and optimiser state, and each metric line once."""
    for name in ("last.pt", "best.pt"):
        ours, theirs = run.load(name), reference.load(name)
        for key in ("step", "model", "ema", "optimizer", "scored", "ranks"):
            torch.testing.assert_close(ours[key], theirs[key], rtol=0, atol=0)
        assert (ours["history"], ours["scaler"]) == (theirs["history"], theirs["scaler"])
    assert run.lines("val") == reference.lines("val")
    assert [line["step"] for line in run.lines()] == [line["step"] for line in reference.lines()]
