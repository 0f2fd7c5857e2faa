"""What each backend supports, and which ones a loader tries. It imports neither DALI nor Triton."""

import importlib.util
import logging
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import ClassVar, Literal, get_args

import torch

from ..crops import PadCrop
from ..errors import SAMPLE_ERRORS, DataError
from ..reader import SampleKind
from ..resources import usable_cores
from ..video.base import VideoSource
from ..video.decoding import CodedVideo
from .base import Backend
from .hybrid import HybridBackend
from .settings import BackendSettings
from .triton.capacity import DEFAULT_WORKERS, estimate_capacity

log = logging.getLogger(__name__)

BackendName = Literal["auto", "cpu", "triton", "dali", "hybrid"]
_MAX_DEFAULT_WORKERS = 32
_MIN_TILED_FRACTION = 0.25


class BackendSpec(ABC):
    """A backend's requirements and defaults. Reasons are None where there is no objection."""

    sample_kinds: ClassVar[tuple[SampleKind, ...]] = get_args(SampleKind)
    supports_transform: ClassVar[bool] = False
    uses_dali: ClassVar[bool] = False
    """If so, the loader verifies its first batch and augments its output."""
    caches_records: ClassVar[bool] = False
    """If so, decoding again is faster than a cache of decoded evaluation batches."""

    @abstractmethod
    def create(self, settings: BackendSettings) -> Backend: ...

    def explain_unsupported(self, settings: BackendSettings) -> str | None:
        """Return why this backend cannot serve `settings`."""
        if settings.reader.kind not in self.sample_kinds:
            return f"it does not load {settings.reader.kind}"
        if settings.transform and not self.supports_transform:
            return "a transform runs on the CPU"
        return None

    def explain_unpreferred(self, settings: BackendSettings) -> str | None:
        """Return why `auto` passes over this backend, even if it is supported."""
        return None if settings.device.type == "cuda" else f"the device is {settings.device}"

    def count_workers(self, settings: BackendSettings) -> int:
        default = min(usable_cores(), _MAX_DEFAULT_WORKERS)
        return default if settings.workers is None else settings.workers


class CpuSpec(BackendSpec):
    supports_transform = True

    def create(self, settings: BackendSettings) -> Backend:
        return settings.create_cpu_backend()

    def explain_unpreferred(self, settings: BackendSettings) -> str | None:
        return None


class TritonSpec(BackendSpec):
    sample_kinds = ("images", "JPEG frames", "flow", "keypoints", "masks")
    caches_records = True

    def create(self, settings: BackendSettings) -> Backend:
        from .triton.backend import TritonBackend

        return TritonBackend(replace(settings, workers=self.count_workers(settings)))

    def explain_unsupported(self, settings: BackendSettings) -> str | None:
        if reason := super().explain_unsupported(settings):
            return reason
        if settings.reader.pack is None:
            return f"{settings.reader.source.path} is not a pack; `headrace pack` makes one"
        if not importlib.util.find_spec("triton"):
            return "Triton is not installed; it comes with the CUDA builds of torch"
        from .triton.launch import IS_INTERPRETED

        if settings.device.type != ("cpu" if IS_INTERPRETED else "cuda"):
            return (
                f"it runs on CUDA, or on the CPU with TRITON_INTERPRET=1; the device is "
                f"{settings.device} and TRITON_INTERPRET is {IS_INTERPRETED:d}"
            )
        return None

    def explain_unpreferred(self, settings: BackendSettings) -> str | None:
        if reason := super().explain_unpreferred(settings):
            return reason
        if (
            settings.reader.pack
            and estimate_capacity(settings).tiled_fraction < _MIN_TILED_FRACTION
        ):
            return "most of the pack is not tiled JPEG"
        return None

    def count_workers(self, settings: BackendSettings) -> int:
        count = super().count_workers(settings)
        is_dense = settings.reader.kind in ("keypoints", "masks")
        if settings.workers is not None or is_dense or estimate_capacity(settings).needs_cpu:
            return count
        return min(count, DEFAULT_WORKERS)


class DaliSpec(BackendSpec):
    sample_kinds = ("images", "JPEG frames", "compressed video")
    uses_dali = True

    def create(self, settings: BackendSettings) -> Backend:
        from .dali import DaliBackend
        from .dali_video import DaliVideoBackend

        is_video = settings.reader.kind == "compressed video"
        return (DaliVideoBackend if is_video else DaliBackend)(
            settings.reader.shape,
            settings.interpolation,
            settings.device,
            settings.plan.batch_size,
            max(self.count_workers(settings), 1),
            settings.create_reference().find_bad_sample,
        )

    def explain_unsupported(self, settings: BackendSettings) -> str | None:
        if reason := super().explain_unsupported(settings):
            return reason
        source, device_type = settings.reader.source, settings.device.type
        if device_type not in ("cpu", "cuda"):
            return f"DALI does not run on {device_type}"
        if not is_dali_installed():
            return "DALI is not installed; install Headrace with its 'dali' or 'dali13' extra"
        if isinstance(source, VideoSource) and (codec := _detect_codec(source)):
            from .dali_video import CODECS

            if codec not in CODECS[device_type]:
                supported = ", ".join(CODECS[device_type])
                return f"{source.path} is {codec}, and on {device_type} it reads {supported}"
        return None

    def explain_unpreferred(self, settings: BackendSettings) -> str | None:
        if reason := super().explain_unpreferred(settings):
            return reason
        if settings.reader.kind == "compressed video":
            return "the video is not stored as JPEG frames"
        # Regardless of `cache`, so that turning it off changes no pixel.
        if settings.plan.train and type(settings.reader.crop) is PadCrop:
            return "the crop is for small images"
        return None


class HybridSpec(DaliSpec):
    def create(self, settings: BackendSettings) -> Backend:
        return HybridBackend(super().create(settings), settings.create_cpu_backend(augments=False))

    def explain_unpreferred(self, settings: BackendSettings) -> str | None:
        if reason := super().explain_unpreferred(settings):
            return reason
        # Its split depends on worker idle time, and its two decoders round differently.
        if not settings.plan.train or torch.are_deterministic_algorithms_enabled():
            return "its pixels vary between runs"
        return None


BACKENDS: dict[str, BackendSpec] = {
    "triton": TritonSpec(),
    "hybrid": HybridSpec(),
    "dali": DaliSpec(),
    "cpu": CpuSpec(),
}
"""In the order of `auto`'s preference."""


def select_backends(name: BackendName, settings: BackendSettings) -> list[str]:
    """Return the backend to use, followed by those to fall back to if it fails."""
    if name != "auto":
        if reason := BACKENDS[name].explain_unsupported(settings):
            raise DataError(f"backend {name!r} cannot be used: {reason}")
        return [name]
    reasons = {
        name: spec.explain_unpreferred(settings) or spec.explain_unsupported(settings)
        for name, spec in BACKENDS.items()
    }
    names = [name for name, reason in reasons.items() if reason is None]
    if "hybrid" in names:
        names.remove("dali")  # It would fail in the same way.
    skipped = list(reasons.values())[: list(reasons).index(names[0])]
    explanation = "; ".join(dict.fromkeys(filter(None, skipped))) or "it is a pack, on CUDA"
    path = settings.reader.source.path
    log.info("Loading %s with the %s backend: %s", path, names[0], explanation)
    return names


def is_dali_installed() -> bool:
    return bool(importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"))


def _detect_codec(source: VideoSource) -> str | None:
    """Return the first video's codec, or None for separate frames."""
    try:
        video = source.video(0)
    except SAMPLE_ERRORS:
        return None  # The loader raises this error when it reads the sample.
    return video.codec if isinstance(video, CodedVideo) else None
