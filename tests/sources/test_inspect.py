"""`headrace inspect`, and the contact sheet that training also sends to TensorBoard."""

import io
import os
import pickle
import re
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sources.stores import LAYOUTS, SYNSETS, Item, numbered_records, write_files, write_lmdb
from tensorboardX.proto.event_pb2 import Event

from headrace.engine.config import load_config
from headrace.engine.train import train
from headrace.pipelines.contact_sheet import contact_sheet
from headrace.tools.inspect_data import main

COLOURS = [(200, 30, 30), (30, 200, 30), (30, 30, 200)]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def plain_colours(count):
    files = [io.BytesIO() for _ in COLOURS]
    for file, colour in zip(files, COLOURS, strict=True):
        Image.new("RGB", (40, 30), colour).save(file, "PNG")
    return [Item(f"{n}.png", files[n % 3].getvalue(), n % 3) for n in range(count)]


def assert_labelled_by_colour(sheet, count, size):
    """The sheet is the one of plain samples whose labels are those of their colours."""
    blank = contact_sheet(np.zeros((count, 3, size, size), np.uint8), np.full(count, -1), None)
    corners = np.argwhere(np.diff(np.diff(np.asarray(blank)[..., 0] == 0, axis=0), axis=1))
    tops, lefts = (np.unique(axis)[::2] + 1 for axis in corners.T)
    colours = [sheet.getpixel((int(x), int(y))) for y in tops for x in lefts][:count]
    labels = np.array([COLOURS.index(colour) for colour in colours])
    pixels = np.broadcast_to(np.uint8(colours)[..., None, None], (count, 3, size, size))
    assert set(labels) == {0, 1, 2}
    assert np.array_equal(sheet, contact_sheet(pixels, labels, SYNSETS))
    assert not np.array_equal(sheet, contact_sheet(pixels, (labels + 1) % 3, SYNSETS))


@pytest.mark.parametrize("layout", ["folder", "parquet", "webdataset, gzip"])
def test_report_and_bad_files(layout, items, tmp_path, capsys):
    good = items[:5] + items[6:-1]
    cut, empty = items[5]._replace(file=items[5].file[:-60]), items[-1]._replace(file=b"")
    path = LAYOUTS[layout](tmp_path / "source", [*items[:5], cut, *items[6:-1], empty])
    with pytest.raises(SystemExit, match="2 of 24 samples cannot be read"):
        main([str(path)])
    report = capsys.readouterr().out
    assert "24 samples, 2 bad" in report
    assert "3 classes, of 8 to 8 samples" in report
    assert re.findall(r"cannot read \S*?(\d{6}\.\w+)", report) == [cut.name, empty.name]
    widths = [item.pixels.shape[1] for item in good]
    assert re.search(rf"width +{min(widths)} +\d+ +{max(widths)}\n", report)
    assert Path("contact_sheet.png").exists()


def test_the_sheet_follows_the_recipe(tmp_path):
    path = str(LAYOUTS["folder"](tmp_path / "source", plain_colours(40)))
    main([path, "-c", "quickstart", "data.size=48", "--sheet", "plain.png"])
    assert_labelled_by_colour(Image.open("plain.png"), 32, 48)
    erasing = "data.augment=[{kind: random_erasing}]"
    main([path, "-c", "quickstart", "data.size=48", erasing, "--sheet", "erased.png"])
    assert not np.array_equal(Image.open("erased.png"), Image.open("plain.png"))


def test_no_file_is_replaced_unasked(tmp_path):
    path = str(LAYOUTS["folder"](tmp_path / "source", plain_colours(3)))
    Path("contact_sheet.png").write_bytes(b"mine")
    main([path])
    assert Image.open("contact_sheet_2.png").height > 224
    for sheet, message in (("contact_sheet.png", "exists"), ("source/a.png", "part of the source")):
        with pytest.raises(SystemExit, match=message):
            main([path, "--sheet", sheet])
    assert Path("contact_sheet.png").read_bytes() == b"mine"
    main([path, "--overwrite"])
    assert Image.open("contact_sheet.png").height > 224


def test_unlabelled_sources_and_odd_names(items, tmp_path, capsys, caplog):
    main([str(write_files(tmp_path / "flat", [("a.jpg", items[0].file)]))])
    assert "No labels" in capsys.readouterr().out
    assert "Training would refuse this source" in caplog.text
    names = ["é猫", "a\x1b[2J\nb", "\udcff"]
    main([str(write_files(tmp_path / "odd", [(f"{name}/a.jpg", items[0].file) for name in names]))])
    report = capsys.readouterr().out
    assert all(text in report for text in ("é猫", r"a\x1b[2J\nb", r"\udcff"))


def test_ascii_locale(items, tmp_path):
    rows = "é.jpg,café\nb.jpg,tea\n".encode()
    write_files(tmp_path, [("é.jpg", items[0].file), ("b.jpg", items[1].file), ("a.csv", rows)])
    environment = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "headrace.tools.inspect_data", "a.csv", "--workers", "1"]
    report = subprocess.check_output(command, env=environment, text=True)
    assert "2 samples, 0 bad" in report and r"caf\xe9" in report


def test_videos(items, tmp_path, capsys):
    frames = [items[0].file] * 5
    videos = [(5, *frames, 0), (3, *frames[:3], 1), (5, *frames[:4], frames[0][:-60], 1)]
    path = write_lmdb(tmp_path / "videos", numbered_records(videos, pickle.dumps))
    with pytest.raises(SystemExit, match="1 of 3 samples cannot be read"):
        main([str(path)])
    assert re.search(r"frames +3 +\d +5\n\ncannot read 2 in", capsys.readouterr().out)
    assert Image.open("contact_sheet.png").width == 8 * 224 + 8


def test_a_clip_takes_a_row():
    clips = np.arange(16, dtype=np.uint8).reshape(1, 1, 16, 1, 1) + np.zeros(
        (20, 3, 1, 128, 128), np.uint8
    )
    sheet = contact_sheet(clips, np.eye(20), None)
    assert [sheet.getpixel((64 + 128 * n, 64))[0] for n in range(8)] == [0, 2, 4, 6, 9, 11, 13, 15]
    assert sheet.height // 150 == 8


def test_training_sends_its_first_batch_to_tensorboard(tmp_path):
    path = LAYOUTS["folder"](tmp_path / "source", plain_colours(24))
    settings = [f"data.train={path}", f"data.val={path}", "data.batch_size=12", "data.workers=0"]
    train(load_config("quickstart", [*settings, "train.epochs=2", "run.dir=run", "mix.mixup=1"]))
    [file] = Path("run").glob("events*")
    stream, images = io.BytesIO(file.read_bytes()), []
    while header := stream.read(12):
        event = Event.FromString(stream.read(struct.unpack_from("<Q", header)[0] + 4)[:-4])
        images += [value.image for value in event.summary.value if value.tag == "train/samples"]
    [image] = images
    assert_labelled_by_colour(Image.open(io.BytesIO(image.encoded_image_string)), 12, 32)
