"""The wall time of `headrace` commands, as a user would start them."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from headrace.engine.errors import RunError
from headrace.engine.journal import METRICS


def command_seconds(*arguments: object, until_written: Path | None = None) -> float:
    """From the start to the end; or until a file has content, where the command is stopped."""
    words = [str(argument) for argument in arguments]
    command = [sys.executable, "-m", "headrace.tools.cli", *words]
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=output, stderr=output) as process:
            while process.poll() is None:
                if until_written and until_written.exists() and until_written.stat().st_size:
                    process.kill()
                    return time.perf_counter() - start
                time.sleep(0.005)
        if process.returncode:
            output.seek(0)
            raise RunError(f"headrace {' '.join(words)} failed:\n{output.read()}")
        return time.perf_counter() - start


def first_step_seconds(recipe: str, *overrides: str) -> float:
    """From the start of `headrace train` until its first step is done and logged."""
    with tempfile.TemporaryDirectory() as folder:
        keys = (*overrides, f"run.dir={folder}", "run.log_every=1 step")
        return command_seconds("train", "-c", recipe, *keys, until_written=Path(folder, METRICS))
