"""Runs each check in a process of its own, so that a crash or a hang costs only that check."""

import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import torch

from headrace.engine.errors import RunError
from headrace.pipelines.errors import DataError

from ..machine import hardware, versions
from .checks import CHECKOUT, CLONE, GPU, TRITON, Check, Command, is_installed, list_checks
from .inputs import Inputs, select_scale
from .outcomes import Outcome
from .report import format_report

log = logging.getLogger(__name__)

# Eight minutes, less the time to start and to exit.
TOTAL_TIMEOUT = 460
_MIN_CHECK_SECONDS = 10
_PRECOMPILE_TIMEOUT = 180
# The networks that compile in parallel take over half of this.
_MIN_SHARED_GPU_BYTES = 64 << 30


def check_machine(
    output_directory: Path,
    photos: str | None,
    videos: str | None,
    device_kind: str,
    only: Sequence[str] | None,
) -> dict[str, Any]:
    start = time.monotonic()
    if device_kind == "cuda" and not torch.cuda.is_available():
        raise RunError("torch finds no CUDA device. `--device cpu` rehearses the benchmarks")
    with tempfile.TemporaryDirectory() as directory:
        inputs = Inputs(Path(directory), select_scale(device_kind), photos, videos)
        checks = _select_checks(list_checks(inputs, device_kind), only)
        output_directory.mkdir(parents=True, exist_ok=True)
        report: dict[str, Any] = {
            "hardware": hardware(torch.device(device_kind)) | {"gpus": torch.cuda.device_count()},
            "versions": versions(),
            "photos": photos or "generated",
            "videos": videos or "generated",
            "checks": {},
        }
        runner = CheckRunner(checks, inputs, device_kind, output_directory, start + TOTAL_TIMEOUT)
        for check in checks:
            check_start = time.monotonic()
            outcome = runner.run(check)
            seconds = time.monotonic() - check_start
            log.info("%s (%.0f s): %s, %s", check.name, seconds, outcome.status, outcome.summary)
            report["checks"][check.name] = outcome._asdict() | {"seconds": seconds}
            report["seconds"] = time.monotonic() - start
            (output_directory / "report.json").write_text(json.dumps(report, indent=2) + "\n")
            (output_directory / "report.md").write_text(format_report(report) + "\n", "utf-8")
    return report


class CheckRunner:
    """Writes the packs and compiles the networks of a check before it runs."""

    def __init__(
        self,
        checks: Sequence[Check],
        inputs: Inputs,
        device_kind: str,
        output_directory: Path,
        deadline: float,
    ) -> None:
        self._inputs, self._device_kind = inputs, device_kind
        self._output_directory, self._deadline = output_directory, deadline
        can_share = device_kind == "cuda" and _get_gpu_bytes() > _MIN_SHARED_GPU_BYTES
        self._uncompiled = [check for check in checks if check.precompile and can_share]

    def run(self, check: Check) -> Outcome:
        if reason := find_skip_reason(check, self._device_kind, self._get_seconds_left()):
            return Outcome("skipped", reason)
        compiled: list[Check] = []
        # A single network compiles as fast in its own check.
        if not check.is_timed or (check.precompile and len(self._uncompiled) > 1):
            compiled, self._uncompiled = self._uncompiled, []
        try:
            for pack in [pack for each in (check, *compiled) for pack in each.packs]:
                self._inputs.write_pack(pack)
        except (DataError, OSError) as error:
            return Outcome("failed", f"cannot write {pack}: {error}")

        log_path = self._output_directory / f"{check.name}.log"
        with self._precompile(compiled):
            if not check.is_timed:
                return run_check(check, self._get_seconds_left(), log_path)
        return run_check(check, self._get_seconds_left(), log_path)

    @contextmanager
    def _precompile(self, checks: Sequence[Check]) -> Iterator[None]:
        """Starts the commands, and waits for them on exit."""
        deadline = min(time.monotonic() + _PRECOMPILE_TIMEOUT, self._deadline)
        with ExitStack() as stack:
            processes = []
            for check in checks:
                log_path = self._output_directory / f"{check.name}.precompile.log"
                output = stack.enter_context(log_path.open("w"))
                process = _start_process(check.precompile, output, output)
                processes.append(stack.enter_context(process))
            yield
            with suppress(subprocess.TimeoutExpired):
                for running in processes:
                    running.wait(max(deadline - time.monotonic(), 0))

    def _get_seconds_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)


def run_check(check: Check, seconds_left: float, log_path: Path) -> Outcome:
    timeout = min(check.timeout, seconds_left)
    with log_path.open("w") as errors, tempfile.TemporaryFile("w+", errors="replace") as output:
        with _start_process(check.command, output, errors) as process:
            with suppress(subprocess.TimeoutExpired):
                process.wait(timeout)
            status = process.poll()
        output.seek(0)
        errors.write(text := output.read())
    cause = f"stopped after {timeout:.0f} s" if status is None else f"status {status}"
    try:
        outcome = check.evaluate(text)
    except (ValueError, SyntaxError, OSError):
        if status is None:
            return Outcome("skipped" if timeout < check.timeout else "failed", cause)
        last_line = ["", *log_path.read_text(errors="replace").strip().splitlines()][-1]
        return Outcome("failed", f"{cause}, see {log_path.name}: {last_line}")
    if status is None or status < 0:  # The figures that it printed before are still valid.
        return Outcome("failed", f"{cause}; {outcome.summary}", outcome.details)
    return outcome


def find_skip_reason(check: Check, device_kind: str, seconds_left: float) -> str | None:
    is_available = {
        GPU: device_kind == "cuda",
        CLONE: (CHECKOUT / "tests").is_dir(),
        TRITON: select_scale(device_kind).backend == "triton",
    }
    for name in check.requirements:
        if not (is_available[name] if name in is_available else is_installed(name)):
            return f"it needs {name}"
    if seconds_left < _MIN_CHECK_SECONDS:
        return f"no time was left; run it with --only {check.name}"
    return None


@contextmanager
def _start_process(command: Command, output: IO, errors: IO) -> Iterator[subprocess.Popen]:
    argv = [sys.executable, "-m", *map(str, command)]
    with subprocess.Popen(argv, stdout=output, stderr=errors, start_new_session=True) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):  # With its workers.
                os.killpg(process.pid, signal.SIGKILL)


def _get_gpu_bytes() -> int:
    return torch.cuda.get_device_properties(0).total_memory


def _select_checks(checks: list[Check], only: Sequence[str] | None) -> list[Check]:
    names = [check.name for check in checks]
    if unknown := set(only or ()) - set(names):
        raise RunError(f"--only: there is no {min(unknown)!r}; choose from {', '.join(names)}")
    return [check for check in checks if not only or check.name in only]
