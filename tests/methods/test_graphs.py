"""torch.compile makes a bounded number of graphs, whatever changes in a run."""

import pytest
import torch
from method_toys import ATOMNAS, PRUNE, QUANTISED, SLIMMABLE, UNIVERSAL, WITHER
from runs import state_without_data

from headrace.engine.loop import started, train_step

SMALL = "model.args={blocks: [1], bottleneck: false}"
SIZES = [12, 13, 14, 15]
STAGES = ", ".join(f"{{size: {s}, until: {i + 1} steps}}" for i, s in enumerate(SIZES))
# The keys, and the steps at which graphs are made, with their number.
CASES = {
    "widths": ([*SLIMMABLE, SMALL], {0: 3}),
    "random_widths": ([*UNIVERSAL, SMALL], {0: 2}),
    "sizes_and_uneven_parts": (
        ["model.args.bn=false", f"data.stages=[{STAGES}]", "train.accumulate=3"],
        dict.fromkeys(range(5), 2),
    ),
    "pruning": ([*ATOMNAS, f"hooks=[{WITHER}, {PRUNE}]"], {0: 1, 6: 1}),
    # A quantised network's first step takes its ranges from the data, uncompiled.
    "bit_widths": ([*QUANTISED["adabits"], SMALL], {1: 2}),
    "learnt_bit_widths": (
        [*QUANTISED["fracbits"], SMALL, "schedule.warmup=3 steps"],
        {1: 1, 3: 1, 6: 1},
    ),
    "folding": ([*QUANTISED["hawq"], SMALL, "method.scheme=48"], {1: 1, 6: 1}),
}


@pytest.mark.parametrize(("keys", "expected"), CASES.values(), ids=CASES)
def test_graphs_are_made_only_when_the_network_or_its_input_changes(
    make_run, monkeypatch, keys, expected
):
    made, compile_ = {}, torch.compile

    def count(graph, inputs):
        made[state.step] = made.get(state.step, 0) + 1
        return graph

    def batch_at(step):
        size = SIZES[step] if config.data.stages and step < len(SIZES) else 16
        return torch.randn(4, 3, size, size), torch.arange(4) % 3

    # With `fullgraph`, a break is an error, and so is reaching the limit of recompiles.
    monkeypatch.setattr(
        torch, "compile", lambda f, mode, **kept: compile_(f, backend=count, fullgraph=True, **kept)
    )
    config = make_run(*keys, "train.compile=true", "data.batch_size=4", "mix.cutmix=1").config()
    state = state_without_data(config, "cpu", batch_at)
    with started(state):
        for _ in range(11):
            train_step(state)
    assert made == expected
