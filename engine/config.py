"""The recipe as a whole. A section that configures one module is defined in that module."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from . import dense, video
from .clock import Clock, Period
from .data import DataConfig
from .distributed import DistributedConfig
from .ema import EmaConfig
from .mixing import MixConfig
from .networks import ModelConfig
from .objective import DistillConfig
from .optimizers import OptimizerConfig
from .plugins import Plugin
from .recipes import SHIPPED, apply_overrides, find_recipe, merge, read_recipe
from .schedules import ScheduleConfig
from .section import Location, Section, validate

# The keys that may change when a run resumes: its length, its logging, and how it executes.
PORTABLE_KEYS = frozenset(
    {
        "train.epochs",
        "train.extra_epochs",
        "train.accumulate",
        "train.compile",
        "train.cuda_graphs",
        "val.every",
        "data.val_batch_size",
        "data.train",
        "data.val",
        "data.workers",
        "data.backend",
        "data.cache",
        "data.device_cache_fraction",
        "data.skip_bad",
        "run.dir",
        "run.device",
        "run.log_every",
        "run.save_every",
        "run.profile",
        "distributed.timeout",
    }
)


class RunConfig(Section):
    dir: Location = "runs/default"
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    device: Literal["auto", "cpu", "cuda"] = "auto"
    deterministic: bool = False
    log_every: Period = "50 steps"
    save_every: Period = "2000 steps"
    profile: NonNegativeInt = 0


class TrainConfig(Section):
    epochs: PositiveInt | PositiveFloat = 1
    extra_epochs: NonNegativeInt = 0
    accumulate: PositiveInt = 1
    clip_norm: PositiveFloat | None = None
    freeze_bn: bool = False
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    channels_last: bool = True
    compile: bool | None = None
    cuda_graphs: bool = False


class ValConfig(Section):
    every: Period = "1 epochs"
    calibration_batches: NonNegativeInt = 0


class Config(Section):
    run: RunConfig = RunConfig()
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    task: Plugin = Plugin(kind="classification")
    method: Plugin = Plugin(kind="plain")
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    mix: MixConfig = MixConfig()
    ema: EmaConfig = EmaConfig()
    distill: DistillConfig | None = None
    val: ValConfig = ValConfig()
    distributed: DistributedConfig = DistributedConfig()
    hooks: tuple[Plugin, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _default_kinds(cls, values: Any) -> Any:
        """Let `task.label_smoothing=0.1` stand without a `task.kind`."""
        kinds = {key: {"kind": cls.model_fields[key].default.kind} for key in ("task", "method")}
        return dense.with_default_crop(merge(kinds, values)) if isinstance(values, dict) else values

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        if self.train.freeze_bn and self.val.calibration_batches:
            raise ValueError("val.calibration_batches would undo train.freeze_bn; choose one")
        if self.train.cuda_graphs and self.train.compile is False:
            raise ValueError("train.cuda_graphs needs train.compile")
        dense.refuse_conflicts(self)
        video.refuse_conflicts(self)
        return self

    @property
    def peak_lr(self) -> float:
        return self.optimizer.lr * self.optimizer.batch_scale(self.data.batch_size)

    def clock(self, samples: int) -> Clock:
        """The run's clock, given the size of the training set. A partial batch is left out."""
        return Clock(samples // self.data.batch_size, self.train.epochs, self.train.extra_epochs)


def load_config(name_or_path: str, overrides: Sequence[str] = ()) -> Config:
    """Read a recipe, by path or shipped name, and apply `key=value` overrides."""
    path = find_recipe(str(name_or_path))
    name = path.relative_to(SHIPPED).with_suffix("") if path.is_relative_to(SHIPPED) else path.stem
    tree = merge({"run": {"dir": f"runs/{name}"}}, read_recipe(path))
    return validate(Config, apply_overrides(tree, overrides))


def differences(old: Config, new: Config) -> dict[str, tuple[Any, Any]]:
    """The old and new value of each key that differs."""
    return dict(_differences(old.model_dump(mode="json"), new.model_dump(mode="json"), ""))


def _differences(old: Any, new: Any, key: str) -> Iterator[tuple[str, tuple[Any, Any]]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif old != new:
        yield key, (old, new)
