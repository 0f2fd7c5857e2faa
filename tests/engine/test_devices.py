"""What differs on CUDA. Where a body can also run on the CPU, it does."""

import pytest
import torch
import torch.distributed as dist
from runs import each_device, state_without_data
from torch._dynamo.utils import counters
from torch.testing import assert_close

from headrace.engine.distributed import World
from headrace.engine.loop import train_step
from headrace.engine.replica import Replica

SEVERAL_PASSES = ["model.name=toys:TwoHeads", "method.kind=toys:BothHeads", "train.accumulate=2"]


@pytest.fixture
def make_state(make_run, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(6, 12, 3, 16, 16, generator=generator).to(device)
    targets = torch.randint(3, (6, 12), generator=generator).to(device)

    def make(*keys):
        config = make_run("train.precision=fp32", *keys).config()
        return state_without_data(config, device, lambda step: (inputs[step], targets[step]))

    return make


def outcome(state):
    """CUDA graphs warm up in the first step, record in the second, and replay in the rest."""
    for _ in range(6):
        train_step(state)
    losses = {name: mean for name, mean in state.meter.take(state.world).items() if "loss" in name}
    return state.network.state_dict(), losses


@each_device
@pytest.mark.parametrize(
    "keys",
    [[], ["train.cuda_graphs=true"], ["train.cuda_graphs=true", *SEVERAL_PASSES]],
    ids=["compiled", "cuda_graphs", "cuda_graphs_several_passes"],
)
def test_compiled_steps_equal_eager_ones(make_state, device, keys):
    eager = outcome(make_state(*keys, "train.cuda_graphs=false"))
    state = make_state(*keys, "train.compile=true")
    counters.clear()
    # Inductor would spend a minute in the C++ compiler.
    with torch.compiler.set_stance(force_backend="eager" if device == "cpu" else None):
        assert_close(outcome(state), eager, rtol=1e-3, atol=1e-3)
    assert counters["stats"]["unique_graphs"] and not counters["inductor"]["cudagraph_skips"]


@each_device
@pytest.mark.parametrize("keys", [[], SEVERAL_PASSES, ["distributed.allreduce=fp16"]], ids=str)
def test_gradients_survive_the_devices_collectives_on_one_rank(make_state, device, keys):
    """NCCL refuses two ranks on one GPU, so here DDP averages over a group of one."""
    alone, state = outcome(make_state(*keys)), make_state(*keys)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        several = World(state.world.device, size=2)
        state.replica = Replica(state.method, state.config.distributed, several)
        assert_close(outcome(state), alone, rtol=1e-3, atol=1e-3)
    finally:
        dist.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.parametrize("override", ["train.precision=fp16", "train.compile=true"])
def test_a_gpu_run_never_waits_between_log_lines_learns_and_moves_to_the_cpu(make_run, override):
    run = make_run(
        *("train.epochs=8", "ema.decay=0.9", "val.calibration_batches=2", override),
        *("run.log_every=1 epoch", "hooks=[{kind: 'toys:ForbidWaiting'}]"),
    )
    assert max(line["score"] for line in run.train("run.device=cuda").history) > 70
    with torch.compiler.set_stance("force_eager"):
        assert run.train("train.epochs=9").step == 54
