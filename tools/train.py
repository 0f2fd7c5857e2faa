"""Train, resume or evaluate a recipe. The same command again resumes the run."""

import argparse
import os
import sys
from functools import partial
from pathlib import Path

from headrace.tools import arguments, cli


def command(argv: list[str], options: argparse.Namespace) -> None:
    from headrace.engine import plugins
    from headrace.engine.config import load_config
    from headrace.engine.evaluate import evaluate
    from headrace.engine.journal import to_json
    from headrace.engine.launch import relaunch
    from headrace.engine.recipes import overridden_keys
    from headrace.engine.train import train

    config = load_config(options.config, options.overrides)
    plugins.allow(*options.imports)
    launches = options.processes is not None or options.hostfile or options.restarts
    if launches and "RANK" not in os.environ:
        relaunch(argv, options.processes, options.hostfile, options.port, options.restarts)
    if options.evaluate:
        for line in evaluate(config, overridden_keys(options.overrides)):
            print(to_json(line))
    else:
        train(config)


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="headrace train", description=__doc__)
    arguments.add_recipe(parser)
    parser.add_argument(
        "--evaluate", action="store_true", help="score the run's best.pt, or model.pretrained"
    )
    arguments.add_imports(parser)
    launch = parser.add_argument_group("several processes, through torchrun")
    launch.add_argument(
        "--all-gpus", dest="processes", action="store_const", const="gpu", help="one per local GPU"
    )
    launch.add_argument("--processes", type=int, metavar="N", help="N on each machine")
    launch.add_argument("--hostfile", type=Path, help="the machines; run the command on each")
    launch.add_argument("--port", type=int, default=29500, help="on the hostfile's first machine")
    launch.add_argument("--restarts", type=int, default=0, metavar="N", help="after a failure")
    cli.run(parser, partial(command, argv), argv)


if __name__ == "__main__":
    main()
