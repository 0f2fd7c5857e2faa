"""Times clips from large and long videos, and learns the direction of a pan over photos.

python -m headrace.benchmarks.video_checks lengths VIDEO FOLDER
python -m headrace.benchmarks.video_checks pans PHOTOS FOLDER
"""

import argparse
import itertools
from pathlib import Path
from random import Random

import av
from PIL import Image

from headrace.pipelines import VideoLoader
from headrace.pipelines.packing import pack_source, summarise
from headrace.pipelines.packs.options import PackOptions
from headrace.pipelines.video.pans import write_pan

from .timing import endless, steady_rate


def _write(source: Path, file: Path, size: tuple[int, int], frames: int) -> None:
    """The source's first 250 frames at a new size, looped without encoding them again."""
    file.parent.mkdir(parents=True)
    with av.open(source) as original, av.open(file, "w") as container:
        stream = container.add_stream("libx264", 30, {"preset": "veryfast"})
        stream.height, stream.width = size
        packets = []
        for number, frame in enumerate(itertools.islice(original.decode(video=0), 250)):
            planes = frame.to_ndarray(width=size[1], height=size[0], format="yuv420p")
            frame = av.VideoFrame.from_ndarray(planes, format="yuv420p")
            frame.pts = number
            packets += stream.encode(frame)
        packets += stream.encode()
        for loop, packet in itertools.product(range(frames // len(packets)), packets):
            copy: av.Packet = av.Packet(bytes(packet))
            copy.stream, copy.time_base, copy.is_keyframe = (
                stream,
                packet.time_base,
                packet.is_keyframe,
            )
            copy.pts, copy.dts = (
                (at or 0) + loop * len(packets) for at in (packet.pts, packet.dts)
            )
            container.mux(copy)


def lengths(video: Path, folder: Path) -> None:
    """The first run makes the videos and packs, and later runs time them."""
    cases = {"8s": ((256, 340), 250), "10min": ((256, 340), 18000), "1080p": ((1080, 1920), 250)}
    for name, (size, frames) in cases.items():
        root = folder / name
        if not root.exists():
            _write(video, root / "files" / "class" / "video.mp4", size, frames)
            side = 256 if name == "1080p" else 128
            for options in (
                PackOptions(None, side, codec="h264"),
                PackOptions(None, side, codec="jpeg"),
            ):
                report = pack_source(root / "files", root / str(options.codec), options)
                print(name, options.codec, summarise(report), flush=True)
            continue
        for source, (count, kind, stride) in itertools.product(
            ("files", "h264", "jpeg"), ((8, "uniform", 1), (16, "dense", 4))
        ):
            clip = (1, 224, count, kind, stride)
            with VideoLoader(root / source, *clip, workers=0, normalize=False) as loader:  # type: ignore[arg-type]
                rate = steady_rate(endless(loader), 1, 1)
            print(f"{name} {source} {kind}: {1000 / rate:.1f} ms a clip")


def pans(photos: Path, folder: Path) -> None:
    """Every fifth photo goes to val/, and is in no training clip."""
    rng = Random(0)
    for number, file in enumerate(
        sorted(p for p in photos.rglob("*") if p.suffix.lower() in (".jpg", ".jpeg"))
    ):
        image = Image.open(file)
        image.draft("RGB", (64, 64))
        photo = image.convert("RGB").resize((64, 64))
        for direction in range(4):
            write_pan(photo, direction, folder / ("train" if number % 5 else "val"), number, rng)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=("lengths", "pans"))
    parser.add_argument("source", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    {"lengths": lengths, "pans": pans}[arguments.check](arguments.source, arguments.folder)


if __name__ == "__main__":
    main()
