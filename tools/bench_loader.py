"""Time a recipe's loader beside other loaders and beside its network, and name the limit."""

import argparse
import json

from headrace.tools import cli
from headrace.tools.arguments import add_comparison, add_imports, add_recipe


def bench(arguments: argparse.Namespace) -> None:
    from headrace.benchmarks.compare import as_table, compare
    from headrace.benchmarks.diagnosis import as_lines, diagnose
    from headrace.engine import plugins
    from headrace.engine.config import load_config

    config = load_config(arguments.config, arguments.overrides)
    plugins.allow(*arguments.imports)
    timing = arguments.rounds, arguments.seconds
    inputs = arguments.peers, arguments.originals, arguments.samples
    report = compare(config, *inputs, *timing, arguments.cache, arguments.cores)
    if not arguments.json:
        print(as_table(report), flush=True)
    if not arguments.loader_only:
        report["diagnosis"] = diagnose(config, *timing)
        if not arguments.json:
            print("", *as_lines(report["diagnosis"]), sep="\n")
    if arguments.json:
        print(json.dumps(report, indent=2))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="headrace bench", description=__doc__)
    add_recipe(parser)
    add_imports(parser)
    add_comparison(parser)
    add = parser.add_argument
    add("--json", action="store_true", help="print JSON, with the hardware and versions")
    add("--cache", action="store_true", help="compare with decoded pictures in memory, for all")
    add("--cores", type=int, metavar="N", help="compare with Headrace on N cores, peers on all")
    add("--loader-only", action="store_true", help="leave out the network and the diagnosis")
    add("--samples", type=int, default=5000, metavar="N", help="use N samples at most (5000)")
    cli.run(parser, bench, argv)


if __name__ == "__main__":
    main()
