"""Color matrices, bit depths and display matrices, against values computed from the standards."""

import av
import numpy as np
import pytest
from video.clips import decode_in_order, read_frames, whole_frames, write_video

from headrace.pipelines import DataError
from headrace.pipelines.packing import pack_source
from headrace.pipelines.video.opening import open_videos

COLORS = np.array([[200, 30, 30], [30, 200, 30], [30, 30, 200], [10] * 3, [245] * 3])


def encode_ycgco(red, green, blue):
    offset = green / 2 - (red + blue) / 4, (red - blue) / 2
    return 16 + 219 * (green / 2 + (red + blue) / 4), *(128 + 219 * each for each in offset)


def encode_constant_luminance(red, green, blue):
    linear = [
        np.where(c < 0.081, c / 4.5, ((c + 0.099) / 1.099) ** (1 / 0.45))
        for c in (red, green, blue)
    ]
    luminance = np.dot([0.2627, 0.678, 0.0593], linear)
    luma = np.where(luminance < 0.018, 4.5 * luminance, 1.099 * luminance**0.45 - 0.099)
    cb = (blue - luma) / np.where(blue <= luma, 1.9404, 1.5816)
    cr = (red - luma) / np.where(red <= luma, 1.7184, 0.9936)
    return 16 + 219 * luma, 128 + 224 * cb, 128 + 224 * cr


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv444p10le"])
@pytest.mark.parametrize(
    "matrix, encode", [("YCgCo", encode_ycgco), ("bt2020c", encode_constant_luminance)]
)
def test_matrices_that_libswscale_lacks(tmp_path, matrix, encode, pixel_format):
    values = np.round(encode(*COLORS.T / 255)).astype(np.uint8)
    planes = values[:, None].repeat(32, 1).repeat(32, 2)
    frame = av.VideoFrame.from_ndarray(planes, format="yuv444p").reformat(format=pixel_format)
    options = {"x264-params": f"colormatrix={matrix}", "crf": "5", "pix_fmt": pixel_format}
    write_video(tmp_path / "videos" / "a" / "a.mp4", [frame], **options)
    pack_source(tmp_path / "videos", tmp_path / "pack", workers=1)
    for source in ("videos", "pack"):
        (pixels,) = read_frames(open_videos(tmp_path / source).video(0), [0])
        assert np.abs(pixels[16, 16::32] - COLORS).max() <= 6


def test_unsupported_matrix_is_named(tmp_path):
    write_video(tmp_path / "a" / "a.mp4", 2, **{"x264-params": "colormatrix=ICtCp"})
    with pytest.raises(DataError, match=r"a\.mp4: its color matrix 14 \(ICtCp\)"):
        list(whole_frames(tmp_path))


@pytest.mark.parametrize(
    "pixel_format, bit_depth",
    [("gray10le", 10), ("gray12le", 12), ("gray16le", 16), ("gbrp10le", 10), ("gbrp16le", 16)],
)
def test_declared_bit_depth_scales_to_8_bits(tmp_path, pixel_format, bit_depth):
    frame = av.VideoFrame(64, 48, pixel_format)
    for plane in frame.planes:
        plane.update(np.full(plane.buffer_size // 2, 200 * (2**bit_depth - 1) // 255, "<u2"))
    write_video(tmp_path / "a" / "a.mkv", [frame], "ffv1", pix_fmt=pixel_format)
    (pixels,) = read_frames(open_videos(tmp_path).video(0), [0])
    assert np.abs(pixels.astype(int) - 200).max() <= 1


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("flipped", [False, True])
def test_every_orientation_is_applied(tmp_path, suffix, degrees, flipped):
    def prepare(stream):
        stream.set_display_rotation(degrees, hflip=flipped)

    path = write_video(tmp_path / "a" / f"a.{suffix}", 12, prepare=prepare, g="4")
    expected = np.rot90(decode_in_order(path)[9], degrees // 90)[:, :: -1 if flipped else 1]
    assert np.array_equal(read_frames(open_videos(tmp_path).video(0), [9])[0], expected)


def test_oblique_rotation_is_refused(tmp_path):
    write_video(tmp_path / "a" / "a.mp4", 2, prepare=lambda stream: stream.set_display_rotation(20))
    with pytest.raises(DataError, match=r"a\.mp4: its display matrix has a rotation of (19|20)"):
        list(whole_frames(tmp_path))
