"""Clips that pan over a picture. No single frame tells the direction."""

from pathlib import Path
from random import Random

import av
from PIL import Image

DIRECTIONS = (("down", 1, 0), ("left", 0, -1), ("right", 0, 1), ("up", -1, 0))


def write_pan(
    picture: Image.Image,
    direction: int,
    root: Path,
    number: int,
    rng: Random,
    side: int = 40,
    frames: int = 8,
) -> None:
    """Write a clip into its class folder. The picture needs `frames` spare pixels all round."""
    name, down, across = DIRECTIONS[direction]
    speed, slack = rng.uniform(1, 2), min(picture.size) - side
    x, y = rng.uniform(frames, slack - frames), rng.uniform(frames, slack - frames)
    (root / name).mkdir(parents=True, exist_ok=True)
    with av.open(root / name / f"{number:04}.mp4", "w") as container:
        stream = container.add_stream("libx264", 8, {"preset": "veryfast", "crf": "18"})
        stream.width, stream.height, stream.thread_count = side, side, 1
        for frame in range(frames):
            travel = speed * (frame - (frames - 1) / 2)
            left, top = x + across * travel, y + down * travel
            view = picture.resize((side, side), box=(left, top, left + side, top + side))
            planes = av.VideoFrame.from_image(view).reformat(format="yuv420p", threads=1)
            container.mux(stream.encode(planes))
        container.mux(stream.encode())
