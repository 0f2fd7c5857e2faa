"""Feeds seeded mutations of generated files to the tiler, and of their records to the splicer.

Run with NUMBA_BOUNDSCHECK=1, so that any access out of bounds raises IndexError.
Usage: python fuzz_jpeg.py SEED ROUNDS
"""

import io
import json
import re
import sys
from collections import Counter
from pathlib import Path
from random import Random

import numpy as np
from PIL import Image

from headrace.pipelines.crops import RandomResizedCrop, View
from headrace.pipelines.jpeg.header import read_header
from headrace.pipelines.jpeg.tiler import tile
from headrace.pipelines.packs.image_encoder import ImageEncoder
from headrace.pipelines.packs.images import record_picture
from headrace.pipelines.packs.options import PackOptions
from headrace.pipelines.pictures import open_picture
from headrace.pipelines.render import Renderer
from headrace.pipelines.sampling.rng import RandomStreams

MULTI_SCAN_FILES = sorted(Path(__file__).with_name("jpeg_scans").glob("*.jpg"))


def generate(rng):
    if rng.random() < 0.15:
        return rng.choice(MULTI_SCAN_FILES).read_bytes()
    shape = (rng.randint(1, 70), rng.randint(1, 70), 3)
    pixels = np.random.default_rng(rng.getrandbits(32)).integers(0, 256, shape, np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).convert(rng.choice(["RGB", "RGB", "L"])).save(
        file,
        "JPEG",
        quality=rng.choice([10, 75, 100]),
        subsampling=rng.randrange(3),
        optimize=rng.random() < 0.5,
        progressive=rng.random() < 0.3,
        restart_marker_blocks=rng.choice([0, 0, 3]),
    )
    return file.getvalue()


def mutate(data, rng, header_bytes):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at = rng.randrange(min(rng.choice([header_bytes, len(data)]), len(data)))
        change = rng.randrange(5)
        if change == 0:
            data[at] ^= 1 << rng.randrange(8)
        elif change == 1:
            data[at] = rng.choice([0, 0xFF, rng.randrange(256)])
        elif change == 2:
            data[at:at] = rng.randbytes(rng.randint(1, 9))
        elif change == 3:
            del data[at + 1 : at + rng.randint(2, 40)]
        else:
            data[at:] = b"\xff\xd9"
    return bytes(data)


def mutate_scan_header(data, rng):
    """Change one byte of a scan header: uniform offsets rarely hit those after the first."""
    data = bytearray(data)
    start = rng.choice([match.start() for match in re.finditer(b"\xff\xda", data)])
    data[start + rng.randint(4, data[start + 3] + 1)] = rng.randrange(rng.choice([4, 70, 256]))
    return bytes(data)


def render(picture, seed):
    out = np.empty((9, 23, 3), np.uint8)
    rng = RandomStreams.create(seed, range(1))
    (crop,) = RandomResizedCrop().sample_crops(np.array([picture.upright_size]), (9, 23), rng)
    RENDERER.render(picture, View.from_array(crop), out)
    return out


RENDERER, ENCODER = Renderer("bicubic"), ImageEncoder(PackOptions())
rng, outcomes = Random(int(sys.argv[1])), Counter()
for seed in range(int(sys.argv[2])):
    clean = generate(rng)
    if rng.random() < 0.15:
        file = mutate_scan_header(clean, rng)
    else:
        file = mutate(clean, rng, read_header(clean).scan_offset)
    if header := read_header(file):
        outcome = "tiled" if tile(file, header) else "not tiled"
        outcomes[outcome if header.sequential else f"multi-scan {outcome}"] += 1
    try:
        record, _ = (
            ENCODER.encode(file) if not header or header.height * header.width < 1e6 else (None, 0)
        )
    except ValueError:
        outcomes["file refused"] += 1
    else:
        if record:
            outcomes["file stored"] += 1
            assert record_picture(record).upright_size == open_picture(file).upright_size
    try:
        render(record_picture(mutate(ENCODER.encode(clean)[0], rng, 40)), seed)
        outcomes["record decoded"] += 1
    except ValueError:
        outcomes["record refused"] += 1
print(json.dumps(outcomes))
