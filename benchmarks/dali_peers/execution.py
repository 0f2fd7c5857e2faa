"""Runs DALI pipelines as an endless stream of torch tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from nvidia.dali import fn, types

from ..work import Batches, Work


def run_pipelines(pipelines: Sequence[Any], stream: torch.cuda.Stream | None = None) -> Batches:
    """Concatenates the pipelines' channels-last outputs, and yields them as N×C×….

    The calls are those of DALI's PyTorch iterator, and a single output is not copied. With a
    `stream`, outputs are ordered on it and the host does not wait for them.
    """
    for pipeline in pipelines:
        pipeline.build()
    for pipeline in pipelines:
        pipeline.schedule_run()
    while True:
        parts = []
        for pipeline in pipelines:
            parts.append(torch.from_dlpack(pipeline.share_outputs(stream)[0].as_tensor()))
            pipeline.release_outputs()
            pipeline.schedule_run()
        yield (parts[0] if len(parts) == 1 else torch.cat(parts)).movedim(-1, 1)


def get_resize_arguments(work: Work) -> dict[str, Any]:
    filters = types.DALIInterpType
    is_bicubic = work.data.interpolation == "bicubic"
    interp_type = filters.INTERP_CUBIC if is_bicubic else filters.INTERP_LINEAR
    return {"size": list(work.size), "interp_type": interp_type, "antialias": True}


def get_crop_arguments(work: Work) -> dict[str, Any]:
    crop = work.get_resized_crop()
    return {"random_area": list(crop.area), "random_aspect_ratio": list(crop.ratio)}


def sample_flips(work: Work) -> Any:
    return fn.random.coin_flip(probability=0.5 * work.data.flip)
