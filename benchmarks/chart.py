"""Draws the speed-ups that the benchmarks page sets in bold, each named by its row's first cell.

python -m headrace.benchmarks.chart docs/benchmarks.md docs/speed.svg
"""

import argparse
import re
from pathlib import Path

_BOLD_ROW = re.compile(r"^\| (.+?) \|.*?\*\*([\d.]+)x\*\*", re.MULTILINE)
_TARGET = 2


def speedups(page: str) -> list[tuple[str, float]]:
    return [(name, float(value)) for name, value in _BOLD_ROW.findall(page)]


def draw(rows: list[tuple[str, float]], dest: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure((7.5, 0.9 + 0.28 * len(rows)), layout="constrained")
    axes = figure.subplots()
    names, values = zip(*rows, strict=True)
    colours = ["#1f6fb2" if value >= _TARGET else "#9db8cf" for value in values]
    bars = axes.barh(names, [value - 1 for value in values], left=1, color=colours)
    axes.bar_label(bars, [f"{value:.1f}x" for value in values], padding=3)
    axes.axvline(_TARGET, color="0.6", linewidth=0.8, linestyle=":", zorder=0)
    axes.set(xscale="log", xlim=(1, 1.6 * max(values)), ylim=(len(rows) - 0.4, -0.6))
    ticks = [tick for tick in (1, 2, 5, 10, 20, 50) if tick <= max(values)]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.set_xlabel("Speed-up over the fastest peer, on 2 CPU cores")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "headrace"}):
        figure.savefig(dest, metadata={"Date": None} if dest.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    parser.add_argument("dest", type=Path)
    arguments = parser.parse_args()
    draw(speedups(arguments.page.read_text(encoding="utf-8")), arguments.dest)


if __name__ == "__main__":
    main()
