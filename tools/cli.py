"""The `headrace` command, and the error handling that it shares with the scripts beside it."""

import argparse
import importlib
import io
import logging
import os
import sys
from collections.abc import Callable

from headrace import __version__

COMMANDS = {
    "train": ("train", "train, resume or evaluate a recipe"),
    "pack": ("pack_lmdb", "convert one split to an LMDB pack"),
    "inspect": ("inspect_data", "check a source, and draw a contact sheet of it"),
    "bench": ("bench_loader", "time the loader, its peers and the network; name the limit"),
    "check-gpu": ("check_gpu", "run the GPU tests and benchmarks, in under 8 minutes"),
    "schedule": ("schedule", "show a recipe's learning rates without training"),
    "predict": ("predict", "write each file's predictions"),
    "export": ("export", "write a trained network as ONNX or safetensors"),
    "plot": ("plot", "draw each variant's score against its MACs"),
}


def spare_the_cores() -> None:
    """Before torch is imported: keep its idle threads from spinning on the cores that decode."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")


def run(
    parser: argparse.ArgumentParser,
    command: Callable[[argparse.Namespace], None],
    argv: list[str] | None,
) -> None:
    """Run a command, and turn the failures that a user can fix into one line and an exit status."""
    arguments = parser.parse_intermixed_args(argv)
    spare_the_cores()
    # Imported after parsing, so that --help stays instant.
    from headrace.engine.errors import RunError
    from headrace.engine.text_log import EscapingFormatter
    from headrace.pipelines.errors import DataError, escape_unprintable

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Class names need not fit the locale.
    console = logging.StreamHandler()
    console.setFormatter(EscapingFormatter())
    logging.basicConfig(handlers=[console])
    logging.getLogger("headrace").setLevel(logging.INFO)
    try:
        command(arguments)
    except (DataError, RunError, OSError) as error:
        # Continuation lines are indented, so that a file name cannot forge a line of output.
        sys.exit("error: " + "\n  ".join(map(escape_unprintable, str(error).split("\n"))))
    except KeyboardInterrupt:
        sys.exit(130)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="headrace", description="Train image and video models, fast."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    script, _ = COMMANDS[parser.parse_args(sys.argv[1:2]).command]
    importlib.import_module(f"headrace.tools.{script}").main(sys.argv[2:])


if __name__ == "__main__":
    main()
