"""Walks tar files, with or without compression, and never extracts them."""

import bz2
import gzip
import io
import lzma
import posixpath
import re
import tarfile
import zlib
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any, NamedTuple

from ..errors import DataError
from ..storage import check_size
from .folders import is_hidden
from .tar_headers import Header, read_headers

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")
SYNSET = re.compile(r"n\d{8}")
MAX_SIDE_FILE_BYTES = 256 << 20
_MAX_LINK_DEPTH = 40
_LINK_TYPES = (tarfile.SYMTYPE, tarfile.LNKTYPE)
_GNU_DUMP_DIRECTORY_TYPE = b"D"
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\0|\x5d\0\0\x80": lzma.open,
}


class Member(NamedTuple):
    name: str
    """A directory's ends in a slash."""
    offset: int
    size: int
    sparse_map: tuple[int, ...] = ()
    archive_offset: int = 0
    """Identifies the archive, among those that are concatenated or nested in one file."""
    is_directory_link: bool = False

    def validate_size(self, max_size: int) -> None:
        if (self.sparse_map[-2] if self.sparse_map else self.size) > max_size:
            raise OversizedMemberError(f"{self.name} is over {max_size:,} bytes")

    def read(self, stream: IO[bytes], max_size: int = MAX_SIDE_FILE_BYTES) -> bytes:
        self.validate_size(max_size)
        stream.seek(self.offset)
        return expand_sparse(stream.read(self.size), self.sparse_map)

    def read_head(self, stream: IO[bytes], size: int) -> bytes:
        """Return up to `size` stored bytes."""
        stream.seek(self.offset)
        return stream.read(min(size, self.size))


class OversizedMemberError(ValueError):
    pass


def expand_sparse(data: bytes, sparse_map: Sequence[int]) -> bytes:
    """Insert the holes of a sparse member. An empty `sparse_map` means that it has none."""
    if not sparse_map:
        return data
    check_size(sparse_map[-2])
    stored, content = io.BytesIO(data), io.BytesIO()
    for offset, size in zip(sparse_map[::2], sparse_map[1::2], strict=True):
        content.write(bytes(offset - content.tell()))
        content.write(stored.read(size))
    return content.getvalue()


def is_tar(path: Path) -> bool:
    return path.name.lower().endswith(TAR_SUFFIXES) and path.is_file()


def split_at_tar(path: Path) -> tuple[Path, str] | None:
    """For a tar file or a path inside one: the file, and the rest with a closing slash."""
    for file in (path, *path.parents):
        if is_tar(file):
            return file, "".join(f"{part}/" for part in path.relative_to(file).parts)
    return None


def tar_stem(name: str) -> str:
    return next((name[: -len(end)] for end in TAR_SUFFIXES if name.lower().endswith(end)), name)


@contextmanager
def tar_stream(file: Path) -> Iterator[IO[bytes]]:
    """The archive's bytes, decompressed. Going back in a compressed one starts it over."""
    try:
        with file.open("rb") as stream:
            signature = stream.peek(16)
            decompressors = (f for magic, f in _DECOMPRESSORS.items() if re.match(magic, signature))
            with next(decompressors, nullcontext)(stream) as decompressed:
                yield decompressed
    except OversizedMemberError as error:
        raise DataError(f"{file}: {error}") from None
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        raise DataError(f"{file} is not a whole tar file: {error}") from None


def is_compressed(stream: IO[bytes]) -> bool:
    return not isinstance(stream, io.BufferedReader)


def members(stream: IO[bytes], file_name: str = "") -> Iterator[Member]:
    """Yield the visible files and directories in order, and then the links. Enter nested tars.

    A name can recur within one archive, and the last member is then the one that tar extracts.
    A tar that is named after a synset, as ImageNet's are, stands for a directory of that name.
    """
    has_links = False
    for name, header in _walk_headers(stream, _folder_for(file_name)):
        if header.type in _LINK_TYPES:
            has_links = True
        elif _is_visible(name):
            yield _make_member(name, header)
    if has_links:
        yield from _resolve_links(_walk_headers(stream, _folder_for(file_name)))


def _make_member(name: str, header: Header) -> Member:
    if header.type in (tarfile.DIRTYPE, _GNU_DUMP_DIRECTORY_TYPE):
        return Member(f"{name}/", 0, 0, (), header.archive_offset)
    return Member(name, header.offset, header.size, header.sparse_map, header.archive_offset)


def _resolve_links(headers: Iterator[tuple[str, Header]]) -> Iterator[Member]:
    entries: dict[tuple[int, str], Header] = {}
    link_keys: dict[tuple[int, str], None] = {}
    for name, header in headers:
        key = header.archive_offset, name
        if header.type in _LINK_TYPES:
            link_keys[key] = None
        else:
            link_keys.pop(key, None)
        if header.type == tarfile.LNKTYPE:  # It refers to the target's content at this point.
            header = entries.get((header.archive_offset, header.link_name), header)
        entries[key] = header
    sorted_keys = sorted(entries)
    for archive, name in link_keys:
        if not _is_visible(name):
            continue
        target: Header | None = entries[archive, name]
        target_name = name
        for _ in range(_MAX_LINK_DEPTH):
            if target is None or target.type not in _LINK_TYPES:
                break
            target_name = target.link_name
            target = entries.get((archive, target_name))
        if target and target.type == tarfile.REGTYPE:
            yield _make_member(name, target)
            continue
        prefix = f"{target_name}/"
        index = bisect_left(sorted_keys, (archive, prefix))
        has_children = any(
            key[0] == archive and key[1].startswith(prefix)
            for key in sorted_keys[index : index + 1]
        )
        # A dangling link reads as an empty file, and is reported as one.
        yield Member(name, 0, 0, (), archive, has_children and not name.startswith(prefix))


def _walk_headers(
    stream: IO[bytes], directory: str, start: int = 0, end: int | None = None
) -> Iterator[tuple[str, Header]]:
    """Yield each member's normalized path and header, with `link_name` as such a path too."""
    nested_names = set[tuple[int, str]]()
    for header in read_headers(stream, start, end):
        name = directory + _normalize_name(header.name)
        if header.type == tarfile.SYMTYPE:
            target = posixpath.join(posixpath.dirname(name), header.link_name)
            yield name, header._replace(link_name=posixpath.normpath(target))
        elif header.type == tarfile.LNKTYPE:
            yield name, header._replace(link_name=directory + _normalize_name(header.link_name))
        elif start or not (name.endswith(".tar") and header.size and _is_visible(name)):
            yield name, header
        elif header.sparse_map or (header.archive_offset, name) in nested_names:
            raise tarfile.ReadError(f"the nested archive {name} is sparse or duplicated")
        else:
            nested_names.add((header.archive_offset, name))
            parent, slash, base = name.rpartition("/")
            extent = header.offset, header.offset + header.size
            yield from _walk_headers(stream, parent + slash + _folder_for(base), *extent)


def _normalize_name(name: str) -> str:
    """Drop leading `/` and `..`, as tar does."""
    return posixpath.normpath(f"/{name}").lstrip("/")


def _is_visible(name: str) -> bool:
    return name[-1:] not in ("", "/") and not any(map(is_hidden, name.split("/")))


def _folder_for(file_name: str) -> str:
    return f"{stem}/" if SYNSET.fullmatch(stem := tar_stem(file_name)) else ""
