"""Metadata files and lists inside a source directory."""

import io
import json
import os

import pyarrow
import pyarrow.parquet
import pytest
from sources.stores import write_files

from headrace.pipelines import DataError
from headrace.pipelines.sources.opening import open_images
from headrace.pipelines.sources.tars import MAX_SIDE_FILE_BYTES

NAMES = ["part0/1.jpg", "part0/2.jpg", "part1/3.jpg"]
ROWS = list(zip(NAMES, ["cat", "dog", "cat"], strict=True))
RECORDS = [{"file_name": name, "label": label, "text": "two\nlines"} for name, label in ROWS]


def format_rows(header, row_format="{},{}\n", rows=ROWS):
    return (header + "".join(row_format.format(*row) for row in rows)).encode()


def format_parquet():
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), file := io.BytesIO())
    return file.getvalue()


def open_source(root, files, names=NAMES, labelled=True):
    write_files(root, [*((f"train/{name}", b"") for name in names), *files.items()])
    source = open_images(root / "train", labelled)
    return source.labels.tolist(), source.classes


@pytest.mark.parametrize(
    "files",
    [
        {"train/metadata.csv": format_rows("file_name,label\n", rows=ROWS[::-1])},
        {"train/Metadata.CSV": format_rows("\ufeffsep=;\r\nClass;File\r\n", "{1};./{0}\r\n;\r\n")},
        {"train/metadata.csv": format_rows("file_name,text,label\n", '{},"a,\n\nb",{}\n')},
        {"train/metadata.jsonl": "\n".join(map(json.dumps, RECORDS)).encode()},
        {"train/metadata.parquet": format_parquet()},
        {"metadata.csv": format_rows("file_name,label\nval/9.jpg,cow\n", "train/{},{}\n")},
        {
            "train/part0/metadata.csv": b"file_name,label\n1.jpg,cat\n2.jpg,dog\n",
            "train/part1/metadata.csv": b"file_name,label\n3.jpg,cat\n",
        },
    ],
)
def test_metadata_overrides_directories(files, tmp_path):
    assert open_source(tmp_path, files) == ([0, 1, 0], ["cat", "dog"])


def test_flat_directory_takes_the_only_other_column(tmp_path):
    files = {"train/metadata.csv": b"file_name,breed\n1.jpg,pug\n2.jpg,boxer\n"}
    assert open_source(tmp_path, files, ["1.jpg", "2.jpg"]) == ([1, 0], ["boxer", "pug"])


@pytest.mark.parametrize(
    "files",
    [
        {"train/metadata.csv": format_rows("file_name,text\n")},
        {"train/metadata.csv": format_rows("file_name,label\n", "{0},{0[4]}\n")},
        {"train/metadata.csv": format_rows("file_name,kind,note\n", "{0},x{0[4]},{1}\n")},
        {"train/labels.txt": format_rows("", "{0} {0[4]}\n")},
        {"train/labels.txt": format_rows("", "data/train/{0} {0[4]}\n")},
        {"train/test.txt": b"1.jpg 0\n2.jpg 1\n"},
        {"train/metadata.csv": b"image,label\n1.jpg,part0\n3.jpg,part1\n9.jpg,part1\n"},
        {"train/metadata.csv": b"image_id,class_id,class_name\n1,0,part0\n3,1,part1\n"},
        {"train/metadata.csv": format_rows("path,label\n", "train/{0},{0:.5}\n")},
        {"train/metadata.csv": format_rows("file_name,author,size\n", "{},{},7\n")},
        {"train/part0/1.jpg.bak": b"\xff\xd8\xff", "train/part0/2.jpg~": b"\xff\xd8\xff"},
        {"train/part0/1.CR2": b"II*\0", "train/part1/folder.ico": b""},
        {"train/classes.txt": b"part0\npart1\n"},
        {"metadata.csv": b"name,label\nunrelated,1\n"},
    ],
)
def test_directories_stay_the_classes_unless_contradicted(files, tmp_path):
    assert open_source(tmp_path, files) == ([0, 0, 1], ["part0", "part1"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metadata.csv", format_rows("file_name,label\n", rows=ROWS[:2]), r"3\.jpg has no label"),
        ("metadata.csv", format_rows("file_name,label\np/4.jpg,cat\n"), r"4\.jpg is listed in"),
        ("metadata.csv", format_rows("file_name,label\npart0/1.jpg,dog\n"), "two labels"),
        ("metadata.csv", format_rows("file_name,breed\n"), "directories or the column 'breed'"),
        ("metadata.csv", format_rows("file_name,label,split\n", "{0},{1},{0[4]}\n"), "splits"),
        ("metadata.csv", b"id,label\n1,cat\n", "no column of file names"),
        ("metadata.jsonl", b"{\n", "line 1: invalid JSON"),
        ("metadata.parquet", b"junk", "cannot read"),
        ("labels.csv", b"1.jpg,cat\n2.jpg,dog\n3.jpg,cat\n", "files in part0/ several labels"),
        ("metadata.csv", format_rows("file,label,split\n", "{0},{0:.5},{0[4]}\n"), "splits"),
        ("labels.csv", format_rows("path,label\n"), "files in part0/ several labels"),
    ],
)
def test_unusable_metadata_is_refused_by_name(name, content, message, tmp_path):
    with pytest.raises(DataError, match=message) as error:
        open_source(tmp_path, {f"train/{name}": content})
    assert name in str(error.value)
    assert open_source(tmp_path, {}, labelled=False) == ([-1] * 3, None)


def test_directories_name_label_numbers_in_any_order(tmp_path):
    files = {"train/metadata.csv": format_rows("file,label\n", rows=zip(NAMES, "110", strict=True))}
    assert open_source(tmp_path, files) == ([1, 1, 0], ["part1", "part0"])


def test_oversized_devkit_directory_is_refused(tmp_path):
    name = "ILSVRC2012_devkit_t12/data/meta.mat"
    write_files(tmp_path, [(name, b"")])
    os.truncate(tmp_path / name, MAX_SIDE_FILE_BYTES + 1)
    with pytest.raises(DataError, match=r"meta\.mat is over"):
        open_source(tmp_path, {}, ["ILSVRC2012_val_00000001.JPEG"])


def test_flat_directory_must_have_every_listed_file(tmp_path):
    with pytest.raises(DataError, match=r"only 1 of the 2 files .* 2\.jpg is missing"):
        open_source(tmp_path, {"train.txt": b"1.jpg cat\n2.jpg dog\n"}, ["1.jpg"])
