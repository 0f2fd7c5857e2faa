"""Small data sets that draw and pack themselves, so that a first run needs no download."""

import fcntl
import tempfile
from collections.abc import Callable
from pathlib import Path
from random import Random

from PIL import Image, ImageDraw

from ..errors import DataError
from ..packs.layout import DATA_FILE
from ..video.pans import DIRECTIONS, write_pan
from .base import cache_folder

SAMPLE_PREFIX = "sample:"
_SHAPES = ("circle", "cross", "square", "triangle")


def sample_pack(name: str) -> Path:
    """The pack of a sample set, made in the user's cache folder when it is first needed."""
    key = name.removeprefix(SAMPLE_PREFIX)
    if key not in _SETS:
        known = ", ".join(SAMPLE_PREFIX + key for key in _SETS)
        raise DataError(f"there is no {name}. The sample sets are {known}")
    cache = cache_folder()
    cache.mkdir(parents=True, exist_ok=True)
    pack = cache / f"{key.replace('/', '-')}.lmdb"
    with (cache / "lock").open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)  # One rank draws; the others wait here.
        if not (pack / DATA_FILE).exists():
            from ..packing import pack_source

            draw, count = _SETS[key]
            try:
                with tempfile.TemporaryDirectory() as directory:
                    draw(Path(directory), count, Random(key))
                    pack_source(directory, pack)
            except OSError as error:
                raise DataError(f"cannot generate {name}: {error}") from None
    return pack


def _draw_shapes(root: Path, count: int, rng: Random) -> None:
    for index in range(count):
        shape = _SHAPES[index % len(_SHAPES)]
        width, height = rng.randint(48, 96), rng.randint(48, 96)
        image = Image.new("RGB", (width, height), _colour(rng, 0, 110))
        radius = min(width, height) * rng.uniform(0.25, 0.4)
        x, y = width * rng.uniform(0.4, 0.6), height * rng.uniform(0.4, 0.6)
        _draw_shape(image, shape, x, y, radius, _colour(rng, 130, 255))
        (root / shape).mkdir(exist_ok=True)
        image.save(root / shape / f"{index:04}.jpg", quality=90)


def _draw_scenes(root: Path, count: int, rng: Random) -> None:
    """Two shapes in each image, and its mask. Colour says nothing of which shape is which."""
    for folder in ("images", "masks"):
        (root / folder).mkdir()
    (root / "classes.txt").write_text("\n".join(("background", *_SHAPES)))
    for index in range(count):
        image, mask = Image.new("RGB", (64, 64), _colour(rng, 0, 110)), Image.new("L", (64, 64))
        for x in (16, 48):
            label = rng.randrange(len(_SHAPES))
            place = (x + rng.uniform(-3, 3), rng.uniform(14, 50), rng.uniform(11, 16))
            _draw_shape(image, _SHAPES[label], *place, _colour(rng, 130, 255))
            _draw_shape(mask, _SHAPES[label], *place, (label + 1,))
        image.save(root / "images" / f"{index:04}.jpg", quality=90)
        mask.save(root / "masks" / f"{index:04}.png")


def _draw_shape(
    image: Image.Image, shape: str, x: float, y: float, radius: float, colour: tuple[int, ...]
) -> None:
    draw = ImageDraw.Draw(image)
    if shape == "circle":
        draw.circle((x, y), radius, fill=colour)
    elif shape == "cross":
        draw.line((x - radius, y, x + radius, y), colour, round(radius / 2))
        draw.line((x, y - radius, x, y + radius), colour, round(radius / 2))
    else:
        draw.regular_polygon((x, y, radius), 4 if shape == "square" else 3, fill=colour)


def _colour(rng: Random, darkest: int, brightest: int) -> tuple[int, ...]:
    return tuple(rng.randint(darkest, brightest) for _ in range(3))


def _draw_pans(root: Path, count: int, rng: Random) -> None:
    for index in range(count):
        image = Image.new("RGB", (64, 64), _colour(rng, 0, 255))
        for shape in _SHAPES * 4:
            place = (rng.uniform(0, 64), rng.uniform(0, 64), rng.uniform(4, 12))
            _draw_shape(image, shape, *place, _colour(rng, 0, 255))
        write_pan(image, index % len(DIRECTIONS), root, index, rng)


_SETS: dict[str, tuple[Callable[[Path, int, Random], None], int]] = {
    "shapes/train": (_draw_shapes, 2000),
    "shapes/val": (_draw_shapes, 400),
    "pans/train": (_draw_pans, 640),
    "pans/val": (_draw_pans, 120),
    "scenes/train": (_draw_scenes, 1000),
    "scenes/val": (_draw_scenes, 200),
}
