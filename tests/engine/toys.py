"""A user's module: tiny networks, and a method, a task and hooks of their own."""

import os
import signal
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from headrace.engine.distributed import validate_distinct_gpus
from headrace.engine.hooks import Hook
from headrace.engine.methods import Method, Pass
from headrace.engine.tasks import Classification, Task


class Tiny(nn.Sequential):
    def __init__(self, num_classes, width=8, bn=True, dropout=0.0):
        norm = nn.BatchNorm2d if bn else nn.Identity
        super().__init__(
            *(nn.Conv2d(3, width, 3, 2), norm(width), nn.ReLU()),
            *(nn.Conv2d(width, 32, 3), norm(32), nn.ReLU()),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(dropout)),
            nn.Linear(32, num_classes),
        )


class TwoHeads(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.body = Tiny(16, bn=False)
        self.heads = nn.ModuleDict({name: nn.Linear(16, num_classes) for name in ("big", "small")})
        self.active = "big"

    def forward(self, inputs):
        return self.heads[self.active](self.body(inputs))


class BothHeads(Method):
    """The second pass learns from the first, and skips the first's head."""

    leaves_parameters_unused = True

    def plan(self, step):
        return self.eval_variants()

    def eval_variants(self):
        return ["big", "small"]

    def forward(self, batch, variant, carry):
        self.network.active = variant
        outputs = self.network(batch.inputs)
        loss = F.cross_entropy(outputs, batch.targets if carry is None else carry)
        return Pass(loss, {f"loss/{variant}": loss.detach()}, outputs.detach().softmax(1))

    def extract(self, network, variant):
        network = super().extract(network, variant)
        network.active = variant
        return network


class Regression(Task):
    monitor = "closeness"

    def __init__(self, num_classes, *, scale: float = 1.0):
        super().__init__(num_classes)
        self.scale = scale

    def loss(self, outputs, targets):
        return self.scale * F.mse_loss(outputs[:, 0], targets.float())

    def score(self, outputs, targets):
        return {"closeness": -(outputs[:, 0] - targets).abs()}


def _strike_once(marker, name):
    """Signal this process, unless the marker file says that it has been done."""
    if not Path(marker).exists():
        Path(marker).touch()
        os.kill(os.getpid(), signal.Signals[name])


class Strike(Hook):
    def __init__(self, *, step: int, name: str, marker: str, rank: int = 0):
        self.when, self.name, self.marker = (step, rank), name, marker

    def after_step(self, state):
        if (state.step, state.world.rank) == self.when:
            _strike_once(self.marker, self.name)


class StrikeInValidation(Classification):
    def __init__(self, num_classes, *, marker: str, rank: int = 0):
        super().__init__(num_classes)
        self.marker, self.rank = marker, rank

    def score(self, outputs, targets):
        if int(os.environ.get("RANK", 0)) == self.rank:
            _strike_once(self.marker, "SIGTERM")
        return super().score(outputs, targets)


class Record(Hook):
    """Saves what each step saw beside the checkpoints, and counts steps across resumes."""

    steps = 0

    def after_backward(self, state):
        self.steps += 1
        seen = {
            "inputs": state.batch.inputs,
            "targets": state.batch.targets,
            "teacher": state.batch.teacher_outputs,
            "lr": [group["lr"] for group in state.optimizer.param_groups],
            "weights": state.network.state_dict(),
        }
        torch.save(seen, Path(state.config.run.dir, f"seen-{state.step:03}-{state.world.rank}.pt"))

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, saved):
        self.steps = saved["steps"]


class Halted(Exception):
    pass


class Halt(Hook):
    """Ends the run after one step, before it validates or saves, and says what the step did."""

    def on_start(self, state):
        self.before = [parameter.clone() for parameter in state.network.parameters()]

    def after_step(self, state):
        moved = not all(map(torch.equal, self.before, state.network.parameters()))
        raise Halted(state.loss_total.item(), moved)


class ForbidWaiting(Hook):
    """From step 2 to step 5, anything that makes the host wait for CUDA raises an error."""

    def before_step(self, state):
        if state.step in (2, 5):
            torch.cuda.set_sync_debug_mode("error" if state.step == 2 else "default")

    def close(self):
        torch.cuda.set_sync_debug_mode("default")


class Dawdle(Hook):
    def after_step(self, state):
        time.sleep(0.02)


class Poison(Hook):
    def __init__(self, *, step: int, what: str):
        self.step, self.what = step, what

    def before_step(self, state):
        if state.step == self.step and self.what == "loss":
            state.batch = state.batch._replace(inputs=state.batch.inputs * torch.nan)

    def after_backward(self, state):
        if state.step == self.step and self.what == "weights":
            next(state.network.parameters()).grad.fill_(torch.inf)


class Narrow(Hook):
    """Keeps the first four channels of Tiny's first layer from step 3 on."""

    def before_step(self, state):
        if state.step != 3:
            return
        saved = state.state_dict()

        def cut(name, tensor):
            if name == "3.weight":
                return tensor[:, :4]
            return tensor[:4] if name[0] in "01" and tensor.ndim else tensor

        for key in ("model", "ema"):
            saved[key] = {name: cut(name, tensor) for name, tensor in saved[key].items()}
        for name, moments in saved["optimizer"].items():
            moments.update({key: cut(name, tensor) for key, tensor in moments.items()})
        state.build(saved | {"architecture": {"width": 4}})


class ReportGpu(Hook):
    """Runs the duplicate GPU check on CPU ranks, with one GPU name per rank."""

    def __init__(self, *, gpus: list[str]):
        self.gpus = gpus

    def check(self, state):
        validate_distinct_gpus(state.world, self.gpus[state.world.rank])


class UnusedHead(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.unused, self.body = nn.Linear(2, 2), Tiny(num_classes, bn=False)

    def forward(self, inputs):
        return self.body(inputs)


class InputRouted(nn.Module):
    """Each sample selects its head, so the used parameters vary by pass and by rank."""

    def __init__(self, num_classes):
        super().__init__()
        self.body = Tiny(8, bn=False)
        self.heads = nn.ModuleList(nn.Linear(8, num_classes) for _ in range(2))

    def forward(self, inputs):
        outputs = []
        for row, (sample, features) in enumerate(zip(inputs, self.body(inputs), strict=True)):
            # The all-zero example batch uses both heads.
            index = int(sample[0, 0, 0] > 0) if sample.any() else row % 2
            outputs.append(self.heads[index](features))
        return torch.stack(outputs)


class AuxiliaryHead(nn.Module):
    def __init__(self, num_classes, as_mapping=False):
        super().__init__()
        self.body, self.as_mapping = Tiny(8, bn=False), as_mapping
        self.auxiliary, self.head = nn.Linear(8, num_classes), nn.Linear(8, num_classes)

    def forward(self, inputs):
        features = self.body(inputs)
        outputs = {"aux": self.auxiliary(features), "out": self.head(features), "pooled": features}
        return outputs if self.as_mapping else (outputs["out"], outputs["aux"], features)
