import os
import random
import struct

import av
import numpy as np
import psutil
import pytest
from video.clips import (
    decode_in_order,
    distance,
    numbered,
    numbers_in,
    read_frames,
    whole_frames,
    write_video,
)

from headrace.pipelines import DataError, VideoLoader
from headrace.pipelines.packing import pack_source
from headrace.pipelines.packs.options import PackOptions
from headrace.pipelines.video import index
from headrace.pipelines.video.opening import open_videos

COUNT = 90
VARIABLE = np.cumsum(np.random.default_rng(0).integers(10, 90, COUNT)).tolist()
B_FRAMES = {"x264-params": "keyint=20:bframes=3:b-adapt=0:scenecut=0"}
OPEN_GROUPS = {"x264-params": "keyint=18:bframes=3:b-adapt=0:scenecut=0:open-gop=1"}
STREAMS = {
    "b_frames.mp4": B_FRAMES,
    "b_frames.mkv": B_FRAMES,
    "b_frames.avi": B_FRAMES,
    "b_frames.ts": B_FRAMES,
    "b_frames.flv": B_FRAMES,
    "open_groups.mp4": OPEN_GROUPS,
    "open_groups.mkv": OPEN_GROUPS,
    "long_group.mp4": {"x264-params": "keyint=1000:scenecut=0"},
    "late_start.mp4": {"stamps": [7000 + 40 * n for n in range(COUNT)], **B_FRAMES},
    "late_start.mkv": {"stamps": [7000 + 40 * n for n in range(COUNT)], **B_FRAMES},
    "variable.mp4": {"stamps": VARIABLE, **B_FRAMES},
    "variable.mkv": {"stamps": VARIABLE, **B_FRAMES},
    "variable.webm": {"codec": "libvpx-vp9", "stamps": VARIABLE, "g": "25", "cpu-used": "8"},
    "fragments.mp4": {"container": {"movflags": "frag_keyframe+empty_moov"}, **B_FRAMES},
    "vp8.webm": {"codec": "libvpx", "g": "25", "auto-alt-ref": "1"},
    "mpeg4.avi": {"codec": "mpeg4", "bf": "2", "g": "20"},
    "mpeg2.mpg": {"codec": "mpeg2video", "bf": "2", "g": "12"},
    "hevc.mp4": {"codec": "libx265", "x265-params": "keyint=20:log-level=none:pools=none"},
}


def only_video(path):
    return open_videos(path, labelled=False).video(0)


def assert_random_access(path, draws=25):
    expected, video, rng = decode_in_order(path), only_video(path), random.Random(0)
    assert video.length == len(expected)
    clips = [rng.choices(range(video.length), k=rng.randint(1, 6)) for _ in range(draws)]
    for numbers in (*clips, [0], [video.length - 1]):
        assert np.array_equal(read_frames(video, numbers), [expected[n] for n in numbers]), numbers
    return expected


@pytest.mark.parametrize("name", STREAMS)
def test_random_access_equals_sequential_decoding(tmp_path, name):
    frames = assert_random_access(write_video(tmp_path / name, COUNT, **STREAMS[name]))
    assert numbers_in(np.moveaxis(frames, -1, 0)) == list(range(COUNT))


def test_frames_that_an_edit_list_hides_are_not_counted(tmp_path):
    stamps = [40 * n - 200 for n in range(50)]
    frames = assert_random_access(write_video(tmp_path / "a.mp4", 50, stamps=stamps, **B_FRAMES))
    assert numbers_in(np.moveaxis(frames, -1, 0)) == list(range(5, 50))


@pytest.mark.parametrize("name", ["test.avi", "test_non_zero_start.mp4", "flipping_a_pancake.mkv"])
def test_random_access_in_real_files(shared_data, name):
    assert_random_access(shared_data / "video" / name, draws=6)


def test_a_wrong_frame_count_is_ignored(tmp_path):
    path = write_video(tmp_path / "a" / "a.avi", 30, "mpeg4")
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, data.index(b"avih") + 24, 431)
    struct.pack_into("<I", data, data.index(b"strh") + 40, 431)
    path.write_bytes(data)
    with av.open(path) as container:
        assert container.streams.video[0].frames == 431
    ((inputs, _),) = whole_frames(tmp_path, frames=30)
    assert numbers_in(inputs[0]) == list(range(30))


def test_each_file_is_indexed_once_for_all_workers(tmp_path, monkeypatch):
    for number in range(4):
        write_video(tmp_path / "videos" / "a" / f"{number}.mp4", 10)
    build, tally = index.build_index, tmp_path / "tally"

    def counted(file):
        with tally.open("a") as opened:
            opened.write(file + "\n")
        return build(file)

    monkeypatch.setattr(index, "build_index", counted)
    with whole_frames(tmp_path / "videos", workers=2, min_frames=1, cache=False) as loader:
        assert sum(len(inputs) for _ in range(3) for inputs, _ in loader) == 12
    assert len(tally.read_text().splitlines()) == 4


def from_files_and_packs(root, scratch):
    yield open_videos(root).video(0)
    for codec in ("h264", "jpeg"):
        pack_source(root, scratch / codec, PackOptions(codec=codec), workers=1)
        yield open_videos(scratch / codec).video(0)


@pytest.mark.parametrize("degrees, mirrored", [(90, False), (180, False), (270, False), (90, True)])
def test_rotated_videos_come_out_upright(tmp_path, degrees, mirrored):
    def prepare(stream):
        stream.set_display_rotation(degrees, hflip=mirrored)

    path = write_video(tmp_path / "videos" / "a" / "a.mp4", 6, prepare=prepare)
    expected = np.rot90(decode_in_order(path)[5], degrees // 90)[:, :: -1 if mirrored else 1]
    for video in from_files_and_packs(tmp_path / "videos", tmp_path):
        assert distance(read_frames(video, [5])[0], expected) < 5


@pytest.mark.parametrize(
    "matrix, full, pixel_format",
    [
        *((matrix, full, "yuv420p") for matrix in ("bt709", "smpte170m") for full in (False, True)),
        ("bt709", False, "yuv420p10le"),
        ("bt709", False, "yuv444p"),
    ],
)
def test_colours_survive(tmp_path, matrix, full, pixel_format):
    colours = np.array([[200, 30, 30], [30, 200, 30], [30, 30, 200], [10] * 3, [245] * 3])
    red, blue = (0.2126, 0.0722) if matrix == "bt709" else (0.299, 0.114)
    luma = colours @ [red, 1 - red - blue, blue]
    u, v = (colours[:, 2] - luma) / (2 - 2 * blue), (colours[:, 0] - luma) / (2 - 2 * red)
    scales, shifts = ([255] * 3, [0, 128, 128]) if full else ([219, 224, 224], [16, 128, 128])
    yuv = (np.stack([luma, u, v], 1) * scales / 255 + shifts).round().astype(np.uint8)
    planes = yuv.T[:, None].repeat(32, 1).repeat(32, 2)
    frame = av.VideoFrame.from_ndarray(planes, format="yuv444p").reformat(format=pixel_format)
    tags = {"x264-params": f"colormatrix={matrix}:fullrange={'on' if full else 'off'}", "crf": "5"}
    write_video(tmp_path / "videos" / "a" / "a.mp4", [frame], pix_fmt=pixel_format, **tags)
    for video in from_files_and_packs(tmp_path / "videos", tmp_path):
        assert np.abs(read_frames(video, [0])[0][16, 16::32] - colours).max() <= 6


def test_odd_sides_keep_their_geometry(tmp_path):
    write_video(tmp_path / "videos" / "a" / "a.mkv", [numbered(5)[:47, :63]], pix_fmt="yuv444p")
    for video in from_files_and_packs(tmp_path / "videos", tmp_path):
        assert distance(read_frames(video, [0])[0], numbered(5)[:47, :63]) < 9


def upright_by_ffmpeg(path):
    """The first frame, turned and converted by FFmpeg's filters."""
    with av.open(path) as container:
        stream = container.streams.best("video")
        frame, graph = next(container.decode(stream)), av.filter.Graph()
        turns = [graph.add("transpose", "cclock") for _ in range(frame.rotation // 90 % 4)]
        ends = graph.add("format", "rgb24"), graph.add("buffersink")
        graph.link_nodes(graph.add_buffer(template=stream), *turns, *ends).configure()
        graph.push(frame)
        return graph.pull().to_ndarray()


def test_every_public_file_from_files_and_packs(shared_data, tmp_path):
    files = sorted((shared_data / "video").iterdir())
    (tmp_path / "list.txt").write_text("".join(f"{file} 0\n" for file in files))
    sources = [open_videos(tmp_path / "list.txt")]
    for codec in ("h264", "jpeg"):
        options = PackOptions(short_side=64, codec=codec)
        pack_source(tmp_path / "list.txt", tmp_path / codec, options)
        sources.append(open_videos(tmp_path / codec))
    for number, file in enumerate(files):
        expected = upright_by_ffmpeg(file)
        assert sources[0].video(number).size == expected.shape[:2]
        for source in sources:
            found = read_frames(source.video(number), [0])[0]
            assert distance(coarse(found), coarse(expected)) < 3, (file, source.path)


def coarse(pixels):
    return av.VideoFrame.from_ndarray(pixels).to_ndarray(width=8, height=8, interpolation="AREA")


def write_audio(path):
    with av.open(path, "w") as container:
        stream = container.add_stream("aac", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        container.mux(stream.encode(frame) + stream.encode())


def cut_short(path, **options):
    os.truncate(path, write_video(path, 200, **options).stat().st_size * 3 // 4)


def write_playlist(path):
    write_video(path.parent / ".other" / "b.mp4", 5).rename(path.with_name("other.txt"))
    path.write_text("ffconcat version 1.0\nfile other.txt\n")


@pytest.mark.parametrize(
    "name, make, cause",
    [
        ("empty.mp4", lambda path: path.touch(), "the file is empty"),
        ("audio.mp4", write_audio, "only audio"),
        ("playlist.mp4", write_playlist, "not a video in a supported format"),
        ("pipe.mp4", os.mkfifo, "it is no file"),
        ("cut.mp4", cut_short, "cut short"),
        ("fast.mp4", lambda p: cut_short(p, container={"movflags": "faststart"}), "cut short"),
        ("cut.mkv", cut_short, "cut short"),
        ("cut.avi", cut_short, "cut short"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name, make, cause):
    root = write_video(tmp_path / "videos" / "a" / "good.mp4", 5).parents[1]
    make(root / "a" / name)
    with pytest.raises(DataError, match=f"{name}: .*{cause}"):
        list(whole_frames(root, workers=1))
    loader = whole_frames(root, skip_bad=True)
    assert sum(len(inputs) for inputs, _ in loader) == len(loader.skipped) == 1
    with pytest.raises(DataError, match=name):
        pack_source(root, tmp_path / "pack", workers=1)


def test_memory_is_flat_over_a_thousand_clips(tmp_path):
    write_video(tmp_path / "a.mp4", 40, **B_FRAMES)
    (tmp_path / "list.txt").write_text("a.mp4 0\n" * 100)
    others = set(psutil.Process().children())
    with VideoLoader(tmp_path / "list.txt", 10, 32, 4, workers=1, device="cpu") as loader:
        usage = []
        for _ in range(11):
            assert len(list(loader)) == 10
            (worker,) = set(psutil.Process().children()) - others
            usage.append((worker.memory_info().rss, worker.num_fds()))
    assert usage[-1][0] - usage[1][0] < 3e6
    assert usage[-1][1] - usage[1][1] <= 1
