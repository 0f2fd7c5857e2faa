"""Video lists and directories: each annotation is applied or refused, and changes are detected.

HEADRACE_FUZZ_SEEDS=N runs the property tests with N seeds instead of one.
"""

import os
import random
import shutil
import time
from contextlib import suppress

import pytest
from PIL import Image
from video.clips import numbered, numbers_in, whole_frames, write_frames, write_video

from headrace.pipelines import DataError
from headrace.pipelines.packing import pack_source
from headrace.pipelines.video.lists import read_directory_list, read_file_list
from headrace.pipelines.video.opening import holds_videos, open_videos

SEEDS = range(int(os.environ.get("HEADRACE_FUZZ_SEEDS", "1")))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    directory = tmp_path_factory.mktemp("videos")
    write_video(directory / "a.mp4", 40, g="8")
    write_frames(directory / "a", 40)
    return directory


def read_clips(source, **options):
    ((inputs, targets),) = whole_frames(source, **{"frames": 4} | options)
    return [numbers_in(clip) for clip in inputs], targets.tolist()


@pytest.mark.parametrize("name", ["a.mp4", "a"])
@pytest.mark.parametrize(
    "template, expected",
    [
        ("path,start,end,label\n{},11,14,2", [10, 11, 12, 13]),
        ("path,start,num_frames,label\n{},11,4,2", [10, 11, 12, 13]),
        ("label;stop_frame;start_frame;video\n2;14;11;{}", [10, 11, 12, 13]),
        ("path first last label split\n{} 11 14 2 train", [10, 11, 12, 13]),
        ("path,start_idx,end_idx,label\n{},11,14,2", [10, 11, 12, 13]),
        ("path count label\n{} 4 2", [0, 1, 2, 3]),
        ("path,label,total_frames\n{},2,4", [0, 1, 2, 3]),
        ("{} 1 4 2", [0, 1, 2, 3]),
    ],
)
def test_frame_range_is_applied(root, name, template, expected):
    (root / "list.csv").write_text(template.format(name))
    assert holds_videos(root / "list.csv")
    assert read_clips(root / "list.csv") == ([expected], [2])


def test_segments_of_one_file_are_separate_samples(root, tmp_path):
    (root / "list.csv").write_text("path,start,end,label\na.mp4,0,3,sit\na.mp4,30,33,run\n")
    pack_source(root / "list.csv", tmp_path / "pack", workers=1)
    for source in (root / "list.csv", tmp_path / "pack"):
        expected = [[0, 1, 2, 3], [30, 31, 32, 33]]
        assert read_clips(source, sampling="dense", fps=25) == (expected, [1, 0])


@pytest.mark.parametrize(
    "text, cause",
    [
        ("path,start_time,end_time,label\na.mp4,0,1,2", "column 'start_time'"),
        ("path,offset,label\na,5,2", "column 'offset'"),
        ("path,start,end,label\na.mp4,0.5,1.5,2", "line 2: '0.5' is not a frame number"),
        ("path,start,end,label\na.mp4,30,50,2", "ends after the file's 40 frames"),
        ("path,start,label\na,5,2", "no last frame"),
        ("path,start,end,label,split\na,1,9,2,train\na,1,9,2,test", "mixes splits"),
        ("path,start,end,label,label2\na,1,9,2,3", "second label"),
        ("a.mp4 40 2", "40 could be a label or the file's frame count"),
        ("a,1,9,run,train", "expected one label"),
        ("a 1 9 run train", "expected one label"),
        ("a.avi 1 \nb.avi 2 \nc.avi 0 \n", "HMDB51"),
    ],
)
def test_unsupported_annotation_is_named(root, text, cause):
    (root / "list.csv").write_text(text)
    with pytest.raises(DataError, match=cause):
        read_clips(root / "list.csv")


@pytest.mark.parametrize(
    "text",
    [
        "num,path,label\n1,a.mp4,2",
        "path,length,label\na.mp4,1.6,2",
        "path,label,count\na.mp4,2,3",
        "List of video clips to train on\na.mp4 2",
    ],
)
def test_other_columns_and_titles_select_no_frames(root, text):
    (root / "list.csv").write_text(text)
    (_, labels, _), ranges = read_file_list(root / "list.csv", True)
    assert labels.tolist() == [2] and ranges is None


@pytest.mark.parametrize(
    "text, labels, classes",
    [
        ("path start end label\nb c 1 8 push up\na 1 8 a train", [1, 0], ["a train", "push up"]),
        ("x/b c 1 8 push up\na 1 8 a train", [1, 0], ["a train", "push up"]),
        ("path,first,last,label1,label2\nb c,1,8,3,4\na,1,8,5,", [[3, 4], [5, -1]], None),
    ],
)
def test_directory_list_with_spaces_or_label_columns(root, text, labels, classes):
    (root / "list.txt").write_text(text)
    listing, ranges = read_directory_list(root / "list.txt", True)
    assert listing[0][0].endswith("b c") and ranges.tolist() == [[1, 8]] * 2
    assert (listing[1].tolist(), listing[2]) == (labels, classes)


def test_sidecars_of_videos_are_ignored(tmp_path):
    images = ["folder.jpg", "1_thumb.jpg", *(f"1/{index}.jpg" for index in range(9))]
    for name in ("1.mp4", "1.mp4.part", "1.m4a", *images):
        (file := tmp_path / "a" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(b"\0\0\0\x18ftypdash")
    assert holds_videos(tmp_path)
    assert list(open_videos(tmp_path).names) == ["a/1.mp4"]


def test_oversized_label_table_is_refused_before_parsing(root):
    (root / "list.txt").write_text(("a.mp4" + " 1" * 49_000 + "\n") * 11 + "b.mp4 1\n" * 3000)
    with pytest.raises(DataError, match="at least 48,998 labels"):
        read_file_list(root / "list.txt", True)


def test_count_list_with_a_single_frame_video(root):
    (root / "list.txt").write_text("a 30 0\na 1 3\na 40 1\n")
    assert read_clips(root / "list.txt", min_frames=3)[1] == [0, 1]


def test_kinetics_csv(tmp_path):
    for name in ("-abc_000059_000069", "xyz_000000_000010"):
        write_video(tmp_path / "train" / f"{name}.mp4", 4)
    (tmp_path / "train.csv").write_text(
        "label,youtube_id,time_start,time_end,split,is_cc\n"
        'zumba,-abc,59,69,train,0\n"air drumming",xyz,0,10,train,1\n'
    )
    assert read_clips(tmp_path / "train.csv") == ([[0, 1, 2, 3]] * 2, [1, 0])


def test_class_directories_drop_no_media_and_survive_link_cycles(tmp_path):
    source = tmp_path / "train"
    write_video(source / "a" / "1.m2ts", 4)
    write_video(source / "b" / "1.mp4", 4).rename(source / "b" / "1.insv")
    (source / "a" / "cycle").symlink_to(source)
    assert holds_videos(source) and read_clips(source)[1] == [0, 1]
    for number in range(5):
        Image.fromarray(numbered(0)).save(source / "a" / f"photo{number}.jpg")
    with pytest.raises(DataError, match=r"1\.m2ts"):
        pack_source(source, tmp_path / "pack", workers=1)


@pytest.mark.parametrize("name", ["a.mp4", "a"])
@pytest.mark.parametrize("workers", [0, 1])
def test_replaced_video_is_an_error_despite_skip_bad(root, tmp_path, name, workers):
    shutil.copytree(root, tmp_path, dirs_exist_ok=True)
    (tmp_path / "list.txt").write_text(f"{name} 1 40 0")
    with whole_frames(tmp_path / "list.txt", workers=workers, cache=False, skip_bad=True) as loader:
        list(loader)
        write_video(tmp_path / "a.mp4", 50)
        write_frames(tmp_path / "a", 50)
        with pytest.raises(DataError, match=f"{name} was replaced"):
            for _ in range(20):  # Workers have prefetched some epochs.
                list(loader)


@pytest.mark.parametrize("seed", SEEDS)
def test_generated_lists_parse_to_their_rows(tmp_path, seed):
    rng, path = random.Random(seed), tmp_path / "list.txt"
    for _ in range(200):
        suffix, delimiter = rng.choice(["", ".mp4"]), rng.choice(" \t,;|")
        has_header = bool(suffix) or rng.random() < 0.5
        names = [f"{rng.choice(['', 'dir/', 'é/'])}v{n}{suffix}" for n in range(rng.randint(1, 5))]
        ranges = [[first := rng.randint(1, 99), first + rng.randint(0, 99)] for _ in names]
        labels = [rng.randrange(20) for _ in names]
        table = [[n, *r, label] for n, r, label in zip(names, ranges, labels, strict=True)]
        order = range(4)
        if has_header:
            table, order = [["path", "start", "end", "label"], *table], rng.sample(order, 4)
        lines = (delimiter.join(str(row[column]) for column in order) for row in table)
        path.write_text(rng.choice(["", "\ufeff"]) + rng.choice(["\n", "\r\n"]).join(lines))
        listing, parsed = (read_file_list if suffix else read_directory_list)(path, True)
        assert (listing[0], listing[1].tolist()) == (names, labels)
        assert (parsed + bool(suffix)).tolist() == ranges


@pytest.mark.parametrize("seed", SEEDS)
def test_random_text_raises_only_data_errors(root, seed):
    rng, path = random.Random(seed), root / "fuzz.txt"
    words = "a a.mp4 0 1 7 -1 2.0 0.5 path start end frames label labels split train youtube_id"
    tokens = [*words.split(), "time_start", "time_end", "9" * 5000, "", "²", *"\"'[]/\\\0é"]
    for _ in range(400):
        delimiter = rng.choice([" ", "\t", ",", ";", "|", ", "])
        rows = [rng.choices(tokens, k=rng.randint(1, 5)) for _ in range(rng.randint(0, 3))]
        if rng.random() < 0.6:
            rows = [[rng.choice(["a", "a.mp4"]), *row] for row in rows]
        if rng.random() < 0.5:
            rows.insert(0, ["path", *rng.sample(tokens[8:19], rng.randint(1, 4))])
        path.write_text("\n".join(map(delimiter.join, rows)))
        holds_videos(path)
        with suppress(DataError):
            source = open_videos(path, labelled=rng.random() < 0.5)
            assert len(source.labels) == len(source.names) > 0


@pytest.mark.parametrize(
    "text",
    [
        "a" + " 1" * 49_000 + " /",
        " " * 99_000 + "a",
        "a" + "'" * 99_000,
        "a.mp4 " * 16_000 + "\tx\ty",
        "a.mp4" + " 1" * 49_000 + "\n" + "b.mp4 1\n" * 3000,
    ],
    ids=["numbers", "spaces", "quotes", "suffixes", "label_entries"],
)
def test_oversized_rows_are_refused_quickly(tmp_path, text):
    (tmp_path / "list.txt").write_text(text)
    start = time.process_time()
    with pytest.raises(DataError, match=r"list\.txt"):
        open_videos(tmp_path / "list.txt")
    assert time.process_time() - start < 2
