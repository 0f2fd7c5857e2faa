"""A checkpoint as networks that are ready to use, with no training data or optimiser."""

import logging
from collections.abc import Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from torch import nn

from ..pipelines import DataError
from .batchnorm import batch_norms, calibrate
from .checkpoint import read_checkpoint
from .config import Config
from .data import Labels
from .distributed import World, choose_device
from .errors import RunError
from .networks import place
from .recipes import apply_overrides
from .section import validate
from .state import load_method, restore_method
from .weights import load_exactly

log = logging.getLogger(__name__)


class Trained:
    def __init__(self, path: Path, overrides: Sequence[str] = ()) -> None:
        self.path = path
        self._saved = saved = read_checkpoint(path)
        self.config = validate(Config, saved["config"], f"{path}: ")
        self.local = _localise(self.config, overrides)
        """The recipe for reading data on this machine."""
        self.labels = Labels(saved["num_classes"], saved["classes"])
        self.step: int = saved["step"]
        self.val_fingerprint = saved["hooks"].get("validation", {}).get("fingerprint")
        self.architecture = saved["architecture"]
        self._method = restore_method(self.config, saved)
        self.task = self._method.objective.task
        self.variants = self._method.eval_variants()
        self.weights = ["raw", "ema"] if saved["ema"] else ["raw"]
        self.preferred = saved["history"][-1]["weights"] if saved["history"] else "raw"

    @property
    def class_names(self) -> list[str]:
        names = self.labels.names or []
        return names + [str(label) for label in range(len(names), self.task.num_classes)]

    def choose(self, weights: str | None, variant: str | None) -> tuple[str, str]:
        """By default, the first variant of the weights that scored better."""
        weights = weights or self.preferred
        if weights not in self.weights:
            raise RunError(f"{self.path} holds no {weights} network, only raw")
        return weights, self._method.find_variant(variant or self.variants[0])

    def arguments(self, variant: str) -> dict[str, Any]:
        """The `model.args` that build this variant's network."""
        return self.config.model.args | self.architecture | self._method.arguments(variant)

    def network(self, weights: str, variant: str) -> nn.Module:
        """The network exactly as it was scored, if the checkpoint was saved by a validation."""
        saved, method = self._saved, self._method
        load_method(method, saved["model" if weights == "raw" else "ema"], saved)
        network = method.extract(method.network, variant)
        if saved["scored"] and variant in self.variants:
            load_exactly(network, saved["scored"][weights][variant], self.path)
        elif method.needs_calibration or (
            self.config.val.calibration_batches and batch_norms(network)
        ):
            self._calibrate(network, variant)
        return network.eval()

    def _calibrate(self, network: nn.Module, variant: str) -> None:
        """On the batches that the run's own validations used."""
        config, data = self.local, self.local.data
        self._method.check(config)
        log.info("Calibrating variant %s on data.train, %s", variant, data.train)
        world = World(choose_device(config.run.device))
        place(network, world.device, config.train.channels_last)
        try:
            loader = data.train_loader(world, self.labels, config.run.seed)
        except DataError as error:
            raise RunError(
                f"{self.path} lacks the BN statistics of variant {variant}, and calibrating them "
                f"needs its data.train: {error}"
            ) from error
        with closing(loader):
            batches = islice(loader, config.val.calibration_batches)
            calibrate(network, (inputs for inputs, *_ in batches), world)
        network.cpu()


def _localise(config: Config, overrides: Sequence[str]) -> Config:
    for override in overrides:
        if override.startswith(("model", "method")):
            raise RunError(f"{override}: the checkpoint decides this; --variant chooses a network")
    # The machine that trained the network says nothing about this one.
    local = ["run.device=null", "data.backend=null", "data.workers=null", "data.cache=false"]
    batch_size = config.data.val_batch_size or config.data.batch_size
    local.append(f"data.val_batch_size={min(64, batch_size)}")
    return validate(Config, apply_overrides(config.model_dump(mode="json"), [*local, *overrides]))
