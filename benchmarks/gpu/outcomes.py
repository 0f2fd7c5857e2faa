"""Compares each check's output with its target."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from ..compare import OURS


class Outcome(NamedTuple):
    status: str
    """met or missed, where there is a target; else measured, passed, skipped or failed."""
    summary: str
    details: Any = None


def parse_report(output: str) -> dict[str, Any]:
    """The last JSON object that starts a line. Native libraries also write to stdout."""
    starts = [match.start() for match in re.finditer(r'^\{\s*"', output, re.MULTILINE)]
    if not starts:
        raise ValueError("the output holds no JSON object")
    return json.JSONDecoder().raw_decode(output, starts[-1])[0]


def evaluate_triton(output: str) -> Outcome:
    report = parse_report(output)
    rates = [f"{name} {case['rate']:,.0f}" for name, case in report.items() if "rate" in case]
    summary = f"samples/s: {', '.join(rates) or 'none'}"
    if failed := [name for name, case in report.items() if "error" in case]:
        return Outcome("failed", f"{summary}; failed: {', '.join(failed)}", report)
    return Outcome("measured", summary, report)


def evaluate_ratios(targets: Mapping[str, float], output: str) -> Outcome:
    """`targets` holds the minimum ratio of Headrace's rate to each other contender's."""
    report = parse_report(output)
    results, cpus = report["results"], report.get("cpus")
    parts = [f"{results[OURS]['rate']:,.0f} samples/s with the {report['backend']} backend"]
    parts[0] += f" on {len(cpus)} cores" if cpus else ""
    for name, target in targets.items():
        if name in results:
            rate, ratio = results[name]["rate"], results[name]["speedup"]
            parts.append(f"{name} {rate:,.0f}: {ratio:.3f}x (target {target:g}x)")
        else:
            parts.append(f"{name} not run: {report['unavailable'][name]}")
    are_met = [results[name]["speedup"] >= targets[name] for name in targets if name in results]
    if not are_met:
        return Outcome("skipped" if targets else "measured", "; ".join(parts), report)
    return _create_outcome(all(are_met), "; ".join(parts), report)


def evaluate_tiles(output: str) -> Outcome:
    report = parse_report(output)
    summary = "tiled {tiled:,.0f} img/s, plain {plain:,.0f}: {speedup:.2f}x (target 1x)"
    return _create_outcome(report["speedup"] >= 1, summary.format_map(report), report)


def evaluate_tests(results: Path) -> Outcome:
    by_result: dict[str, dict[str, str]] = {"passed": {}, "failed": {}, "skipped": {}}
    for case in ElementTree.parse(results).iter("testcase"):
        marks = {mark.tag: mark.get("message", "") for mark in case}
        result = "failed" if marks.keys() & {"failure", "error"} else "passed"
        if missing := re.search(r"No module named '[\w.]+'", case.findtext("error", "")):
            marks = {"skipped": missing[0]}
        name = f"{case.get('classname')}.{case.get('name')}".lstrip(".")
        by_result["skipped" if "skipped" in marks else result][name] = " ".join(marks.values())
    summary = ", ".join(f"{len(names)} {result}" for result, names in by_result.items())
    has_passed = by_result["passed"] and not by_result["failed"]
    return Outcome("passed" if has_passed else "failed", summary, by_result)


def evaluate_scaling(output: str) -> Outcome:
    report = parse_report(output)
    core_count = report["hardware"]["cores"]
    speedups, target = (report["one_rank_speedup"], report["ranks_speedup"]), 0.75 * core_count
    summary = (
        f"on {core_count} cores, {speedups[0]:.1f}x as one rank and {speedups[1]:.1f}x as "
        f"{report['rank_count']} (target {target:g}x)"
    )
    return _create_outcome(min(speedups) >= target, summary, report)


def evaluate_graphs(output: str) -> Outcome:
    report = parse_report(output)
    without, with_graphs = report["resnet18"]["ms_per_step"].values()
    summary = f"a ResNet-18 step takes {with_graphs:.1f} ms with them, {without:.1f} without"
    return Outcome("measured", summary, report)


def _create_outcome(is_met: bool, summary: str, details: Any) -> Outcome:
    return Outcome("met" if is_met else "missed", summary, details)
