"""Applies the metadata and list files inside a tar, by the rules for a directory."""

import posixpath
import tempfile
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from ..errors import DataError
from .files import label_tree
from .folders import FileTree, label_by_folder
from .labels import Labels, no_labels
from .media import IMAGE_SUFFIXES
from .metadata import is_metadata, read_metadata_labels
from .tars import MAX_SIDE_FILE_BYTES, Member, tar_stream


def label_members(
    path: Path,
    prefix: str,
    names: list[str],
    classes: list[str],
    label_files: Sequence[tuple[Path, Member]],
    labelled: bool,
) -> Labels:
    """Label the images `names` below the member directory `prefix`, which messages call `path`."""
    is_flat = not any("/" in name for name in names)
    selected = [entry for entry in label_files if _is_applicable(entry[1].name, prefix, is_flat)]
    if not selected:
        return no_labels(len(names)) if is_flat else label_by_folder(path, names, classes, labelled)
    with tempfile.TemporaryDirectory() as directory:
        # The parsers read files. The extra level keeps their parent directory private.
        archive_root = Path(directory, "archive")
        root = archive_root / prefix
        copied = _copy_members(selected, archive_root)
        others = [name.removeprefix(prefix) for name in copied if name.startswith(prefix)]
        try:
            if not is_flat:
                tree = FileTree(names, others, classes, None)
                return label_tree(root, tree, IMAGE_SUFFIXES, labelled)
            labels = read_metadata_labels(root, names, others, IMAGE_SUFFIXES, has_list=True)
            return labels or no_labels(len(names))
        except DataError as error:
            if not labelled:
                return no_labels(len(names))
            message = str(error).replace(str(root), str(path))
            raise DataError(message.replace(str(root.parent), str(path.parent))) from None


def _is_applicable(name: str, prefix: str, is_flat: bool) -> bool:
    directory, root = posixpath.dirname(name), prefix.rstrip("/")
    if is_metadata(name):
        return name.startswith(prefix) or directory == posixpath.dirname(root)
    return directory == root and not is_flat


def _copy_members(entries: Sequence[tuple[Path, Member]], root: Path) -> list[str]:
    """Member names are normalized, so none leads out of `root`."""
    archives: dict[str, tuple[Path, int]] = {}
    remaining_bytes = MAX_SIDE_FILE_BYTES
    for file, group in groupby(entries, key=lambda entry: entry[0]):
        with tar_stream(file) as stream:
            for _, member in group:
                content, copy = member.read(stream, remaining_bytes), root / member.name
                remaining_bytes -= len(content)
                archive = file, member.archive_offset
                first_archive = archives.setdefault(member.name, archive)
                try:
                    if first_archive != archive and copy.read_bytes() != content:
                        raise DataError(
                            f"{member.name} in {file} differs from the file of that name in an "
                            "earlier archive. Merge the two, or extract the archives"
                        )
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    copy.write_bytes(content)
                except OSError as error:
                    raise DataError(f"cannot copy {member.name} from {file}: {error}") from None
    return list(archives)
