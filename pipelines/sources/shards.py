"""Finds the files of a source that comes in several."""

import glob
import math
import re
from collections.abc import Iterator
from pathlib import Path

from braceexpand import braceexpand

from ..errors import DataError
from .files import IMAGE_SUFFIXES
from .folders import SPLITS, visible
from .tars import TAR_SUFFIXES

PARQUET_SUFFIX = ".parquet"
SHARD_SUFFIXES = (*TAR_SUFFIXES, PARQUET_SUFFIX)
MAX_PATTERN_PATHS = 1_000_000
_PATTERN_END = re.compile(
    rf"({'|'.join(map(re.escape, SHARD_SUFFIXES))})(}}*$|,)|\.\{{.*(tar|parquet).*\}}$"
)
_UNSUPPORTED_SHARD = re.compile(
    r"\.((tar|parquet)\.(zst|lz4|lzma|part|crdownload)|tzst|txz|tbz2?)$"
)
_INNERMOST_BRACES = re.compile(r"\{([^{}]*)\}")
_RANGE = re.compile(r"(-?\d+|[A-Za-z])\.\.(-?\d+|[A-Za-z])(?:\.\.-?(\d+))?")


def _is_pattern(path: Path) -> bool:
    return bool(_PATTERN_END.search(path.name.lower()) and re.search(r"[*?\[{]|::", str(path)))


def find_shards(path: Path) -> list[Path]:
    """The tar or Parquet files that a file, folder or pattern stands for. Otherwise none."""
    if path.is_file():
        return [path] if path.name.lower().endswith(SHARD_SUFFIXES) else []
    shards = _in_folder(path) if path.is_dir() else _matching(path) if _is_pattern(path) else []
    if len({shard.suffix.lower() == PARQUET_SUFFIX for shard in shards}) > 1:
        raise DataError(f"{path} has both tar and Parquet files. Name one kind, as in *.parquet")
    # Training on every split at once would go unnoticed, and give a fine score.
    splits = {_splits(shard): shard for shard in reversed(shards)}
    if len(splits) > 1:
        examples = " and ".join(str(shard) for shard in sorted(splits.values())[:2])
        raise DataError(
            f"{path} mixes splits, as in {examples}. Choose one with a pattern, "
            f"such as *train*{shards[0].suffix}"
        )
    return shards


def _splits(shard: Path) -> frozenset[str]:
    return frozenset(
        SPLITS.intersection(re.findall("[a-z]+", f"{shard.parent.name}/{shard.name}".lower()))
    )


def _in_folder(folder: Path) -> list[Path]:
    entries = visible(folder)
    if any(entry.is_dir() or entry.name.lower().endswith(IMAGE_SUFFIXES) for entry in entries):
        return []  # Archives that were left beside what they held.
    shards = [Path(entry) for entry in entries if entry.name.lower().endswith(SHARD_SUFFIXES)]
    for entry in entries:
        if shards and _UNSUPPORTED_SHARD.search(entry.name.lower()):
            raise DataError(
                f"{entry.path} is an incomplete shard, or has an unsupported compression. "
                f"Convert it, or select the other shards with a pattern such as *{shards[0].suffix}"
            )
    return shards


def _matching(pattern: Path) -> list[Path]:
    """Expand WebDataset's braces and `::`, then wildcards. Each expansion must match a file."""
    shards = []
    for text in _expand_braces(str(pattern)):
        matches = [text] if Path(text).exists() else sorted(glob.glob(text))  # noqa: PTH207
        if not matches:
            raise DataError(f"no file matches {text}")
        shards += [Path(match).absolute() for match in matches]
    return shards


def _expand_braces(pattern: str) -> Iterator[str]:
    parts = pattern.split("::")
    try:
        if sum(map(_count_expansions, parts)) > MAX_PATTERN_PATHS:
            raise ValueError(f"it expands to more than {MAX_PATTERN_PATHS:,} paths")
        for part in parts:
            yield from braceexpand(part, escape=False)
    except (ValueError, RecursionError) as error:
        raise DataError(f"invalid shard pattern {pattern}: {error}") from None


def _count_expansions(pattern: str) -> int:
    """braceexpand builds each range in memory before it yields a path, so count them first."""

    def multiply_counts(text: str) -> int:
        return math.prod(map(int, text.split("\0")[1::2]))

    def replace_with_count(group: re.Match) -> str:
        if bounds := _RANGE.fullmatch(group[1]):
            first, last = (ord(end) if end.isalpha() else int(end) for end in bounds.groups()[:2])
            count = abs(last - first) // (int(bounds[3] or 1) or 1) + 1
        else:
            count = sum(map(multiply_counts, group[1].split(",")))
        return f"\0{count}\0"  # No path contains NUL.

    while _INNERMOST_BRACES.search(pattern):
        pattern = _INNERMOST_BRACES.sub(replace_with_count, pattern)
    return multiply_counts(pattern)
