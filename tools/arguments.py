"""Arguments that several commands share."""

import argparse
from pathlib import Path


def add_recipe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-c", "--config", required=True, help="a recipe's path, or a shipped recipe's name"
    )
    add_overrides(parser)


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="key=value", help="recipe keys to change"
    )


def add_imports(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="import your module, so that the recipe may name its classes (repeatable)",
    )


def add_checkpoint(parser: argparse.ArgumentParser, several_variants: bool = False) -> None:
    parser.add_argument("checkpoint", type=Path, help="best.pt or last.pt")
    if several_variants:
        parser.add_argument("--variant", metavar="NAME", action="append", help="repeatable")
    else:
        parser.add_argument("--variant", metavar="NAME", help="default: the method's first")
    parser.add_argument("--weights", choices=["raw", "ema"], help="default: what scored better")
    add_imports(parser)


def add_comparison(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--peers", metavar="A,B", type=_peers, help="or 'none' (default: all that are installed)")
    add("--originals", metavar="SOURCE", help="what a pack was made from, for the peers to read")
    add_timing(parser)


def add_timing(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--rounds", type=int, default=5, metavar="N", help="turns for each contender (5)")
    add("--seconds", type=float, default=2, metavar="S", help="length of a turn (2)")


def _peers(text: str) -> list[str]:
    return [name for name in text.split(",") if name != "none"]
