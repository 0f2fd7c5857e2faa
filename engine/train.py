"""A training run from start to end: `headrace train`."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from ..models.anatomy import count_macs, count_parameters
from . import loop, run_folder
from .config import Config
from .distributed import World, join_world
from .errors import RunError
from .feed import Feed
from .hooks.progress import Progress
from .hooks.samples import Samples
from .hooks.saving import Saver
from .hooks.stopping import Stopper
from .hooks.tracing import Tracer
from .hooks.training import training_hooks
from .hooks.validation import Validation
from .hooks.waiting import DataWait
from .networks import explain_input_errors
from .pretrained import resolve_recipe
from .seeding import choose_algorithms
from .state import State
from .tasks.classification import Classification

log = logging.getLogger(__name__)


def train(config: Config) -> State:
    """Train, or carry on from the checkpoint in `run.dir`. A signal saves and raises Stopped."""
    with prepared(config) as state:
        loop.run(state)
        best = state.best or state.history[-1]
        log.info(
            "Finished. Best %s: %.2f, at step %d with the %s weights, in %s",
            *(state.task.monitor, best["score"], best["step"], best["weights"]),
            Path(config.run.dir, run_folder.BEST),
        )
    return state


@contextmanager
def prepared(config: Config) -> Iterator[State]:
    """A run that is ready for its loop."""
    choose_algorithms(config.run.deterministic)
    with join_world(config.run.device, config.distributed.timeout) as world, ExitStack() as stack:
        yield _prepare(config, world, stack)


def _prepare(config: Config, world: World, stack: ExitStack) -> State:
    """Build and check everything, and only then write to the run folder."""
    folder = Path(config.run.dir)
    config, class_names = resolve_recipe(config, world)
    feed = stack.enter_context(closing(Feed(config, world, class_names)))
    if world.leads:
        stack.enter_context(run_folder.lock(folder))
    saved = world.from_leader(lambda: run_folder.find_resume_point(config, feed))
    state = State(config, world, feed, saved)
    if config.optimizer.updates_weights:  # Calibration data may have a single class.
        _validate_class_count(state)

    journal = state.journal
    saver = Saver(journal, state.step)
    stopper = Stopper(world, on_stop=lambda: saver.save_now(state))
    state.hooks = {
        "samples": Samples(journal),
        **dict(training_hooks(state)),
        "progress": Progress(journal),
        "data_wait": DataWait(),
        **({"tracer": Tracer()} if config.run.profile and world.leads else {}),
        "validation": Validation(state, journal, saver, stopper.poll),
        "saver": saver,
        "stopper": stopper,
    }
    for name, hook in state.hooks.items():
        hook.check(state)
        if saved and name in saved["hooks"]:
            hook.load_state_dict(saved["hooks"][name])
    summary = _summarise(state)

    stack.enter_context(stopper.listening())
    if world.leads:
        run_folder.write_config(config)
        stack.enter_context(journal.open(state.step, saved["metric_lines"] if saved else 0))
    for line in summary:
        log.info("%s", line)
    if saved:
        log.info("Resuming %s at step %d", folder, state.step)
    return state


def _validate_class_count(state: State) -> None:
    """A classifier that is trained on one class learns nothing, and scores 100%."""
    source = state.feed.loader.source
    if type(state.task) is Classification and source.labels.min() == source.labels.max():
        label = int(source.labels.min())
        raise RunError(
            f"data.train: every sample in {source.path} is of the class "
            f"{source.classes[label] if source.classes else label!r}, and classification needs "
            "two or more. Give the directory that holds one directory for each class"
        )


def _summarise(state: State) -> list[str]:
    config, method, world = state.config, state.method, state.world
    inputs = config.data.example_inputs(1).to(world.device)
    lines = []
    for variant in method.eval_variants():
        network = method.extract(state.network, variant).eval()
        size_key = "data.val_size" if config.data.val_size else "data.size"
        with explain_input_errors("model", config.model.name, inputs, size_key):
            macs = count_macs(network, inputs)
        parameters = count_parameters(network)
        lines.append(f"{config.model.name} ({variant}): {parameters:,} parameters, {macs:,} MACs")
    lines.append(
        f"{state.feed.samples:,} samples of {state.task.num_classes} classes, "
        f"{state.clock.total_steps:,} steps of {config.data.batch_size}, "
        f"on {world.size} × {world.device.type} in {str(state.dtype).removeprefix('torch.')}"
    )
    return lines
