"""Tells from a path whether it holds videos, and of which kind."""

import os
from pathlib import Path

from ..errors import DataError
from ..packs.reader import is_pack
from ..sources.files import list_files, list_root
from ..sources.folders import exclude_sidecars, scan_tree
from ..sources.foreign_lmdb import is_foreign_lmdb, starts_with_video
from ..sources.media import IMAGE_SUFFIXES, detect_media_kind
from ..sources.opening import is_image_archive, locate, pack_kind
from .base import Modality, VideoSource
from .files import VIDEO_SUFFIXES, VideoFiles
from .foreign import ForeignVideos
from .frame_folders import FrameFolders
from .lists import find_first_directory, names_video_files, read_directory_list, read_file_list
from .pack import VideoPack


def open_videos(
    source: str | os.PathLike, labelled: bool = True, modality: Modality = "rgb"
) -> VideoSource:
    """Without `labelled`, a source may lack labels, and may be a single file."""
    path = locate(source)
    videos: VideoSource
    if is_foreign_lmdb(path):
        videos = ForeignVideos(path, labelled)
    elif is_pack(path):
        videos = VideoPack(path)
    elif path.is_dir() or path.name.lower().endswith(VIDEO_SUFFIXES):
        videos = VideoFiles(path, list_files(path, VIDEO_SUFFIXES, labelled))
    elif names_video_files(path):
        videos = VideoFiles(path, *read_file_list(path, labelled))
    else:
        videos = FrameFolders(path, *read_directory_list(path, labelled), modality)
    if videos.modality != modality:
        raise DataError(f"{path} holds {videos.modality}, but the modality is {modality}")
    return videos


def holds_videos(path: Path) -> bool:
    """A directory with both kinds is refused when it is opened, naming the rarer kind."""
    if is_foreign_lmdb(path):
        return starts_with_video(path)
    if is_pack(path):
        return pack_kind(path) == VideoPack.kind
    if is_image_archive(path):
        return False
    if path.is_dir():
        return _contains_videos(path)
    if path.name.lower().endswith(VIDEO_SUFFIXES):
        return True
    try:
        if names_video_files(path):
            return True
        folder = find_first_directory(path)
    except DataError:
        return False  # It is not text.
    return bool(folder and os.path.isdir(list_root(path, folder) / folder))  # noqa: PTH112


def _contains_videos(root: Path) -> bool:
    tree = scan_tree(root, VIDEO_SUFFIXES)
    if tree.samples:  # A video may have a thumbnail or two.
        others = exclude_sidecars(tree, "video")
        image_count = sum(name.lower().endswith(IMAGE_SUFFIXES) for name in others)
        return image_count <= 2 * len(tree.samples)
    kinds = (detect_media_kind(root / name) for name in tree.others)
    return next(filter(None, kinds), None) == "video"
