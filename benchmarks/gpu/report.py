"""Formats the checks' outcomes as Markdown."""

from typing import Any

from ..compare import format_tuning
from ..kernel_times import sum_compute_ms

_LISTED_KERNEL_COUNT = 12


def format_report(report: dict[str, Any]) -> str:
    machine, checks = report["hardware"], report["checks"]
    details = {name: check["details"] or {} for name, check in checks.items()}
    gpus = f"{machine['gpus']} × {machine['gpu']}" if machine["gpu"] else "no GPU"
    header = [
        f"{gpus}; {machine['cpu']}, {machine['cores']} cores; torch {report['versions']['torch']}",
        f"Photos: {report['photos']}. Videos: {report['videos']}. Decoded caches off. "
        f"{report['seconds']:.0f} s in all.",
    ]
    rows = [
        (name, check["status"], f"{check['seconds']:.0f}", check["summary"])
        for name, check in checks.items()
    ]
    test_notes = [
        f"- Test {result}: {_format_cell(f'{name}: {reason}')}"
        for result in ("failed", "skipped")
        for name, reason in details.get("tests", {}).get(result, {}).items()
    ]
    sections = [
        header,
        _format_table(("Check", "Status", "Seconds", "Result"), rows),
        *_format_triton(details.get("triton", {})),
        *(
            format_tuning(f"{peer_name} in `{name}`", tuning)
            for name in checks
            for peer_name, tuning in details[name].get("tuning", {}).items()
        ),
        test_notes,
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _format_triton(cases: dict[str, dict[str, Any]]) -> list[list[str]]:
    rows = [
        (
            name,
            f"{case['rate']:,.0f}",
            f"{min(case['rounds']):,.0f}-{max(case['rounds']):,.0f}",
            case["core_count"] or "all",
            "on" if case["cached"] else "off",
            f"{case['first_batch_seconds']:.1f}",
        )
        for name, case in cases.items()
        if "rate" in case
    ]
    columns = "Case of `triton`", "Samples/s", "Range", "Cores", "Cache", "First batch, s"
    sections = [_format_table(columns, rows)]
    for name, case in cases.items():
        if kernel_ms := case.get("kernel_ms"):
            times = list(kernel_ms.items())[:_LISTED_KERNEL_COUNT]
            times.append(("All, without copies", sum_compute_ms(kernel_ms)))
            unit = f"ms per batch of {case['batch_size']}"
            sections.append(_format_table((name, unit), [(k, f"{ms:.3f}") for k, ms in times]))
    errors = [f"- Case {name} failed: {c['error']}" for name, c in cases.items() if "error" in c]
    return [*sections, errors]


def _format_table(columns: tuple[str, ...], rows: list[Any]) -> list[str]:
    table = [columns, ["---"] * len(columns), *rows] if rows else []
    return [f"| {' | '.join(map(_format_cell, row))} |" for row in table]


def _format_cell(value: object) -> str:
    return " ".join(str(value).split()).replace("|", r"\|")[:300]
