"""Between log lines, the host only queues work: it neither waits for the device nor lags it."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from method_toys import ATOMNAS, HRNAS, PRUNE, QUANTISED, SLIMMABLE, UNIVERSAL, Maps
from runs import state_without_data
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from toys import Tiny

from headrace.engine.loop import train_step
from headrace.engine.methods import METHODS
from headrace.engine.tasks import TASKS

EXTRAS = ["data.batch_size=4", "ema.decay=0.9", "train.clip_norm=1"]
TAUGHT = ["train.accumulate=2", "distill.teacher={name: 'toys:Tiny', pretrained: teacher.pt}"]
DENSE = [
    "model.name=method_toys:Maps",
    "distill.teacher={name: 'method_toys:Maps', pretrained: maps.pt}",
]
OPTIMIZERS = ["sgd", "adam", "adamw", "rmsprop"]
OF_METHOD = {
    "plain": [*TAUGHT, "mix.mixup=1", f"hooks=[{PRUNE}]", *ATOMNAS],
    "slimmable": [*SLIMMABLE, "method.distill=0.5", "mix.cutmix=1"],
    "us_slimmable": [*UNIVERSAL, "method.sampling=nonuniform", "method.passes=3"],
    "twin_bn": [*HRNAS, f"hooks=[{PRUNE}]"],
    "quantised": [
        *QUANTISED["lsq"],
        "method={prox_epochs: 1, gradient_statistics: true}",
    ],
    **{name: keys for name, keys in QUANTISED.items() if name != "lsq"},
}
OF_TASK = {
    "classification": [*TAUGHT, "task.label_smoothing=0.1", "mix.cutmix=1"],
    "multi_label": ["task.kind=multi_label", "data.video.multi_label=true", "mix.mixup=1"],
    "keypoints": [*DENSE, "task={kind: keypoints, joint_weights: [1, 2, 1]}"],
    "segmentation": [*DENSE, "task.kind=segmentation"],
}
CASES = {
    **{name: OF_METHOD[name] for name in METHODS},
    **{name: OF_TASK[name] for name in TASKS},
    **{name: [f"optimizer.name={name}"] for name in OPTIMIZERS},
    "fracbits_assigned": [*QUANTISED["fracbits"], "method.assign_at=0"],
}
TARGETS = {
    "classification": torch.arange(4) % 3,
    "multi_label": torch.eye(4, 3),
    "keypoints": torch.full((4, 3, 3), 0.5),
    "segmentation": torch.ones(4, 16, 16, dtype=torch.long),
}
READS = {
    Tensor.item,
    Tensor.tolist,
    Tensor.numpy,
    Tensor.__bool__,
    Tensor.__float__,
    Tensor.__int__,
}


class Watch(TorchFunctionMode):
    """Fails on a read, and on a copy from pageable memory, for which CUDA would wait as well."""

    def __init__(self, device):
        super().__init__()
        self.device = torch.empty(0, device=device).device  # With its index.

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function not in READS or args[0].device != self.device, "a read"
        result = function(*args, **(kwargs or {}))
        if function in (Tensor.__getitem__, Tensor.__setitem__) and args[0].device == self.device:
            index = args[1] if isinstance(args[1], tuple) else [args[1]]
            kinds = {part.device if isinstance(part, Tensor) else type(part) for part in index}
            assert not kinds & ({list, torch.device("cpu")} - {self.device}), "a copied index"
        if isinstance(result, Tensor) and result.device == self.device:
            assert function not in (torch.tensor, torch.as_tensor, Tensor.new_tensor), "a copy"
            if function in (Tensor.to, Tensor.copy_, Tensor.type_as):
                assert args[function is Tensor.copy_].device == self.device, "a copy"
        return result


@contextmanager
def watching(device):
    """On the meta device, tensors have no values, so even a read inside torch raises an error."""
    with pytest.MonkeyPatch.context() as patch, Watch(device):
        patch.setattr(nn.Module, "named_modules", lambda *_, **__: pytest.fail("a walk"))
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            if device == "cuda":
                torch.cuda.set_sync_debug_mode("default")


def on(device, precision, names):
    marks = [pytest.mark.gpu] if device == "cuda" else []
    return [pytest.param(name, device, precision, marks=marks) for name in names]


@pytest.mark.parametrize(
    ("name", "device", "precision"),
    [
        *on("meta", "fp32", [name for name in CASES if name != "fracbits_assigned"]),
        # These need values: the loss scaler, the fused kernels, and the choice of bit-widths.
        *on("cpu", "fp16", OPTIMIZERS),
        *on("cpu", "fp32", ["fracbits_assigned"]),
        *on("cuda", "bf16", CASES),
        *on("cuda", "fp16", OPTIMIZERS),
    ],
)
def test_a_step_moves_nothing_between_host_and_device(
    make_run, tmp_path, monkeypatch, name, device, precision
):
    monkeypatch.chdir(tmp_path)
    torch.save(Tiny(3).state_dict(), "teacher.pt")
    torch.save(Maps(3).state_dict(), "maps.pt")
    config = make_run(*EXTRAS, *CASES[name], f"train.precision={precision}").config()
    batch = torch.randn(4, 3, 16, 16).to(device), TARGETS[config.task.kind].to(device)
    state = state_without_data(config, device, lambda step: batch)
    if device == "meta":
        state.autocast = nullcontext
        monkeypatch.setattr(torch, "_sample_dirichlet", torch.rand_like)  # It has no meta kernel.
    for hook in state.hooks.values():
        hook.load_state_dict({"normaliser": 100.0})  # Pruning would read it once, at the start.
        hook.on_start(state)
    state.step = 1  # Past the quantisers' start.
    train_step(state)

    with watching(device):
        train_step(state)
    assert state.step == 3


@pytest.mark.parametrize(
    "offence",
    [
        lambda x: x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: x[torch.arange(2)],
        lambda x: x + torch.tensor(1.0, device=x.device),
        lambda x: x + torch.ones(3).to(x.device),
        lambda x: x.copy_(torch.ones(3)),
        lambda x: [*nn.ReLU().parameters()],
    ],
)
def test_the_watch_catches(offence):
    x = torch.zeros(3, device="meta")
    with pytest.raises((AssertionError, RuntimeError, pytest.fail.Exception)), watching("meta"):
        offence(x)
