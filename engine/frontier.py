"""Each variant's score against its cost: `headrace plot`."""

import logging
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from ..models.anatomy import count_macs, count_parameters
from .distributed import World, choose_device
from .errors import RunError
from .evaluation import score_networks
from .files import replacing
from .journal import describe
from .networks import place
from .overwrite import validate_overwrite
from .tables import SUFFIXES, write_table
from .tasks import Row
from .trained import Trained

log = logging.getLogger(__name__)

_PICTURES = (".png", ".svg", ".pdf")
_CREATOR = "headrace plot"


def plot(
    checkpoint: Path,
    dest: Path,
    variants: Sequence[str] | None = None,
    weights: str | None = None,
    overrides: Sequence[str] = (),
) -> None:
    """Write a picture, or the figures behind it, by the suffix of `dest`."""
    if dest.suffix not in (suffixes := (*_PICTURES, *SUFFIXES)):
        raise RunError(f"{dest}: the name must end in one of {', '.join(suffixes)}")
    figure = _new_figure() if dest.suffix in _PICTURES else None
    if figure is not None:
        validate_overwrite(dest, _CREATOR.encode())
    trained = Trained(checkpoint, overrides)
    rows = measure(trained, variants or trained.variants, weights)
    if figure is None:
        write_table(rows, dest)
    else:
        _draw(figure.subplots(), rows, trained)
        with replacing(dest) as partial:
            figure.savefig(partial, format=dest.suffix[1:], dpi=150, metadata={"Creator": _CREATOR})
    log.info("Wrote %s", dest)


def measure(trained: Trained, names: Sequence[str], weights: str | None) -> list[Row]:
    """Score the variants on `data.val`. The cheapest comes first."""
    config, choices = trained.local, [trained.choose(weights, name) for name in names]
    world = World(choose_device(config.run.device))
    with closing(config.data.eval_loader(config.data.source("val"), world, trained.labels)) as val:
        networks = {
            variant: place(
                trained.network(chosen, variant), world.device, config.train.channels_last
            )
            for chosen, variant in choices
        }
        rows = score_networks({choices[0][0]: networks}, trained.task, val, world)
    inputs = config.data.example_inputs(1).to(world.device)
    for row in rows:
        network = networks[row["variant"]]
        row.update(macs=count_macs(network, inputs), parameters=count_parameters(network))
        log.info("%s", describe(row))
    return sorted(rows, key=lambda row: row["macs"])


def _new_figure() -> Any:
    try:
        from matplotlib.figure import Figure
    except ModuleNotFoundError:
        raise RunError("a picture needs the plot extra: pip install 'headrace[plot]'") from None
    return Figure(figsize=(6, 4), layout="constrained")


def _draw(axes: Any, rows: list[Row], trained: Trained) -> None:
    points = [(row["macs"] / 1e6, row[trained.task.monitor]) for row in rows]
    axes.plot(*zip(*points, strict=True), marker="o")
    for row, point in zip(rows, points, strict=True):
        axes.annotate(f"{row['variant']:.12}", point, (5, -10), textcoords="offset points", size=8)
    axes.set(xlabel="million MACs", ylabel=trained.task.monitor, title=trained.config.model.name)
    axes.margins(0.08)
    axes.grid(alpha=0.3)
