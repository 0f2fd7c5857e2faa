"""Run the GPU tests and benchmarks, offline and in under 8 minutes. Writes JSON and a table."""

import argparse
import sys
from pathlib import Path

from headrace.tools import cli


def command(options: argparse.Namespace) -> None:
    from headrace.benchmarks.gpu.report import format_report
    from headrace.benchmarks.gpu.session import check_machine
    from headrace.engine.overwrite import validate_overwrite

    validate_overwrite(options.dest / "report.md", rb"\| Check \| Status \|")
    validate_overwrite(options.dest / "report.json", rb'\A\{\s*"hardware":')
    sources = options.photos, options.videos
    report = check_machine(options.dest, *sources, options.device, options.only)
    print(format_report(report))
    if any(check["status"] == "failed" for check in report["checks"].values()):
        sys.exit(1)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="headrace check-gpu", description=__doc__)
    add = parser.add_argument
    add("dest", nargs="?", type=Path, default=Path("gpu-check"), help="a directory (gpu-check)")
    add("--photos", metavar="SOURCE", help="time on some of these, and not on generated ones")
    add("--videos", metavar="SOURCE", help="the same for video files")
    add("--only", metavar="NAME", action="append", help="run this check (repeatable)")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses the benchmarks")
    cli.run(parser, command, argv)


if __name__ == "__main__":
    main()
