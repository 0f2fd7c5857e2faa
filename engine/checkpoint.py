"""Checkpoint files. They hold only tensors and plain values; see docs/checkpoints.md."""

import argparse
import pickle
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import torch

from .errors import RunError
from .files import replacing

HEADER = {"format": "headrace", "version": 1}
DEFAULT_VARIANT = "default"

MAX_COMPRESSION_RATIO = 20
_ZIP_MAGIC = b"PK\x03\x04"
_DOS_DIRECTORY_ATTRIBUTE = 0x10

Checkpoint = dict[str, Any]


def read_tensors(path: Path) -> Any:
    """Read a torch or safetensors file without running anything that is in it."""
    if not path.is_file():
        raise RunError(f"{path}: no such file")
    try:
        if path.suffix == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        # Training scripts often save their arguments beside the weights.
        with path.open("rb") as file, torch.serialization.safe_globals([argparse.Namespace]):
            if file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC:  # The legacy format has no checksums.
                _verify_archive(file, path.stat().st_size)
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise RunError(
            f"{path} is damaged, or holds Python objects, which are never loaded: "
            "only tensors and plain values are"
        ) from None
    except Exception as error:  # What a damaged file raises depends on where the damage is.
        raise RunError(f"{path} is damaged or unreadable: {error!r}") from error


def _verify_archive(file: BinaryIO, file_size: int) -> None:
    """Check the CRC-32 of each member, which `torch.load` does not."""
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        if sum(member.file_size for member in members) > MAX_COMPRESSION_RATIO * file_size:
            raise zipfile.BadZipFile(f"it expands to over {MAX_COMPRESSION_RATIO} times its size")
        for member in members:
            # torch reads no other method, and zipfile decompresses them without a size limit.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise zipfile.BadZipFile(f"{member.filename} has an unsupported compression")
            # torch returns uninitialized memory for a member that has this attribute.
            if member.file_size and member.external_attr & _DOS_DIRECTORY_ATTRIBUTE:
                raise zipfile.BadZipFile(f"{member.filename} is marked as a directory")
        # After `torch.serialization.set_crc32_options(False)`, every CRC is written as 0.
        if any(member.CRC for member in members) and (name := archive.testzip()):
            raise zipfile.BadZipFile(f"{name} does not match its checksum")


def is_checkpoint(content: Any) -> bool:
    return isinstance(content, dict) and content.get("format") == HEADER["format"]


def read_checkpoint(path: Path) -> Checkpoint:
    content = read_tensors(path)
    if not is_checkpoint(content):
        raise RunError(f"{path} is not a Headrace checkpoint")
    if content["version"] > HEADER["version"]:
        raise RunError(f"{path} has format version {content['version']}; upgrade Headrace")
    return content


def write_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        try:
            torch.save(HEADER | checkpoint, file)
        except RuntimeError as error:
            # Closing the archive after a failed write raises again, and hides the cause.
            raise (error.__context__ or error) from None


def snapshot(tree: Any) -> Any:
    """A copy in host memory, which training can no longer change."""

    def copy(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.detach().to("cpu", copy=True, non_blocking=True)
        if isinstance(value, dict):
            return {key: copy(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [copy(item) for item in value]
        return value

    copied = copy(tree)
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()
    return copied
