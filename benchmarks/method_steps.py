"""Times whole training steps on one batch, so that the loader plays no part.

For a slimmable recipe: its step, and a plain step at each of that step's widths. For a finished
search: a step of the first supernet, and one of the network in last.pt.
"""

import argparse
import json
from pathlib import Path
from statistics import median

from headrace.engine.checkpoint import Checkpoint, read_checkpoint
from headrace.engine.config import load_config
from headrace.engine.distributed import join_world
from headrace.engine.methods import Slimmable
from headrace.engine.run_folder import LAST
from headrace.engine.state import State
from headrace.tools import arguments, cli

from .machine import hardware
from .steps import OneBatch, one_step_forever
from .timing import interleaved_rates


def command(options: argparse.Namespace) -> None:
    config = load_config(options.config, options.overrides)
    with join_world(config.run.device) as world:
        feed = OneBatch(config, world)

        def build(*overrides: str, saved: Checkpoint | None = None) -> State:
            changed = load_config(options.config, [*options.overrides, *overrides])
            return State(changed, world, feed, saved)

        states = {"supernet": (supernet := build())}
        if isinstance(supernet.method, Slimmable):
            for number, part in enumerate(supernet.method.plan(0), 1):
                plain = build("method.kind=plain", f"model.args.width={part.width}")
                states[f"plain {number}, width {part.width}"] = plain
        else:
            states["found"] = build(saved=read_checkpoint(Path(config.run.dir, LAST)))
        steps = {name: one_step_forever(state) for name, state in states.items()}
        rates = interleaved_rates(steps, 1, options.rounds, options.seconds)
    times = {name: 1e3 * config.data.batch_size / median(own) for name, own in rates.items()}
    first, *others = times.values()
    report = {"ms_per_step": times, "supernet_over_the_rest": first / sum(others)}
    print(json.dumps(report | hardware(world.device), indent=2))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    arguments.add_recipe(parser)
    parser.add_argument("--rounds", type=int, default=5, help="the median is reported (5)")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each timing (0.5)")
    cli.run(parser, command, argv)


if __name__ == "__main__":
    main()
