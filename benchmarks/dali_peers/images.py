"""DALI's image training pipeline, and the settings that its documentation and MLPerf tune."""

from typing import Any

import torch
from nvidia.dali import Pipeline, fn
from PIL import Image

from ..timing import Contender
from ..work import Work
from .execution import get_crop_arguments, get_resize_arguments, run_pipelines, sample_flips
from .search import Dimensions, Settings, start_fastest

_HW_DECODER_LOADS = (0.0, 0.65, 0.8, 0.9, 1.0)
# DALI's default padding, and the bytes per pixel that NVIDIA's ImageNet example pads for.
_PADDING = {"device_memory_padding": (16 << 20, 6), "host_memory_padding": (8 << 20, 4)}


def start_images(work: Work) -> Contender:
    if work.device.type != "cuda":
        return start_pipeline(work, get_default_settings(work))
    return start_fastest(start_pipeline, work, *get_search_space(work))


def get_default_settings(work: Work) -> Settings:
    return {
        "hw_decoder_load": 0.65,
        "num_threads": max(work.workers, 1),
        "prefetch_queue_depth": 2,
        "reader_queue_depth": 1,
        "dont_use_mmap": False,
        "affine": True,
        "hybrid_huffman_threshold": 1_000_000,
        "preallocated_size": (0, 0),
        "fused_mirror": False,
        "minibatch_size": 32,
        "async_outputs": False,
    }


def get_search_space(work: Work) -> tuple[list[Settings], Dimensions]:
    defaults = get_default_settings(work)
    # These remove limits outside the decoder, and help little unless applied together.
    tuned = defaults | {
        "prefetch_queue_depth": 5,
        "reader_queue_depth": 3,
        "preallocated_size": _find_max_size(work.files),
        "fused_mirror": True,
        "minibatch_size": work.data.batch_size,
    }
    thread_count = defaults["num_threads"]
    return [defaults, tuned], [
        ("dont_use_mmap", [True]),
        ("hw_decoder_load", _HW_DECODER_LOADS),
        ("num_threads", [max(thread_count * eighths // 8, 1) for eighths in (3, 6)]),
        ("affine", [False]),
        ("hybrid_huffman_threshold", [0]),
        ("async_outputs", [True]),
        ("minibatch_size", [32, work.data.batch_size]),
        ("prefetch_queue_depth", [2, 5]),
        # Again, because the best load depends on the settings of the other decoder.
        ("hw_decoder_load", _HW_DECODER_LOADS[1:]),
    ]


def start_pipeline(work: Work, settings: Settings) -> Contender:
    """One graph for both devices, so that a test on the CPU validates every argument."""
    is_cuda = work.device.type == "cuda"
    height, width = settings["preallocated_size"]
    padding: dict[str, Any] = {
        name: max(default, pixel_bytes * height * width)
        for name, (default, pixel_bytes) in _PADDING.items()
    }
    pipeline = Pipeline(
        work.data.batch_size,
        settings["num_threads"],
        work.device.index,
        prefetch_queue_depth=settings["prefetch_queue_depth"],
    )
    with pipeline:
        files, _ = fn.readers.file(
            files=work.files,
            labels=work.labels,
            shuffle_after_epoch=True,
            dont_use_mmap=settings["dont_use_mmap"],
            prefetch_queue_depth=settings["reader_queue_depth"],
        )
        images: Any = fn.decoders.image_random_crop(
            files,
            device="mixed" if is_cuda else "cpu",
            hw_decoder_load=settings["hw_decoder_load"],
            affine=settings["affine"],
            hybrid_huffman_threshold=settings["hybrid_huffman_threshold"],
            preallocate_height_hint=height,
            preallocate_width_hint=width,
            **padding,
            **get_crop_arguments(work),
        )
        resize = get_resize_arguments(work) | {"minibatch_size": settings["minibatch_size"]}
        if settings["fused_mirror"]:
            images = fn.resize_crop_mirror(images, mirror=sample_flips(work), **resize)
        else:
            images = fn.resize(images, **resize)
            images = fn.flip(images, horizontal=sample_flips(work))
        pipeline.set_outputs(images)
    stream = torch.cuda.current_stream() if is_cuda and settings["async_outputs"] else None
    prefetch_count = settings["prefetch_queue_depth"] + settings["reader_queue_depth"]
    return Contender(run_pipelines([pipeline], stream), prefetch_count=prefetch_count)


def _find_max_size(files: list[str]) -> tuple[int, int]:
    max_height = max_width = 0
    for file in files:
        with Image.open(file) as image:
            max_height, max_width = max(max_height, image.height), max(max_width, image.width)
    return max_height, max_width
