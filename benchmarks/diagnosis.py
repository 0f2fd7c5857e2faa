"""Times a recipe's loader alone, its network alone and the two together, and names the limit."""

import statistics
import time
from contextlib import closing
from typing import Any

import torch

from headrace.engine.advice import loader_advice
from headrace.engine.batchnorm import explaining_lone_values
from headrace.engine.config import Config
from headrace.engine.distributed import World, choose_device
from headrace.engine.errors import RunError
from headrace.engine.feed import Feed
from headrace.engine.methods import Quantised
from headrace.engine.seeding import choose_algorithms
from headrace.engine.state import State
from headrace.pipelines.loader import Loader

from .kernel_times import measure_kernel_ms, sum_compute_ms
from .steps import OneBatch, one_step_forever
from .timing import consume, steady_rate, wait_until_idle
from .work import Batches

# A recipe's batch is sized for GPUs. On a CPU it could take minutes a step and all of the memory,
# and a smaller one runs at about the same rate.
_CPU_VALUES_A_BATCH = 32 * 3 * 224 * 224
# Compiling, choosing kernels and recording graphs each take a step.
_WARM_STEPS = {"cpu": 1, "cuda": 4}
# Above this fraction of a batch's time, the kernels limit the triton backend, not the host.
_DEVICE_BOUND_FRACTION = 0.7
_LISTED_KERNEL_COUNT = 6


def diagnose(config: Config, rounds: int, seconds: float) -> dict[str, Any]:
    """With the recipe's whole source and its own cache, as training has them."""
    world = World(choose_device(config.run.device))
    config = _fitted(config, world)
    choose_algorithms(config.run.deterministic)
    with closing(Feed(config, world)) as feed:
        try:
            with explaining_lone_values():
                rates = _rates(config, world, feed, rounds, seconds)
        except (RunError, OSError) as error:
            return {"not_run": str(error)}
        except torch.OutOfMemoryError:
            return {"not_run": "a batch does not fit; set data.batch_size to one GPU's share"}
        # The stages are those of the cpu backend, none of which the triton backend runs.
        if feed.loader.backend == "triton":
            costs_key, costs = "kernel_ms", measure_kernel_ms(_batches(feed))
        else:
            stages = feed.loader.time_stages(seconds)
            costs_key, costs = "stage_ms", {stage: 1e3 * spent for stage, spent in stages.items()}
        return {
            "model": config.model.name,
            "batch_size": config.data.batch_size,
            "cached": feed.loader.caches,
            "rates": rates,
            costs_key: costs,
            "limit": "loader" if rates["loader"] < rates["model"] else "model",
            "verdict": verdict(rates, costs, feed.loader, config),
        }


def verdict(
    rates: dict[str, float], costs: dict[str, float], loader: Loader, config: Config
) -> str:
    """`costs` are milliseconds: per kernel and batch for triton, else per stage and sample."""
    is_triton = loader.backend == "triton"
    if rates["loader"] < rates["model"]:
        if is_triton:
            cause, advice = _find_triton_limit(rates["loader"], costs, loader)
        else:
            left = [stage for stage in costs if not loader.caches or stage in ("resize", "augment")]
            cause = max(left, key=costs.__getitem__)
            advice = loader_advice(loader, cause)
        return (
            f"The loader is the limit, as the network could take "
            f"{rates['model'] / rates['loader']:.1f} times its rate, and its largest cost is "
            f"{cause}: {advice}."
        )
    if (lost := 1 - rates["together"] / rates["model"]) > 0.15:
        if is_triton:
            _, advice = _find_triton_limit(rates["loader"], costs, loader)
        else:
            advice = loader_advice(loader)
        return (
            f"The network is the limit, but loading beside it costs {lost:.0%} of its rate: "
            f"{advice}."
        )
    if loader.device.type != "cuda":
        remedy = "use a GPU, a smaller network or a smaller data.size"
    elif config.train.compile is False or config.train.precision == "fp32":
        remedy = "leave train.compile and train.precision at their defaults"
    else:
        remedy = "try a larger data.batch_size, train.cuda_graphs or data.stages, or add GPUs"
    return f"The network is the limit, and the loader keeps up: {remedy}."


def _find_triton_limit(rate: float, kernel_ms: dict[str, float], loader: Loader) -> tuple[str, str]:
    """The largest cost of the triton backend at `rate` samples per second, and its remedy."""
    batch_ms = 1e3 * loader.batch_size / rate
    # Without kernel times the kernels ran in the interpreter, which dominates.
    if not kernel_ms or sum_compute_ms(kernel_ms) >= _DEVICE_BOUND_FRACTION * batch_ms:
        advice = "pack at a lower resolution, use fewer policies in data.augment, or add GPUs"
        return "the kernels on the device", advice
    cause = "launching kernels" if loader.caches else "reading and copying records on the host"
    return cause, loader_advice(loader)


def as_lines(report: dict[str, Any]) -> list[str]:
    if "not_run" in report:
        return [f"The network was not timed: {report['not_run']}"]
    cache = "decoded cache filled" if report["cached"] else "no decoded cache"
    names = {"loader": "loader alone", "model": "network alone", "together": "together"}
    if "kernel_ms" in report:
        cache = "pack on the device" if report["cached"] else "no cache"
        title = "Milliseconds a batch on the device"
        costs = list(report["kernel_ms"].items())[:_LISTED_KERNEL_COUNT]
    else:
        title, costs = "Milliseconds a sample, uncached, on one core", report["stage_ms"].items()
    breakdown = ", ".join(f"{name} {ms:.3f}" for name, ms in costs) or "not measured"
    return [
        f"{report['model']} on the whole source: batches of {report['batch_size']}, {cache}",
        *(f"{names[name]:<14}{rate:>11,.1f} samples/s" for name, rate in report["rates"].items()),
        f"{title}: {breakdown}",
        "",
        report["verdict"],
    ]


def _fitted(config: Config, world: World) -> Config:
    """At the final crop size, and with no last step, at which a hook might write."""
    data = config.data.model_copy(update={"stages": (), "val_size": None})
    train = config.train.model_copy(update={"extra_epochs": 1000})
    most = max(_CPU_VALUES_A_BATCH // data.example_inputs(1).numel(), 2)
    if world.device.type == "cpu" and data.batch_size > most:
        data = data.model_copy(update={"batch_size": most})
        train = train.model_copy(update={"accumulate": 1})
    return config.model_copy(update={"data": data, "train": train})


def _rates(
    config: Config, world: World, feed: Feed, rounds: int, seconds: float
) -> dict[str, float]:
    one_batch = OneBatch(config, world)
    state = State(config, world, one_batch, None)
    # A quantised network's first steps are uncompiled.
    step = state.method.options.start_steps if isinstance(state.method, Quantised) else 0
    steps, batches = one_step_forever(state, step), _batches(feed)
    next(batches)  # Forking the workers later would make the network fault its memory in again.
    consume(batches, len(feed.loader) if feed.loader.caches else 1)
    consume(steps, _WARM_STEPS[world.device.type])

    rates: dict[str, list[float]] = {"loader": [], "model": [], "together": []}
    deadline = time.perf_counter() + 4 * rounds * seconds
    while len(rates["model"]) < rounds and time.perf_counter() < deadline:
        alone = steady_rate(batches, feed.loader.workers, seconds)
        wait_until_idle()
        state.feed = one_batch
        model = consume(steps, 1, seconds)
        state.feed = feed
        # The batches that are ready would flatter a run that waits for its loader.
        consume(steps, 1 + (feed.loader.ready if model > alone / 4 else 0))
        together = consume(steps, 1, seconds)
        for series, rate in zip(rates.values(), (alone, model, together), strict=True):
            series.append(rate)
    return {name: statistics.median(series) for name, series in rates.items()}


def _batches(feed: Feed) -> Batches:
    while True:
        yield feed.next(0)[0]
