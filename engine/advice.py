"""What to change when a run waits for its data."""

import shlex

from ..pipelines.backends.registry import is_dali_installed
from ..pipelines.loader import Loader
from ..pipelines.packs.reader import Pack
from ..pipelines.resources import usable_cores
from ..pipelines.video.base import VideoSource
from ..pipelines.video.files import VideoFiles

# A lossy pack has another fingerprint than its source.
_NEW_RUN_ONLY = "; use the new pack for a new run, as a resume refuses re-encoded data"


def loader_advice(loader: Loader, stage: str = "decode") -> str:
    """The first remedy that has not been applied, as the end of a sentence."""
    if loader.backend == "triton":
        if loader.caches:
            return "try a larger data.batch_size"
        return (
            "keep the pack in the page cache or on a faster disk, raise "
            f"data.device_cache_fraction until it fits, or raise data.workers from {loader.workers}"
        )
    source, cores = loader.source, usable_cores()
    packing = source.manifest["options"] if isinstance(source, Pack) else None
    is_video = isinstance(source, VideoSource)
    if stage == "storage" and packing is not None:
        return f"copy the pack to a faster disk, or make one that fits in memory{_NEW_RUN_ONLY}"
    if loader.workers < cores and stage != "storage":
        return f"raise data.workers from {loader.workers} to {cores}"
    if stage == "augment":
        return "use fewer policies in data.augment, or more cores"
    if loader.caches:
        return "its pictures are cached already, so try a larger data.batch_size, or more cores"
    if packing is None:
        advice = f"pack the data once, with `headrace pack {shlex.quote(str(source.path))} DEST`"
        return advice + _NEW_RUN_ONLY if isinstance(source, VideoFiles) else advice
    if is_video and packing["codec"] != "jpeg":
        return f"pack the videos with `--codec jpeg`, which is larger and faster{_NEW_RUN_ONLY}"
    if loader.device.type == "cuda" and loader.backend == "cpu" and not is_dali_installed():
        return "install the `dali` or `dali13` extra, so that the GPU decodes too"
    if not (packing["max_side"] or packing["short_side"]):
        smaller = "--short-side 256" if is_video else "--max-side 500"
        return f"if the originals are larger than needed, pack them with `{smaller}`{_NEW_RUN_ONLY}"
    return f"give each rank more than {cores} cores, or lower data.size"
