"""Keeps a command from replacing a file that is not one of its own earlier outputs."""

import re
from pathlib import Path

from .errors import RunError

# safetensors and PNG have their metadata at the start of the file, ONNX and PDF at the end.
_METADATA_BYTES = 16 << 20


def validate_overwrite(path: Path, metadata_pattern: bytes) -> None:
    """Raise RunError if `path` has content in which `metadata_pattern` does not occur."""
    if not has_content(path):
        return
    with path.open("rb") as file:
        head = file.read(_METADATA_BYTES)
        file.seek(max(path.stat().st_size - _METADATA_BYTES, 0))
        if not (re.search(metadata_pattern, head) or re.search(metadata_pattern, file.read())):
            raise make_overwrite_error(path)


def has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def make_overwrite_error(path: Path) -> RunError:
    return RunError(
        f"{path} exists, and is not an earlier output of this command. "
        "Choose another destination, or delete it"
    )
