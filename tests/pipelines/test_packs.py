import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import lmdb
import numpy as np
import pytest
from drawn import class_folders, encoded, grey_levels_apart, photo, upright
from PIL import Image

from headrace.pipelines import DataError
from headrace.pipelines.packing import pack_source
from headrace.pipelines.packs import layout
from headrace.pipelines.packs.options import PackOptions
from headrace.pipelines.packs.writer import PackWriter
from headrace.pipelines.sources.opening import open_images

PACK = [sys.executable, "-m", "headrace.tools.pack_lmdb"]


@pytest.fixture
def folder(tmp_path):
    class_folders(tmp_path / "images", 20)
    return tmp_path / "images"


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "pack"


def assert_holds(pack, folder):
    source, files = open_images(pack), sorted(folder.glob("*/*.*"))
    assert [source.name(i) for i in range(len(source))] == [
        str(f.relative_to(folder)) for f in files
    ]
    assert [source.classes[label] for label in source.labels] == [f.parent.name for f in files]
    for index, file in enumerate(files):
        assert upright(source.read(index)).tobytes() == upright(file).tobytes()


def test_a_pack_is_lossless_and_an_ordinary_lmdb(folder, dest):
    # Small enough to lie within a leaf page, and large enough to outgrow the first map.
    photo(8, 8).save(folder / "class0" / "tiny.jpg")
    photo(1200, 1500).save(folder / "class1" / "zebra é.png", compress_level=0)
    report = pack_source(folder, dest)
    assert (report.samples, report.figures["tiled"]) == (22, 21)
    assert_holds(dest, folder)
    source = open_images(dest)
    with (
        lmdb.open(str(dest), readonly=True, lock=False, max_dbs=3) as environment,
        environment.begin(environment.open_db(b"records", create=False)) as transaction,
    ):
        records = [value for _, value in transaction.cursor()]
    assert records == [source.record(index) for index in range(22)]
    assert [path.name for path in dest.iterdir()] == ["data.mdb"]


@pytest.mark.parametrize("version", [1, 2])
def test_every_format_version_opens(version):
    source = open_images(Path(__file__).with_name(f"pack_v{version}"))
    assert (source.classes, source.labels.tolist()) == (["cat", "dog"], [0, 0, 1])
    assert [source.name(i) for i in range(3)] == ["cat/plain.jpg", "cat/turned.jpg", "dog/flat.png"]
    pictures = [np.asarray(upright(source.read(index))).astype(int) for index in range(3)]
    ramp = np.add.outer(np.arange(40) * 3, np.arange(48) * 2)[..., None]
    assert np.abs(pictures[0] - ramp).max() <= 2
    assert np.abs(pictures[1] - np.rot90(ramp, -1)).max() <= 2
    assert (pictures[2] == (1, 2, 3)).all()


@pytest.mark.parametrize("compact", [False, True])
def test_a_copy_made_by_lmdb_reads_the_same(folder, dest, compact):
    pack_source(folder, dest)
    (copy := dest.with_name("copy")).mkdir()
    with lmdb.open(str(dest), readonly=True, lock=False, max_dbs=3) as environment:
        environment.copy(str(copy), compact=compact)
    assert_holds(copy, folder)


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"max_side": 60}, (40, 60)),
        ({"short_side": 50}, (50, 75)),
        ({"max_side": 999, "quality": 95}, (100, 150)),
    ],
)
def test_resizing_is_upright_and_recorded(tmp_path, dest, options, size):
    (tmp_path / "images" / "a").mkdir(parents=True)
    exif = Image.Exif()
    exif[0x112] = 6
    file = encoded(photo(20, 30).resize((150, 100), Image.BICUBIC), exif=exif, quality=95)
    (tmp_path / "images" / "a" / "x.jpg").write_bytes(file)
    pack_source(tmp_path / "images", dest, PackOptions(**options))
    source = open_images(dest)
    assert grey_levels_apart(upright(source.read(0)), upright(file).resize(size)) < 7
    assert source.manifest["options"].items() >= options.items()


def test_each_bad_file_is_named_and_the_rest_is_kept(folder, dest):
    bad = sorted(folder.glob("*/*"))[3:15:6]
    for file in bad:
        file.write_bytes(file.read_bytes()[:-200])
    failed = subprocess.run([*PACK, folder, dest], capture_output=True, text=True)
    assert failed.returncode == 1 and "Traceback" not in failed.stderr
    assert all(str(file) in failed.stderr for file in bad)
    with pytest.raises(DataError, match="unfinished"):
        open_images(dest)

    photo(30, 30).save(bad[0])
    report = pack_source(folder, dest, skip_bad=True)
    assert (
        report.skipped == open_images(dest).manifest["skipped"] == [str(bad[1].relative_to(folder))]
    )
    bad[1].unlink()
    assert_holds(dest, folder)


@pytest.mark.parametrize("change", ["edit", "remove", "options"])
def test_nothing_stale_survives_a_changed_source(folder, dest, change):
    (folder / "class0" / "bad.jpg").touch()
    with pytest.raises(DataError):
        pack_source(folder, dest, PackOptions(max_side=10 if change == "options" else None))
    (folder / "class0" / "bad.jpg").unlink()
    if change == "edit":
        photo(33, 44).save(folder / "class1" / "0001.jpg")
    elif change == "remove":
        (folder / "class1" / "0001.jpg").unlink()
    report = pack_source(folder, dest)
    assert_holds(dest, folder)
    with layout.read_environment(dest / "data.mdb") as environment:
        assert len(layout.record_extents(environment)) == report.samples


def test_a_killed_conversion_is_refused_and_then_finished(tmp_path, dest):
    (folder := tmp_path / "images" / "a").mkdir(parents=True)
    photo(800, 800).save(tmp_path / "large.bmp")
    for index in range(90):
        os.link(tmp_path / "large.bmp", folder / f"{index:03}.bmp")
    process = subprocess.Popen([*PACK, folder.parent, dest, "--workers", "1"])
    partial = dest / layout.PARTIAL_FILE
    while process.poll() is None and not (partial.exists() and partial.stat().st_size > 40e6):
        time.sleep(0.002)
    process.send_signal(signal.SIGSTOP)
    with pytest.raises(DataError, match="another process"):
        PackWriter(dest, overwrite=False)
    process.kill()
    process.wait()
    with pytest.raises(DataError, match="unfinished"):
        open_images(dest)

    again = subprocess.run([*PACK, folder.parent, dest], capture_output=True, text=True)
    assert "Continuing" in again.stderr and again.returncode == 0
    source, expected = open_images(dest), (tmp_path / "large.bmp").read_bytes()
    assert [source.read(index) == expected for index in range(len(source))] == [True] * 90
    assert (dest / "data.mdb").stat().st_size < 1.02 * 90 * len(expected)


def test_nothing_is_overwritten_unasked(folder, dest):
    pack_source(folder, dest)
    reader, before = open_images(dest), (dest / "data.mdb").read_bytes()
    with pytest.raises(DataError, match="--overwrite"):
        pack_source(folder, dest)
    with pytest.raises(DataError, match="not a pack"):
        pack_source(folder, folder.parent, overwrite=True)
    with pytest.raises(DataError, match="inside the source"):
        pack_source(folder, folder / "pack")
    (folder / "class0" / "bad.jpg").touch()
    with pytest.raises(DataError, match=r"bad\.jpg"):
        pack_source(folder, dest, overwrite=True)
    assert (dest / "data.mdb").read_bytes() == before

    first = reader.read(0)
    pack_source(folder, dest, PackOptions(max_side=9), overwrite=True, skip_bad=True)
    assert max(upright(open_images(dest).read(0)).size) == 9
    assert reader.read(0) == first


def test_one_pack_opens_many_times_by_any_spelling(folder, dest):
    pack_source(folder, dest)
    dest.with_name("link").symlink_to(dest)
    sources = [open_images(path) for path in (dest, dest / "data.mdb", dest.with_name("link"))]
    expected = sources.pop().read(3)
    assert [source.read(3) for source in sources] == [expected] * 2


def test_damaged_and_newer_packs_are_refused(folder, dest):
    pack_source(folder, dest)
    shutil.copytree(dest, short := dest.with_name("short"))
    os.truncate(short / "data.mdb", 20000)
    with pytest.raises(DataError, match="cut short"):
        open_images(short)
    (short / "data.mdb").write_bytes(b"not a database" * 1000)
    with pytest.raises(DataError, match="short"):
        open_images(short)

    shutil.copy(Path(__file__).with_name("pack_v1") / "data.mdb", dest)
    with (
        lmdb.open(str(dest), max_dbs=3) as environment,
        environment.begin(environment.open_db(b"tables"), write=True) as transaction,
    ):
        manifest = json.loads(transaction.get(b"manifest")) | {"version": 99}
        transaction.put(b"manifest", json.dumps(manifest).encode())
    with pytest.raises(DataError, match="version 99"):
        open_images(dest)


def test_a_damaged_unfinished_pack_is_named_with_the_remedy(tmp_path):
    (tmp_path / layout.PARTIAL_FILE).write_bytes(bytes(3000))
    for _ in range(2):  # The first attempt must not keep its lock.
        with pytest.raises(DataError, match=r"partial\.mdb.*Delete it to start over"):
            PackWriter(tmp_path, overwrite=False)
