from collections import Counter
from itertools import combinations
from random import Random

import av
import numpy as np
import pytest
import torch
from drawn import sample_view
from PIL import Image
from video.clips import (
    SIZE,
    decode_in_order,
    distance,
    numbered,
    numbers_in,
    read_frames,
    whole_frames,
    write_frames,
    write_video,
)

from headrace.pipelines import DataError, MultiScaleCrop, ShortSideJitter, VideoLoader
from headrace.pipelines.packing import pack_source, summarise
from headrace.pipelines.packs.options import PackOptions
from headrace.pipelines.packs.reader import Pack
from headrace.pipelines.pictures import JpegPicture
from headrace.pipelines.sampling.rng import RandomStreams
from headrace.pipelines.video.decoding import Clip
from headrace.pipelines.video.encoding import psnr
from headrace.pipelines.video.opening import open_videos
from headrace.pipelines.video.sampling import Sampling

LENGTHS = {"left/a": 80, "left/b": 1, "right/c": 3, "right/d": 41}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    for name, length in LENGTHS.items():
        write_video(root / "files" / f"{name}.mp4", length)
        write_video(root / "vp9" / f"{name}.webm", length, "libvpx-vp9", g="16", crf="10")
        write_frames(root / "frames" / name, length)
    rows = (f"{name};1;{length};{name.split('/')[0]}\n" for name, length in LENGTHS.items())
    (root / "frames.txt").write_text("".join(rows))
    pack_source(root / "files", root / "h264", workers=1)
    pack_source(root / "files", root / "jpeg", PackOptions(codec="jpeg"), workers=1)
    pack_source(root / "frames.txt", root / "lossless", workers=1)
    return root


@pytest.mark.parametrize("name", ["files", "frames.txt", "h264", "jpeg", "lossless"])
def test_every_source_gives_the_planned_frames(sources, name):
    ((inputs, targets),) = whole_frames(sources / name, frames=4)
    assert inputs.shape == (4, 3, 4, *SIZE) and targets.tolist() == [0, 0, 1, 1]
    uniform = [[10, 30, 50, 70], [0, 0, 0, 0], [0, 1, 1, 2], [5, 15, 25, 35]]
    assert [numbers_in(clip) for clip in inputs] == uniform

    loader = whole_frames(sources / name, frames=4, sampling="dense", stride=2, clips=2)
    dense = [numbers_in(clip) for inputs, _ in loader for clip in inputs]
    assert dense[:2] == [[0, 2, 4, 6], [72, 74, 76, 78]] and dense[4] == [0, 2, 1, 0]


def test_training_clips_do_not_depend_on_the_workers_or_the_storage(sources):
    def epoch(name, workers):
        with VideoLoader(sources / name, 2, 32, workers=workers, normalize=False) as loader:
            return torch.cat([inputs.cpu() for inputs, _ in loader])

    assert torch.equal(epoch("files", 0), epoch("files", 2))
    assert torch.equal(epoch("frames.txt", 0), epoch("lossless", 2))
    assert distance(epoch("files", 0), epoch("h264", 1)) < 3


def test_sampling_properties():
    rng, streams = Random(0), RandomStreams.create(0, range(300))

    def sample(rule, count, clip=None):
        clips = None if clip is None else np.full(300, clip)
        return rule.sample_starts(np.full(300, count), clips, streams)

    for _ in range(300):
        count, groups, per_group = rng.randint(1, 70), rng.randint(1, 8), rng.randint(1, 3)
        rule = Sampling("uniform", groups * per_group, frames_per_group=per_group, clips=3)
        for clip in (None, 0, 1, 2):
            starts = sample(rule, count, clip)[0].tolist()
            assert starts == sorted(starts) and 0 <= starts[0] <= starts[-1] < count
            assert len(starts) == rule.frames and len(set(starts)) == min(rule.frames, count)
    for rule in (Sampling("uniform", 4), Sampling("dense", 4, stride=3)):
        assert set(sample(rule, 23).flat) == set(range(23))
    # One group of 5 slots: each of the 10 sorted triples occurs.
    triples = {tuple(row) for row in sample(Sampling("uniform", 3, frames_per_group=3), 5).tolist()}
    assert triples == set(combinations(range(5), 3))
    starts = sample(Sampling("uniform", 6, frames_per_group=2), 30)[0]
    assert np.diff(np.reshape(starts, (3, 2)), axis=0).tolist() == [[10, 10]] * 2


@pytest.mark.parametrize("packed", [False, True])
def test_sampling_by_time(tmp_path, packed):
    root = tmp_path / "videos"
    write_video(root / "a" / "24.mp4", 48, rate=24)
    write_video(root / "a" / "60.mp4", 120, rate=60)
    stamps = [*range(500, 1000, 50), *range(1000, 2500, 125)]
    write_video(root / "a" / "variable.mkv", len(stamps), stamps=stamps)
    if packed:
        pack_source(root, root := tmp_path / "pack", workers=1)
    ((inputs, _),) = whole_frames(root, frames=4, sampling="dense", fps=4)
    assert [numbers_in(c) for c in inputs] == [[0, 6, 12, 18], [0, 15, 30, 45], [0, 5, 10, 12]]


def test_views_are_the_documented_crops_each_once_over_ranks(sources):
    options = {"size": 48, "frames": 2, "clips": 2, "crops": 3, "return_index": True}
    inputs, _, indices = next(iter(whole_frames(sources / "files", **options)))
    assert indices.tolist() == [0] * 6 + [1] * 2
    frames = decode_in_order(sources / "files" / "left" / "a.mp4")
    expected = [frames[n][:, x : x + 48] for n in (20, 21) for x in (8, 0, 16)]
    assert np.array_equal(inputs[:6, :, 0].permute(0, 2, 3, 1), expected)

    ranks = [whole_frames(sources / "h264", rank=r, world_size=5, **options) for r in range(5)]
    seen = Counter(i for loader in ranks for *_, indices in loader for i in indices.tolist())
    assert seen == dict.fromkeys(range(4), 6)
    inputs, _ = next(iter(whole_frames(sources / "files", size=48, crops=10, batch_size=10)))
    assert torch.equal(inputs[5:], inputs[:5].flip(-1))


@pytest.mark.parametrize("name", ["files", "frames.txt", "h264", "jpeg"])
def test_crops_share_one_decoding_and_keep_their_pixels(sources, name, monkeypatch):
    options = {"frames": 3, "clips": 2, "batch_size": 24, "cache": False}
    ((whole, _),) = whole_frames(sources / name, **options)
    expected = torch.stack([whole[..., x : x + 48] for x in (8, 0, 16)], 1).flatten(0, 1)

    decodings = []
    for owner, method in ((Clip, "_decode"), (JpegPicture, "decode")):
        decode = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *a, f=decode: decodings.append(1) or f(*a))
    list(whole_frames(sources / name, **options))
    for_one_crop = len(decodings)
    ((inputs, _),) = whole_frames(sources / name, size=48, crops=3, **options)
    assert torch.equal(inputs, expected)
    assert 0 < len(decodings) - for_one_crop <= for_one_crop


def test_the_crops_of_the_literature():
    views = [sample_view(MultiScaleCrop(), (256, 340), (224, 224), seed) for seed in range(3000)]
    shapes = {(rows.length, columns.length) for rows, columns in views}
    assert len(shapes) == 10 and {height for height, _ in shapes} == {256, 224, 192, 168}
    assert len({view for view in views if view.rows.length == view.columns.length == 192}) == 13
    views = [sample_view(ShortSideJitter(), (240, 320), (224, 224), seed) for seed in range(3000)]
    assert {rows.resized for rows, _ in views} == set(range(256, 321))
    assert all(0 <= axis.offset <= axis.resized - 224 for view in views for axis in view)


def test_a_flip_covers_the_clip_and_swaps_paired_labels(sources):
    options = {"train": True, "flip": True, "flip_pairs": [("left", "1")], "return_index": True}
    loader, seen = whole_frames(sources / "h264", min_frames=41, frames=1, **options), set()
    assert (loader.too_short, loader.samples) == (2, 2)
    for inputs, targets, indices in (batch for _ in range(12) for batch in loader):
        for clip, target, index in zip(inputs, targets.tolist(), indices.tolist(), strict=True):
            mirrored = distance(clip[:, 0].permute(1, 2, 0), numbered(*numbers_in(clip))) > 15
            assert target == (index // 2) ^ mirrored
            seen.add((index, mirrored))
    assert seen == {(0, False), (0, True), (3, False), (3, True)}


@pytest.mark.parametrize("name", ["{axis}_{:05d}.jpg", "{:05d}_{axis}.jpg", "flow_{axis}_{}.png"])
def test_flow_stacks_five_pairs_and_a_flip_inverts_x(tmp_path, name):
    write_frames(tmp_path / "v", 13, "img_{:05d}.jpg")
    for number in range(1, 13):
        for axis, level in (("x", 10 * number), ("y", 130 + 10 * number)):
            Image.new("L", SIZE[::-1], level).save(tmp_path / "v" / name.format(number, axis=axis))
    (tmp_path / "list.txt").write_text("v 1 13 0")
    pack_source(tmp_path / "list.txt", tmp_path / "pack", PackOptions(modality="flow"), workers=1)
    expected = np.array([[10 * n + y for n in range(s, s + 5) for y in (0, 130)] for s in (3, 7)])
    for source in ("list.txt", "pack"):
        options = {"modality": "flow", "frames": 2, "crops": 10, "batch_size": 10}
        ((inputs, _),) = whole_frames(tmp_path / source, **options)
        assert inputs.shape == (10, 10, 2, *SIZE)
        assert np.array_equal(inputs[0, :, :, 9, 9].T, expected)
        assert np.array_equal(inputs[5, :, :, 9, 9].T, abs(np.array([255, 0] * 5) - expected))
    with pytest.raises(DataError, match="holds flow"):
        VideoLoader(tmp_path / "pack")


@pytest.mark.parametrize(
    "text",
    [
        "my v 1 6 3\nw 1 4 0\n",
        "\ufeffpath;first;last;label\r\n\r\nmy v;1;6;3;\r\nw; 1; 4; 0\r\n",
        'Training set\n"my v",1,6,3.0\n"w",1,4,0.0',
        "0\t1\t2\t3\nmy v\t1\t6\t3\nw\t1\t4\t0",
        "my v 6 3\nw 4 0\n",
    ],
)
@pytest.mark.parametrize("name", ["{:05d}.jpg", "image_{:06d}.jpg", "{}.png"])
def test_lists_of_frame_folders(tmp_path, text, name):
    write_frames(tmp_path / "my v", 6, name)
    write_frames(tmp_path / "w", 4, name)
    (tmp_path / "list.txt").write_text(text)
    ((inputs, targets),) = whole_frames(tmp_path / "list.txt", frames=2)
    assert [numbers_in(clip) for clip in inputs] == [[1, 4], [1, 3]] and targets.tolist() == [3, 0]


def test_a_range_may_start_late_and_a_missing_frame_is_named(tmp_path):
    write_frames(tmp_path / "v7", 20, "v7-{:03d}.jpg")
    (tmp_path / "list.txt").write_text("v7 11 20 0\nv7 11 30 0\n")
    batches = iter(whole_frames(tmp_path / "list.txt", frames=10, batch_size=1))
    assert numbers_in(next(batches)[0][0]) == list(range(10, 20))
    with pytest.raises(DataError, match=r"v7-0\d\d.jpg: No such file"):
        next(batches)


@pytest.mark.parametrize(
    "text",
    [
        "a.mp4 2\nb.mp4 0 3\n",
        'path,labels\na.mp4,2\nb.mp4,"[0, 3]"\n',
        "a.mp4;1;300;2\nb.mp4;1;300;0;3\n",
        "a 1 2 2\nb 1 2 0 3\n",
    ],
)
def test_several_labels(tmp_path, text):
    for name in "ab":
        write_video(tmp_path / f"{name}.mp4", 2)
        write_frames(tmp_path / name, 2)
    (tmp_path / "list.txt").write_text(text)
    pack_source(tmp_path / "list.txt", tmp_path / "pack", workers=1)
    for source in ("list.txt", "pack"):
        ((_, targets),) = whole_frames(tmp_path / source)
        assert targets.tolist() == [[0, 0, 1, 0], [1, 0, 0, 1]]
    with pytest.raises(DataError, match="label 3 is out of range"):
        whole_frames(tmp_path / "list.txt", num_classes=3)


@pytest.mark.parametrize(
    "text, cause",
    [
        ("a.mp4 100 200 5\n", "line 1: a range of frames"),
        ("a 1 9 0\nb 9 1 0\n", "line 2: frames 9 to 1"),
        ("a 1 9 0\nb 1 9\n", "line 2: it has no label"),
        ("a 1 9\nb 5 9\n", "line 1: it has no label"),
        ("a 1 9 0\nb\n", "line 2: expected a folder"),
    ],
)
def test_a_doubtful_list_is_refused(tmp_path, text, cause):
    (tmp_path / "list.txt").write_text(text)
    with pytest.raises(DataError, match=cause):
        open_videos(tmp_path / "list.txt")


@pytest.mark.parametrize(
    "name, options, cause",
    [
        ("files", {"stride": 2}, "stride must be 1"),
        ("files", {"frames_per_group": 3}, "a divisor"),
        ("files", {"clips": 2}, "evaluation only"),
        ("files", {"flip_pairs": [("left", "up")]}, "flip_pairs"),
        ("files", {"min_frames": 81}, "no video"),
        ("lossless", {"fps": 10}, "have no times"),
    ],
)
def test_settings_that_cannot_be_honoured(sources, name, options, cause):
    with pytest.raises(DataError, match=cause):
        VideoLoader(sources / name, **options)


def test_a_pack_reports_its_true_loss(sources, tmp_path):
    report = pack_source(sources / "files", tmp_path / "pack", PackOptions(crf=30))
    errors = []
    for index, (name, length) in enumerate(LENGTHS.items()):
        stored = open_videos(tmp_path / "pack").video(index).pictures(range(length))
        with av.open(sources / "files" / f"{name}.mp4") as container:
            for frame, picture in zip(container.decode(video=0), stored, strict=True):
                errors.append((frame.to_ndarray().astype(float) - picture.frame.to_ndarray()) ** 2)
    assert psnr(report.figures) == pytest.approx(10 * np.log10(255**2 / np.mean(errors)))
    assert "125 frames, re-encoded at a PSNR of" in summarise(report)
    assert [path.name for path in (tmp_path / "pack").iterdir()] == ["data.mdb"]


def test_a_clip_reads_only_its_groups(sources, monkeypatch):
    video, parts, read = open_videos(sources / "h264").video(0), [], Pack.record
    monkeypatch.setattr(Pack, "record", lambda *args: parts.append(args[2]) or read(*args))
    read_frames(video, [3, 5, 77])
    assert sorted(parts) == [0, 2 + 0, 2 + 9]  # Groups follow the size and the times.


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["frames.txt", "jpeg", "vp9", "h264"])
def test_dali_agrees_with_the_cpu_backend(sources, tmp_path, name, device):
    pytest.importorskip("nvidia.dali")
    source = sources / name
    if name == "h264":
        large = [numbered(n).repeat(4, 0).repeat(4, 1) for n in range(40)]  # NVDEC needs the size.
        write_video(tmp_path / "videos" / "a" / "a.mp4", large)
        pack_source(tmp_path / "videos", source := tmp_path / "pack")
        if device == "cpu":
            with pytest.raises(DataError, match="is h264, and on cpu it reads vp9"):
                VideoLoader(source, backend="dali", device=device)
            return

    def epochs(backend):
        options = {"backend": backend, "device": device, "workers": 1, "normalize": False}
        with VideoLoader(source, 3, 40, 4, "dense", 3, **options) as loader:
            return torch.cat([inputs.cpu() for _ in range(3) for inputs, _ in loader])

    found, expected = (epochs(backend).movedim(1, -1).float() for backend in ("dali", "cpu"))
    luma = torch.tensor([0.299, 0.587, 0.114])
    assert max(map(distance, found @ luma, expected @ luma)) < 2
    assert max(map(distance, found, expected)) < 5  # The decoders upsample chroma differently.


def test_dali_mixes_its_own_clips_with_those_that_workers_render(tmp_path):
    pytest.importorskip("nvidia.dali")
    write_video(tmp_path / "a" / "a.webm", 40, "libvpx-vp9", g="16")
    write_video(tmp_path / "a" / "b.mp4", 20)
    assert open_videos(tmp_path).video(0).excerpt({20, 30}, 1 << 20)[1] == list(range(16, 31))
    ((inputs, _),) = whole_frames(tmp_path, frames=2, backend="dali")
    assert [numbers_in(clip) for clip in inputs] == [[10, 30], [5, 15]]


@pytest.mark.parametrize("name", ["files", "h264"])
def test_an_h264_excerpt_decodes_to_the_planned_frames(sources, tmp_path, name):
    video, wanted = open_videos(sources / name).video(0), [9, 14, 42, 79]
    file, numbers = video.excerpt(set(wanted), 1 << 20)
    (tmp_path / "excerpt.mp4").write_bytes(file)
    frames = decode_in_order(tmp_path / "excerpt.mp4")
    assert len(frames) == len(numbers)
    assert np.array_equal([frames[numbers.index(n)] for n in wanted], read_frames(video, wanted))
