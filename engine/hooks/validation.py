"""Scoring copies of the network during a run. The trained network itself is never touched."""

from collections.abc import Callable, Iterator
from itertools import islice
from statistics import fmean
from typing import Any

from torch import Tensor, nn

from ..batchnorm import averaged_statistics, calibrate
from ..errors import RunError
from ..evaluation import Networks, score_networks
from ..fingerprint import compute_shared_fingerprint, validate_same_data
from ..journal import Journal
from ..state import State, Validated
from . import Hook
from .saving import Saver


class Validation(Hook):
    def __init__(
        self, state: State, journal: Journal, saver: Saver, poll: Callable[[], None]
    ) -> None:
        config, world, labels = state.config, state.world, state.feed.labels
        self._journal, self._saver, self._poll = journal, saver, poll
        self._loader = config.data.eval_loader(config.data.source("val"), world, labels)
        state.task.begin(self._loader)  # So that a refusal comes before the first epoch.
        self._fingerprint = compute_shared_fingerprint(self._loader.source, world, "data.val")
        # A loader of its own, so that calibrating leaves the training order alone.
        self._calibration = None
        if config.val.calibration_batches:
            data = config.data.model_copy(update={"cache": False})  # It reads a few batches.
            self._calibration = data.train_loader(world, labels, config.run.seed)

    def on_start(self, state: State) -> None:
        self.after_step(state)  # The run may have been stopped in the middle of a validation.

    def after_step(self, state: State) -> None:
        is_done = state.history and state.history[-1]["step"] == state.step
        if state.clock.is_due(state.config.val.every, state.step) and not is_done:
            self._validate(state)

    def close(self) -> None:
        self._loader.close()
        if self._calibration is not None:
            self._calibration.close()

    def state_dict(self) -> dict[str, Any]:
        return {"samples": len(self._loader.source), "fingerprint": self._fingerprint}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        source = self._loader.source
        if saved.get("samples", len(source)) != len(source):
            raise RunError(
                f"data.val: {source.path} has {len(source)} samples, but this run's scores are "
                f"for {saved['samples']}. To score other data, use --evaluate"
            )
        subject, remedy = f"data.val: {source.path}", "To score it, use --evaluate"
        validate_same_data(saved.get("fingerprint"), self._fingerprint, subject, remedy)

    def _validate(self, state: State) -> None:
        state.check_finite()
        networks: Networks = {
            weights: {v: self._prepare(state, network, v) for v in state.method.eval_variants()}
            for weights, network in state.networks.items()
        }
        lines = score_networks(networks, state.task, self._loader, state.world, self._poll)
        epoch = state.step / state.clock.steps_per_epoch
        for line in lines:
            self._journal.write({"phase": "val", "step": state.step, "epoch": epoch, **line})

        if (monitor := state.task.monitor) not in lines[0]:
            raise RunError(f"task.kind: its monitor, {monitor}, is none of {', '.join(lines[0])}")

        def mean(weights: str, figure: str) -> float:
            return fmean(line[figure] for line in lines if line["weights"] == weights)

        winner = max(networks, key=lambda weights: mean(weights, monitor))
        score = mean(winner, monitor)
        loss = mean(winner, "loss") if "loss" in lines[0] else -score
        state.history.append(Validated(step=state.step, weights=winner, score=score, loss=loss))
        scored = {
            weights: {variant: network.state_dict() for variant, network in variants.items()}
            for weights, variants in networks.items()
        }
        self._saver.save(state, scored)

    def _prepare(self, state: State, network: nn.Module, variant: str) -> nn.Module:
        copy = state.method.extract(network, variant).eval()
        copy.load_state_dict(averaged_statistics(copy, state.world), strict=False)
        if batches := state.config.val.calibration_batches:
            calibrate(copy, self._calibration_inputs(batches), state.world)
        return copy

    def _calibration_inputs(self, batches: int) -> Iterator[Tensor]:
        assert self._calibration is not None
        self._calibration.set_epoch(0)
        for inputs, *_ in islice(self._calibration, batches):
            self._poll()
            yield inputs
