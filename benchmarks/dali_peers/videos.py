"""DALI's video readers, which decode with NVDEC on a GPU."""

from typing import Any, cast

from nvidia.dali import Pipeline, fn

from headrace.pipelines.backends.dali_video import CODECS
from headrace.pipelines.video.files import VideoFile
from headrace.pipelines.video.opening import open_videos

from ..timing import Contender
from ..work import Unavailable, Work
from .execution import get_crop_arguments, get_resize_arguments, run_pipelines, sample_flips
from .search import Settings, start_fastest

_READERS: dict[str, Any] = {
    "readers.video": fn.readers.video,
    "experimental.readers.video": fn.experimental.readers.video,
}
# A reader decodes one clip at a time, on one NVDEC engine, and a GPU has up to eight.
_PIPELINE_COUNTS = (8, 16, 1)
_QUEUE_DEPTH = 2
# As in DALI's examples. The default of 1,024 only delays the first batch.
_INITIAL_FILL = 16


def start_videos(work: Work) -> Contender:
    videos = [cast(VideoFile, open_videos(file, labelled=False).video(0)) for file in work.files]
    stride = compute_stride(work, min(video.length for video in videos))
    if work.device.type != "cuda":
        if codecs := {video.codec for video in videos} - set(CODECS["cpu"]):
            raise Unavailable(f"it decodes {min(codecs)} only on a GPU")
        settings = {"reader": "experimental.readers.video", "pipeline_count": 1, "stride": stride}
        return start_pipelines(work, settings)
    counts = [min(count, work.data.batch_size, len(work.files)) for count in _PIPELINE_COUNTS]
    initial = [{"reader": name, "pipeline_count": counts[0], "stride": stride} for name in _READERS]
    return start_fastest(start_pipelines, work, initial, [("pipeline_count", counts)])


def compute_stride(work: Work, min_length: int) -> int:
    """The readers take one stride for all files, so uniform sampling follows the shortest."""
    video = work.data.video
    if not video or video.fps or video.frames_per_group > 1 or video.modality != "rgb":
        raise Unavailable("it supports neither fps, frames_per_group > 1 nor modality=flow")
    stride = video.stride if video.sampling == "dense" else max(min_length // video.frames, 1)
    if (span := (video.frames - 1) * stride + 1) > min_length:
        raise Unavailable(f"a clip spans {span} frames, and the shortest video has {min_length}")
    return stride


def start_pipelines(work: Work, settings: Settings) -> Contender:
    pipelines = [
        define_pipeline(work, settings, shard_index)
        for shard_index in range(settings["pipeline_count"])
    ]
    return Contender(run_pipelines(pipelines), prefetch_count=2 * _QUEUE_DEPTH)


def define_pipeline(work: Work, settings: Settings, shard_index: int) -> Any:
    """Reads one shard of the files, and produces the corresponding part of each batch."""
    assert work.data.video
    shard = slice(shard_index, None, settings["pipeline_count"])
    pipeline = Pipeline(
        len(range(work.data.batch_size)[shard]),
        max(work.workers // settings["pipeline_count"], 1),
        work.device.index,
        prefetch_queue_depth=_QUEUE_DEPTH,
    )
    with pipeline:
        clips = _READERS[settings["reader"]](
            device="gpu" if work.device.type == "cuda" else "cpu",
            filenames=work.files[shard],
            sequence_length=work.data.video.frames,
            stride=settings["stride"],
            step=1,  # A clip may start at any frame.
            random_shuffle=True,
            initial_fill=_INITIAL_FILL,
            prefetch_queue_depth=_QUEUE_DEPTH,
        )
        clips = fn.random_resized_crop(
            clips, **get_crop_arguments(work), **get_resize_arguments(work)
        )
        pipeline.set_outputs(fn.flip(clips, horizontal=sample_flips(work)))
    return pipeline
