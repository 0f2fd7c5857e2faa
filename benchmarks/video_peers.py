"""Other ways to load clips. They draw Headrace's frames and crops, and give uint8 batches."""

import random
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as F

from headrace.pipelines import MultiScaleCrop, RandomResizedCrop
from headrace.pipelines.crops import View
from headrace.pipelines.packs.options import DEFAULT_QUALITY
from headrace.pipelines.sampling.rng import RandomStreams
from headrace.pipelines.video.sampling import Sampling

from .work import Batches, Peer, Unavailable, Work, data_loader


def _create_rng() -> RandomStreams:
    return RandomStreams.create(random.getrandbits(63), range(1))


class _Clips(Dataset):
    def __init__(self, work: Work, load: Callable[["_Clips", str], torch.Tensor]) -> None:
        data, video = work.data, work.data.video
        if not video or video.fps or data.augment or data.repeats > 1:
            raise Unavailable("it is set up for sampling by frame, crops and flips only")
        if not isinstance(data.crop, RandomResizedCrop | MultiScaleCrop):
            raise Unavailable("it is set up for random resized and multi-scale crops only")
        self.work, self._load, self._crop = work, load, data.crop
        self._sampling = Sampling(
            video.sampling, video.frames, video.stride, video.frames_per_group
        )

    def __len__(self) -> int:
        return len(self.work.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self._load(self, self.work.files[index]), index

    def numbers(self, count: int) -> list[int]:
        return self._sampling.sample_starts(np.array([count]), None, _create_rng())[0].tolist()

    def box(self, height: int, width: int) -> tuple[int, int, int, int]:
        crops = self._crop.sample_crops(np.array([(height, width)]), self.work.size, _create_rng())
        rows, columns = View.from_array(crops[0])
        return rows.start, columns.start, rows.length, columns.length

    def flips(self) -> bool:
        return self.work.data.flip and random.random() < 0.5

    def finish(self, frames: torch.Tensor) -> torch.Tensor:
        """From T×3×H×W."""
        mode = InterpolationMode(self.work.data.interpolation)
        frames = F.resized_crop(frames, *self.box(*frames.shape[2:]), list(self.work.size), mode)
        return (frames.flip(-1) if self.flips() else frames).transpose(0, 1)


def torchcodec(work: Work) -> Batches:
    from torchcodec.decoders import VideoDecoder

    def load(clips: _Clips, file: str) -> torch.Tensor:
        # The approximate mode skips the scan of the file, and is the faster one.
        decoder = VideoDecoder(file, seek_mode="approximate", num_ffmpeg_threads=1)
        return clips.finish(decoder.get_frames_at(clips.numbers(len(decoder))).data)

    return data_loader(_Clips(work, load), work)


def decord(work: Work) -> Batches:
    from decord import VideoReader

    def load(clips: _Clips, file: str) -> torch.Tensor:
        reader = VideoReader(file, num_threads=1)
        frames = reader.get_batch(clips.numbers(len(reader))).asnumpy()
        return clips.finish(torch.from_numpy(frames).permute(0, 3, 1, 2))

    return data_loader(_Clips(work, load), work)


def pillow(work: Work) -> Batches:
    """Reads folders of frames, which it first extracts at the pack's quality."""
    counts: dict[str, int] = {}

    @cache
    def extract(file: Path) -> str:
        (folder := work.scratch / f"frames{len(counts)}").mkdir()
        with av.open(str(file)) as container:
            for number, frame in enumerate(container.decode(video=0)):
                image = frame.to_image(threads=1)
                image = image.resize(work.stored_as.stored_size(image.size))
                image.save(
                    folder / f"{number}.jpg", quality=work.stored_as.quality or DEFAULT_QUALITY
                )
                counts[str(folder)] = number + 1
        return str(folder)

    def load(clips: _Clips, folder: str) -> torch.Tensor:
        images = [Image.open(f"{folder}/{n}.jpg") for n in clips.numbers(counts[folder])]
        top, left, height, width = clips.box(images[0].height, images[0].width)
        box, mode = (left, top, left + width, top + height), work.data.interpolation.upper()
        frames: list[Any] = [i.resize(work.size[::-1], Image.Resampling[mode], box) for i in images]
        if clips.flips():
            frames = [frame.transpose(Image.Transpose.FLIP_LEFT_RIGHT) for frame in frames]
        return torch.from_numpy(np.stack(frames)).permute(3, 0, 1, 2)

    work = replace(work, files=[extract(Path(file).resolve()) for file in work.files])
    return data_loader(_Clips(work, load), work)


def dali(work: Work) -> Batches:
    from .dali_peers.videos import start_videos

    work.require_no_augmentation()
    work.get_resized_crop()
    return start_videos(work)


PEERS: dict[str, Peer] = {peer.__name__: peer for peer in (torchcodec, decord, pillow, dali)}
