import io
import json
import os
import subprocess
import sys
from pathlib import Path
from random import Random

import numpy as np
import pytest
from drawn import encoded, photo, upright
from jpeg_checks import assert_crops_equal_pillow
from PIL import Image

from headrace.pipelines.jpeg.header import read_header
from headrace.pipelines.jpeg.tiler import tile
from headrace.pipelines.packs.image_encoder import ImageEncoder
from headrace.pipelines.packs.images import record_file
from headrace.pipelines.packs.options import PackOptions


@pytest.mark.parametrize("seed", range(8))
def test_any_crop_equals_pillow(seed):
    rng = Random(seed)
    for _ in range(25):
        image = photo(rng.randint(1, 130), rng.randint(1, 130), rng.randrange(1000))
        file = encoded(
            image.convert(rng.choice(["RGB", "RGB", "RGB", "L"])),
            quality=rng.choice([5, 50, 90, 100]),
            subsampling=rng.randrange(3),
            optimize=rng.random() < 0.5,
            restart_marker_blocks=rng.choice([0, 0, 1, 5]),
        )
        assert_crops_equal_pillow(file, rng, crops=12)


def test_real_photos_equal_pillow(shared_data):
    for path in sorted((shared_data / "imagenet" / "images").iterdir())[::10]:
        assert_crops_equal_pillow(path.read_bytes(), Random(path.name), crops=2)


def test_the_largest_dc_steps_survive():
    board = np.kron(np.indices((6, 9)).sum(0) % 2 * 255, np.ones((8, 8))).astype(np.uint8)
    assert_crops_equal_pillow(encoded(Image.fromarray(board), quality=100), Random(0), crops=20)


def test_a_splice_is_small_and_any_decoder_reads_it():
    file = encoded(photo(256, 256), quality=90)
    jpeg, top, left, bottom, right = tile(file, read_header(file)).splice(100, 100, 130, 130)
    assert len(jpeg) < len(file) / 8
    assert Image.open(io.BytesIO(jpeg)).convert("RGB").size == (right - left, bottom - top)


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_stored_image_is_an_ordinary_jpeg(orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    file = encoded(photo(50, 70), exif=exif)
    record, _ = ImageEncoder(PackOptions()).encode(file)
    assert upright(record_file(record)).tobytes() == upright(file).tobytes()


@pytest.mark.parametrize("ending", [b"", b"\xff\xd9"])
def test_a_truncated_file_is_refused(ending):
    file = encoded(photo(100, 100))
    with pytest.raises(ValueError, match=r"truncated|premature"):
        ImageEncoder(PackOptions()).encode(file[:-300] + ending)


def test_mutated_files_and_records_stay_in_bounds(tmp_path):
    checked = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("fuzz_jpeg.py"), "0", "4000"]
    result = subprocess.run(command, env=os.environ | checked, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    outcomes = json.loads(result.stdout)
    assert len(outcomes) == 8 and min(outcomes.values()) > 100


def test_a_file_that_starts_like_the_last_is_still_checked_for_its_end():
    file = encoded(photo(40, 40))
    assert read_header(file) and not read_header(file[:-2])
    assert read_header(encoded(photo(40, 41))).width == 41
