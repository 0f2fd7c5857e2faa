"""Everything that a run knows, and the one builder behind a start, a resume and a new shape."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

import torch
from torch import nn

from .. import __version__
from ..models.anatomy import find_head
from . import batchnorm
from .batch import Batch
from .checkpoint import Checkpoint
from .config import Config
from .distributed import World
from .ema import Ema
from .errors import RunError
from .feed import Feed
from .journal import Journal
from .memory import keep_freed_memory
from .meter import Meter
from .methods import METHODS, Method
from .networks import explain_input_errors, place, validate_training_sizes
from .objective import Objective
from .optimizers import find_no_decay_patterns, load_named_state, named_state
from .replica import Replica, has_unused_parameters
from .seeding import seed_everything
from .tasks import TASKS, Task
from .weights import load_exactly
from .weights_metadata import validate_stored_name

if TYPE_CHECKING:
    from .hooks import Hook


class Validated(TypedDict):
    """One validation's outcome, for whichever of the raw and EMA weights did better."""

    step: int
    weights: str
    score: float
    loss: float


def build_method(config: Config, network: nn.Module, num_classes: int | None) -> Method:
    task = config.task.build("task", Task, TASKS, num_classes)
    objective = Objective(task, config.distill)
    method = config.method.build("method", Method, METHODS, network, objective)
    example = config.data.example_inputs(1)
    with explain_input_errors("model", config.model.name, example):
        method.prepare(example)
    return method


def restore_method(config: Config, saved: Checkpoint) -> Method:
    """The method and network that a checkpoint was made with, before its weights are loaded."""
    validate_stored_name(config.model.name, "the checkpoint")
    model = config.model.model_copy(update={"pretrained": False})
    network = model.create(saved["num_classes"], **saved["architecture"])
    return build_method(config, network, saved["num_classes"])


def load_method(method: Method, weights: dict[str, torch.Tensor], saved: Checkpoint) -> None:
    network = {f"network.{name}": tensor for name, tensor in weights.items()}
    load_exactly(method, network | saved["method"], "the checkpoint")


class State:
    batch: Batch
    """The current step's batch, which hooks may replace in `before_step`."""

    def __init__(self, config: Config, world: World, feed: Feed, saved: Checkpoint | None) -> None:
        self.config, self.world, self.feed, self.clock = config, world, feed, feed.clock
        self.step: int = saved["step"] if saved else 0
        self.history: list[Validated] = saved["history"] if saved else []
        self.best: Validated | None = saved.get("best") if saved else None
        """The validation whose weights best.pt holds."""
        self.hooks: dict[str, Hook] = {}
        self.meter, self.journal = Meter(), Journal(Path(config.run.dir))
        self.loss_total = torch.zeros((), device=world.device)
        self._finite_until = self.step
        self.dtype = _choose_dtype(config.train.precision, world.device)
        self.scaler = torch.GradScaler(world.device.type, enabled=self.dtype == torch.float16)
        self._refuse_impossible()
        if world.device.type == "cpu":
            keep_freed_memory()
        self.build(saved)

    def build(self, saved: Checkpoint | None) -> None:
        """Make the network and all that holds its parameters, afresh or from a `state_dict`.

        To change the network's shape, edit `architecture` and the tensors of a `state_dict`, and
        pass it here on every rank.
        """
        config, world, labels = self.config, self.world, self.feed.labels
        seed_everything(world.device, config.run.seed)
        self.architecture: dict[str, Any] = saved["architecture"] if saved else {}
        if saved:
            method = restore_method(config, saved)
            # Release 0.1.0 exempted nothing, and its runs keep their optimizer groups.
            self._no_decay_patterns = saved.get("no_weight_decay", [])
        else:
            network = config.model.for_training(labels, new_head=config.optimizer.updates_weights)
            self._no_decay_patterns = list(find_no_decay_patterns(network))
            method = build_method(config, network, labels.num_classes)
        method.check(config)
        if method.draws_new_shapes:
            torch.backends.cudnn.benchmark = False
        if config.distributed.sync_bn and world.size > 1:
            from timm.layers import convert_sync_batchnorm  # Keeps timm's fused activations.

            convert_sync_batchnorm(method)
        place(method.train(), world.device, config.train.channels_last)
        if config.train.freeze_bn:
            batchnorm.freeze(method)
        self.method, self.network, self.task = method, method.network, method.objective.task
        self.task.place(world.device)
        if not saved and (config.data.stages or config.data.val_size):
            copy = method.extract(self.network, method.eval_variants()[0]).eval()
            validate_training_sizes(copy, "model", config.model.name, config.data, world.device)
        head, batch_size = find_head(self.network, self.task.num_classes), config.data.batch_size
        self.optimizer = config.optimizer.build(
            method.trainable_parameters(), head, batch_size, self._no_decay_patterns
        )
        self.ema = Ema(config.ema, self.network, batch_size) if config.ema.decay else None
        if world.size > 1 and type(method) is Method:
            example = config.data.example_inputs(2).to(world.device)
            with explain_input_errors("model", config.model.name, example):
                method.leaves_parameters_unused = has_unused_parameters(self.network, example)
        self._compile()
        self.replica = Replica(method, config.distributed, world)
        if saved:
            self._load(saved)

    @property
    def networks(self) -> dict[str, nn.Module]:
        """The sets of weights that are validated."""
        return {"raw": self.network} | ({"ema": self.ema.network} if self.ema else {})

    def rate_factor(self, step: int) -> float:
        return self.config.schedule.factor(step, self.clock, [v["loss"] for v in self.history])

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.world.device.type, self.dtype, self.dtype != torch.float32)

    def check_finite(self) -> None:
        """Stop all ranks if any loss so far, or any weight, is not finite. Reads the device."""
        weights = [*self.method.parameters(), *batchnorm.running_statistics(self.method).values()]
        largest = nn.utils.get_total_norm(weights, torch.inf)
        for what, total in self.world.sum({"loss": self.loss_total, "weights": largest}).items():
            if not total.isfinite():
                raise RunError(
                    f"the {what} became non-finite between steps {self._finite_until} and "
                    f"{self.step}; the checkpoints from before are untouched. "
                    "Try a lower optimizer.lr, a longer schedule.warmup or train.clip_norm"
                )
        self._finite_until = self.step

    def state_dict(self) -> Checkpoint:
        """What all ranks share, with BN statistics averaged. Every rank must call it."""
        weights = {
            name: network.state_dict() | batchnorm.averaged_statistics(network, self.world)
            for name, network in self.networks.items()
        }
        method = self.method.state_dict()
        return {
            "release": __version__,
            "config": self.config.model_dump(mode="json"),
            "architecture": self.architecture,
            "classes": self.feed.labels.names,
            "num_classes": self.feed.labels.num_classes,
            "samples": self.feed.samples,
            "step": self.step,
            "history": self.history,
            "model": weights["raw"],
            "ema": weights.get("ema"),
            "method": {k: v for k, v in method.items() if not k.startswith("network.")},
            "optimizer": named_state(self.optimizer),
            "no_weight_decay": self._no_decay_patterns,
            "scaler": self.scaler.state_dict(),
            "hooks": {name: hook.state_dict() for name, hook in self.hooks.items()},
        }

    def own_state_dict(self) -> dict[str, Any]:
        """What this rank alone holds. An exact resume needs every rank's, under `ranks`."""
        buffers = {name: _saved_buffers(network) for name, network in self.networks.items()}
        return buffers | {"allreduce": self.replica.state_dict()}

    def _load(self, saved: Checkpoint) -> None:
        # On another number of ranks, each starts from the averaged statistics.
        ranks = saved.get("ranks", [])
        own = ranks[self.world.rank] if len(ranks) == self.world.size else {}
        load_method(self.method, saved["model"] | own.get("raw", {}), saved)
        if self.ema:
            self.ema.network.load_state_dict(saved["ema"] | own.get("ema", {}))
        load_named_state(self.optimizer, saved["optimizer"])
        if saved["scaler"]:
            self.scaler.load_state_dict(saved["scaler"])
        self.replica.load_state_dict(own.get("allreduce") or {"iter": self.step})

    @property
    def compiles(self) -> bool:
        chosen = self.config.train.compile
        return self.world.device.type == "cuda" if chosen is None else chosen

    def _compile(self) -> None:
        if not self.compiles:
            return
        # One graph for each variant, crop size and micro-batch size.
        variants = max(len(self.method.eval_variants()), len(self.method.plan(0)))
        graphs = variants * (1 + len(self.config.data.stages)) * 2
        torch.compiler.reset()
        torch._dynamo.config.recompile_limit = max(8, graphs)
        torch._dynamo.config.accumulated_recompile_limit = max(256, graphs)
        mode = "reduce-overhead" if self.config.train.cuda_graphs else "default"
        self.method.compile(dynamic=False, mode=mode)

    def _refuse_impossible(self) -> None:
        config, world = self.config, self.world
        if config.train.accumulate > (share := config.data.batch_size // world.size):
            raise RunError(f"train.accumulate: a rank has only {share} samples to split")
        if config.distributed.sync_bn and world.size > 1 and world.device.type != "cuda":
            raise RunError("distributed.sync_bn: torch's SyncBatchNorm needs GPUs")
        if config.distributed.allreduce == "powersgd" and self.dtype == torch.float16:
            raise RunError(
                "distributed.allreduce: PowerSGD would remember fp16 overflows; use bf16"
            )


def _choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto" and device.type == "cuda":
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision, torch.float32)


def _saved_buffers(network: nn.Module) -> dict[str, torch.Tensor]:
    persistent = network.state_dict()
    return {name: buffer for name, buffer in network.named_buffers() if name in persistent}
