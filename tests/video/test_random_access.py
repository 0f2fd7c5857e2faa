"""Frame i equals frame i of a sequential FFmpeg decode, for any codec, container and options.

HEADRACE_FUZZ_SEEDS=N runs N seeds instead of one.
"""

import io
import os
import random
from fractions import Fraction

import av
import numpy as np
import pytest
from video.clips import decode_in_order, numbered, read_frames, write_video

from headrace.pipelines.video.index import build_index
from headrace.pipelines.video.opening import open_videos

SEEDS = range(int(os.environ.get("HEADRACE_FUZZ_SEEDS", "1")))
FRAME_COUNT = 36
X264_OPTIONS = {
    "closed_gop": "b-pyramid=normal",
    "open_gop": "open-gop=1",
    "intra_refresh": "intra-refresh=1",
    "interlaced": "interlaced=1",
    "slices": "slices=3:repeat-headers=1",
}
X265_OPTIONS = {
    "open_gop": "open-gop=1",
    "leading_pictures": "open-gop=0:radl=2",
    "sub_layers": "temporal-layers=3",
    "intra_refresh": "intra-refresh=1",
}
# The name of a case: its encoder, pixel format, containers and encoder options.
ENCODERS = {
    **{
        f"h264_{name}": ("libx264", "yuv420p", "mp4 mkv avi ts flv", {"x264-params": parameters})
        for name, parameters in X264_OPTIONS.items()
    },
    **{
        f"hevc_{name}": ("libx265", "yuv420p", "mp4 mkv ts", {"x265-params": parameters})
        for name, parameters in X265_OPTIONS.items()
    },
    "h264_10_bit": ("libx264", "yuv422p10le", "mov mkv", {}),
    "h264_lossless": ("libx264", "yuv444p", "mp4 mkv", {"qp": "0"}),
    "vp8": ("libvpx", "yuv420p", "webm avi ogv", {"auto-alt-ref": "1"}),
    "vp9": ("libvpx-vp9", "yuv420p", "webm mp4", {"auto-alt-ref": "1", "cpu-used": "8"}),
    "av1": ("libsvtav1", "yuv420p", "mp4 mkv", {"preset": "12", "svtav1-params": "lp=1"}),
    "mpeg1": ("mpeg1video", "yuv420p", "mpg avi", {}),
    "mpeg2": ("mpeg2video", "yuv420p", "mpg m2ts mkv mov mxf", {}),
    "mpeg4": ("mpeg4", "yuv420p", "avi mp4 mkv ts", {"flags": "+qpel+mv4"}),
    "msmpeg4": ("msmpeg4", "yuv420p", "avi", {}),
    "wmv2": ("wmv2", "yuv420p", "wmv", {}),
    "flv1": ("flv", "yuv420p", "flv", {}),
    "mjpeg": ("mjpeg", "yuvj422p", "avi mov", {}),
    "prores": ("prores", "yuv422p10le", "mov", {}),
    "ffv1": ("ffv1", "gray16le", "mkv avi", {}),
    "qtrle": ("qtrle", "rgb24", "mov", {}),
    "flashsv": ("flashsv", "bgr24", "flv", {}),
    "msvideo1": ("msvideo1", "rgb555le", "avi", {}),
    "raw_bgr": ("rawvideo", "bgr24", "avi", {}),
    "raw_palette": ("rawvideo", "pal8", "avi mov", {}),
    "msrle_palette": ("msrle", "pal8", "avi", {}),
    "zmbv_palette": ("zmbv", "pal8", "avi", {}),
}
B_FRAME_ENCODERS = ("libx264", "libx265", "mpeg1video", "mpeg2video", "mpeg4")


def assert_exact_random_access(path, rng, clip_count=8):
    expected, video = decode_in_order(path), open_videos(path, labelled=False).video(0)
    assert video.length == len(expected)
    numbers = range(video.length)
    clips = [rng.choices(numbers, k=rng.randint(1, 4)) for _ in range(clip_count)]
    for clip in (*clips, [numbers[-1]], numbers):
        assert np.array_equal(read_frames(video, clip), [expected[n] for n in clip]), clip


def make_palette_frame(number, palette_period):
    palette_rng = np.random.default_rng(number // palette_period)
    palette = palette_rng.integers(0, 256, (256, 4), np.uint8)
    return av.VideoFrame.from_ndarray((numbered(number)[..., 0].copy(), palette), format="pal8")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("case", ENCODERS)
def test_random_access_is_exact(tmp_path, case, seed):
    encoder, pixel_format, containers, case_options = ENCODERS[case]
    rng = random.Random(f"{case} {seed}")
    for suffix in rng.sample(containers.split(), min(len(containers.split()), 2)):
        options = {**case_options, "g": str(rng.randint(6, 13))}
        if encoder in B_FRAME_ENCODERS:
            options["bf"] = str(rng.choice([3, 4] if encoder == "libx265" else [0, 2, 3]))
        if encoder == "libx264":
            options |= {"b_strategy": "0", "refs": str(rng.randint(1, 4))}
        if encoder == "libx265":
            options["x265-params"] += ":log-level=none:pools=none:b-adapt=0"
            options["preset"] = "ultrafast"
        if pixel_format == "pal8":
            period = rng.choice([11, FRAME_COUNT])
            frames = [make_palette_frame(number, period) for number in range(FRAME_COUNT)]
        else:
            frames = [numbered(number).repeat(2, 0) for number in range(FRAME_COUNT)]
        path = tmp_path / f"video.{suffix}"
        write_video(path, frames, encoder, pix_fmt=pixel_format, **options)
        assert_exact_random_access(path, rng)


def rewrite_packets(source, destination, edit):
    """Remux `source`, with the list of payloads that `edit` returns and the same timestamps."""
    with av.open(source) as reader, av.open(destination, "w") as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0], True)
        packets = [packet for packet in reader.demux() if packet.size]
        for original, payload in zip(packets, edit(list(map(bytes, packets))), strict=True):
            packet = av.Packet(payload)
            packet.pts, packet.dts, packet.time_base = (
                original.pts,
                original.dts,
                original.time_base,
            )
            packet.stream, packet.is_keyframe = stream, original.is_keyframe
            writer.mux(packet)
    return destination


def test_packed_b_frames(tmp_path):
    def pack_b_frames(payloads):
        """As Xvid does: each B-frame moves one packet earlier, and leaves a placeholder."""
        packed, previous_is_b = [], False
        for payload in payloads:
            is_b = payload[payload.index(b"\0\0\1\xb6") + 4] >> 6 == 2
            payload = payload.replace(b"\0\0\1\xb3", b"\0\0\1\xb2DivX503b1393p\0\0\1\xb3")
            if is_b:
                packed[-1] = payload if previous_is_b else packed[-1] + payload
            packed.append(b"\0\0\1\xb6\x50\x9f" if is_b else payload)
            previous_is_b = is_b
        return packed

    source = write_video(tmp_path / "source.avi", 40, "mpeg4", bf="2", g="12")
    path = rewrite_packets(source, tmp_path / "packed.avi", pack_b_frames)
    assert np.array_equal(decode_in_order(path)[:30], decode_in_order(source)[:30])
    assert_exact_random_access(path, random.Random(0), clip_count=20)


def test_hevc_sub_layer_non_reference_pictures(tmp_path):
    def relabel(payloads):
        """TSA_R becomes TSA_N in sub-layer 1, which only sub-layer 2 refers to."""
        return [p[:4] + b"\4" + p[5:] if p[4:6] == b"\6\2" else p for p in payloads]

    parameters = {"x265-params": "log-level=none:temporal-layers=3:pools=none"}
    source = write_video(tmp_path / "source.mp4", 25, "libx265", **parameters)
    path = rewrite_packets(source, tmp_path / "relabelled.mp4", relabel)
    assert any(packet[4:6] == b"\4\2" for packet in read_payloads(path))
    assert_exact_random_access(path, random.Random(0), clip_count=20)


def read_payloads(path):
    with av.open(path) as container:
        return [bytes(packet) for packet in container.demux()]


def mux_annex_b(data, path, swap_timestamps=False):
    """Copy a raw H.264 stream, which has no timestamps, with timestamps in decoding order."""
    with av.open(io.BytesIO(data), format="h264") as reader, av.open(path, "w") as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0], True)
        for index, packet in enumerate(packet for packet in reader.demux() if packet.size):
            packet.stream, packet.time_base, packet.duration = stream, Fraction(1, 25), 1
            packet.dts = index - 1
            packet.pts = ((index - 1) ^ 1) + 1 if swap_timestamps and index else index
            writer.mux(packet)
    return path


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize("swap_timestamps", [False, True])
def test_timestamps_that_disagree_with_the_display_order(tmp_path, suffix, swap_timestamps):
    source = write_video(tmp_path / "a.h264", 31, g="12", bf="3", b_strategy="0")
    path = mux_annex_b(source.read_bytes(), tmp_path / f"a.{suffix}", swap_timestamps)
    assert_exact_random_access(path, random.Random(0))


def test_parameter_sets_that_change_within_a_file(tmp_path):
    parts = [
        write_video(tmp_path / f"{coder}.h264", 18, g="6", bf="0", coder=coder).read_bytes()
        for coder in ("cabac", "cavlc")
    ]
    # Only the first key frame of the second part keeps its parameter sets.
    header = parts[1][: parts[1].index(b"\0\0\1\6")]
    data = parts[0] + header + parts[1].replace(header, b"")
    assert_exact_random_access(mux_annex_b(data, tmp_path / "a.mp4"), random.Random(0))


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize(
    "parameters", ["bframes=0", "bframes=3", "open-gop=1", "cqm=jvt:cqm4i=" + ",".join("5" * 16)]
)
def test_ordinary_h264_is_indexed_without_a_full_decode(tmp_path, suffix, parameters):
    options = {"x264-params": f"{parameters}:keyint=10:scenecut=0:b-adapt=0"}
    index = build_index(str(write_video(tmp_path / f"a.{suffix}", 30, **options)))
    assert index.checksums is None and index.skip_nonreference and len(index.keys) == 3
