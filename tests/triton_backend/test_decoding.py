"""The kernels' pixels against Pillow's."""

import os
from pathlib import Path

import numpy as np
import pytest
from drawn import encoded, photo, upright
from PIL import Image
from triton_backend.packs import create_loader, encode_photo, write_pack

from headrace.pipelines.backends.triton import decoder
from headrace.pipelines.crops import LENGTH, RESIZED, START

SCAN_FIXTURES = Path(__file__).parents[1] / "pipelines" / "jpeg_scans"


class UnscaledCrop:
    """A window of at most `size` at a random position, copied to the output's top left corner."""

    def __init__(self):
        self.boxes = []

    def sample_crops(self, source_sizes, size, rng):
        crops = np.zeros((len(source_sizes), 2, 5), np.int64)
        lengths = crops[..., LENGTH] = crops[..., RESIZED] = np.minimum(source_sizes, size)
        for axis in range(2):
            crops[:, axis, START] = rng.integers(source_sizes[:, axis] - lengths[:, axis] + 1)
        self.boxes.append(np.hstack([crops[..., START], lengths]))
        return crops


def assert_equal_to_pillow(files, directory, device, size):
    crop, pack = UnscaledCrop(), write_pack(directory, files)
    loader = create_loader(pack, device, batch_size=len(files), size=size, train=False, crop=crop)
    ((pixels, _, _),) = loader
    assert +loader.decode_counts == {"triton": len(files)}
    outputs = pixels.movedim(1, 3).cpu().numpy()
    for file, output, (top, left, height, width) in zip(files, outputs, crop.boxes[0], strict=True):
        expected = np.asarray(upright(file))[top : top + height, left : left + width]
        assert np.array_equal(output[:height, :width], expected)


@pytest.mark.parametrize("size", [(11, 9), (70, 70)])
def test_every_sampling_and_orientation_equals_pillow(tmp_path, triton_device, size):
    files = [path.read_bytes() for path in sorted(SCAN_FIXTURES.glob("*.jpg"))]
    files += [encode_photo(37, 66, n, n, subsampling=n % 3, optimize=n > 4) for n in range(1, 9)]
    assert_equal_to_pillow(files, tmp_path, triton_device, size)


def test_tiny_and_extreme_images_equal_pillow(tmp_path, triton_device):
    shapes = [(1, 1), (9, 2), (2, 3), (20, 4), (3, 5), (17, 6)]
    files = [encode_photo(*shape, subsampling=n) for shape in shapes for n in (1, 2)]
    checkerboard = Image.fromarray((np.indices((8, 8)).sum(0) % 2 * 255).astype(np.uint8))
    files.append(encoded(checkerboard, quality=100))
    files.append(encoded(photo(8, 8, grain=80), quality=100, subsampling=0))  # 16-bit codes.
    files.append(encoded(photo(16, 16), qtables=[[300] * 63 + [900]]))  # A 16-bit table.
    assert_equal_to_pillow(files, tmp_path, triton_device, 20)


def test_the_gpu_launch_parameters_give_the_same_pixels(tmp_path, triton_device, monkeypatch):
    monkeypatch.setattr(decoder, "choose_block_size", lambda gpu_size, element_count: gpu_size)
    files = [
        encode_photo(70, 88, subsampling=2),
        encode_photo(9, 9),
        encode_photo(40, 30, mode="L"),
    ]
    assert_equal_to_pillow(files, tmp_path, triton_device, 72)


@pytest.mark.skipif(
    "HEADRACE_TEST_PHOTOS" not in os.environ, reason="set HEADRACE_TEST_PHOTOS to a directory"
)
def test_full_size_photos_equal_pillow(tmp_path, triton_device):
    paths = sorted(Path(os.environ["HEADRACE_TEST_PHOTOS"]).rglob("*.[jJ][pP]*[gG]"))[:100]
    assert paths
    assert_equal_to_pillow([path.read_bytes() for path in paths], tmp_path, triton_device, 448)
