"""Times DALI's decoder on the same crops, cut from tiled and from plain JPEG files.

The cuts wait in memory, so neither storage nor the workers play a part.
"""

import argparse
import itertools
import json
from statistics import median

import numpy as np
import torch

from headrace.engine.config import Config, load_config
from headrace.engine.distributed import choose_device
from headrace.pipelines.backends.base import Batch
from headrace.pipelines.backends.dali import DaliBackend
from headrace.pipelines.loader import as_size
from headrace.pipelines.plan import Plan
from headrace.pipelines.reader import ImageReader
from headrace.pipelines.resources import usable_cores
from headrace.pipelines.sources.opening import open_images
from headrace.tools import arguments, cli

from ..timing import interleaved_rates
from ..work import Batches

_BATCHES = 4


def decoded(source: str, config: Config, device: torch.device) -> Batches:
    data = config.data
    reader = ImageReader(open_images(source), as_size(data.size), data.crop, data.flip)  # type: ignore[arg-type]
    plan = Plan(len(reader), len(reader), True, config.run.seed, data.batch_size)
    settings = reader.shape, data.interpolation, device, data.batch_size, usable_cores()
    backend = DaliBackend(*settings, diagnose=lambda batch: None)

    def cut(epoch: int) -> Batch[np.ndarray]:
        positions = plan.positions(0)
        indices = plan.indices(epoch, positions)
        rows = np.zeros((len(positions), backend.row_bytes), np.uint8)
        streams = plan.create_streams(epoch, positions)
        for row, index in enumerate(indices.tolist()):
            rng = streams.select_row(row)
            backend.load_sample(reader.read(index, rng), rng, rows[row])
        return Batch(rows, indices, np.zeros_like(indices), epoch, positions)

    batches = itertools.cycle([cut(epoch) for epoch in range(_BATCHES)])
    return (batch.data for batch in backend.decode_batches(batches, []))


def command(options: argparse.Namespace) -> None:
    config = load_config(options.config, options.overrides)
    device = choose_device(config.run.device)
    sources = {"tiled": config.data.source("train"), "plain": options.originals}
    contenders = {name: decoded(source, config, device) for name, source in sources.items()}
    rounds = interleaved_rates(contenders, 1, options.rounds, options.seconds)
    rates = {name: median(series) for name, series in rounds.items()}
    print(json.dumps(rates | {"speedup": rates["tiled"] / rates["plain"]}, indent=2))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    arguments.add_recipe(parser)
    parser.add_argument("--originals", required=True, help="what data.train was packed from")
    arguments.add_timing(parser)
    cli.run(parser, command, argv)


if __name__ == "__main__":
    main()
