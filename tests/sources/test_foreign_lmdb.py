"""Other programs' LMDBs. fixtures/write.py wrote the stores of old serialisers."""

import os
import pickle
import random

import lmdb
import msgpack
import numpy as np
import pytest
from sources import stores
from sources.fixtures.write import image_file, ramp
from sources.stores import assert_holds, datum, fixture_entries, pixels_of, write_lmdb

from headrace.pipelines import CenterCrop, DataError, VideoLoader
from headrace.pipelines.packing import pack_source
from headrace.pipelines.sources import plain_pickle
from headrace.pipelines.sources.opening import open_images
from headrace.pipelines.sources.records import read_record
from headrace.pipelines.video.opening import open_videos

OLD_PYARROW = ["pyarrow-0.14.1.zip", "pyarrow-11.0.0.zip"]


@pytest.mark.parametrize("archive", [*OLD_PYARROW, "python2.zip"])
def test_old_serialisers(archive, tmp_path):
    source = open_images(write_lmdb(tmp_path / "a", fixture_entries(archive, "images")))
    assert source.labels.tolist() == [0, 1, 2] * 4
    assert all((pixels_of(source, i) == ramp(i)).all() for i in range(12))


@pytest.mark.parametrize("writer", [*OLD_PYARROW, pickle.dumps, msgpack.packb])
def test_video_frames_directly_and_through_a_pack(writer, tmp_path):
    numbers = [[10 * video + at for at in range(video + 2)] for video in range(3)]
    videos = [(len(each), *map(image_file, each), i) for i, each in enumerate(numbers)]
    old = writer in OLD_PYARROW
    entries = fixture_entries(writer, "videos") if old else stores.numbered_records(videos, writer)
    path = write_lmdb(tmp_path / "a", entries, subdir=False)
    pack_source(path, tmp_path / "pack", workers=1)
    options = {"size": (6, 8), "crop": CenterCrop(1), "normalize": False, "workers": 0}
    for source in (path, tmp_path / "pack"):
        [(clips, labels)] = VideoLoader(
            source, 3, frames=2, sampling="dense", train=False, **options
        )
        assert labels.tolist() == [0, 1, 2]
        assert (clips[0].permute(1, 2, 3, 0).numpy() == [ramp(0), ramp(1)]).all()
        opened = open_videos(source)
        for index, each in enumerate(numbers):
            frames = opened.video(index).pictures(range(len(each)))
            assert np.array_equal([f.decoded.pixels for f in frames], list(map(ramp, each)))
    assert open_videos(path).lengths(1).tolist() == [2, 3, 4]


def test_cifar_from_python_2(tmp_path):
    files = [(name.decode(), data) for name, data in fixture_entries("python2.zip", "cifar")]
    source = open_images(stores.write_files(tmp_path, files) / "test")
    assert (source.labels.tolist(), source.classes[2]) == ([0, 1, 2], "bird")
    assert all((pixels_of(source, i) == ramp(i, 32, 32)).all() for i in range(3))


@pytest.mark.parametrize("protocol", range(6))
def test_numpy_values_in_every_pickle_protocol(protocol, items, tmp_path):
    pairs = [(np.frombuffer(item.file, np.uint8), np.int64(item.label)) for item in items]
    records = stores.numbered_records(pairs, lambda value: pickle.dumps(value, protocol))
    assert_holds(open_images(write_lmdb(tmp_path / "a", records)), items)
    array = np.asfortranarray(np.arange(12, dtype=">i4").reshape(3, 4))
    loaded = plain_pickle.unwrap(plain_pickle.loads(pickle.dumps(array, protocol)))
    np.testing.assert_array_equal(loaded, array)


def test_grey_datum(tmp_path):
    grey = ramp(1)[..., 0]
    record = datum(channels=1, height=6, width=8, data=grey.tobytes(), label=7)
    source = open_images(write_lmdb(tmp_path / "a", [(b"00000000", record)]))
    assert source.labels.tolist() == [7]
    assert (pixels_of(source, 0) == grey[..., None]).all()


def test_a_pickle_runs_no_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    record = pickle.dumps((b"", MakesAFolder()))
    cifar = stores.write_files(tmp_path / "c", [("batches.meta", record), ("test_batch", record)])
    for path in (
        write_lmdb(tmp_path / "a", [(b"0", record)]),
        write_lmdb(tmp_path / "b", [(b"__keys__", record)]),
        cifar / "test",
    ):
        with pytest.raises(DataError, match="mkdir, and only plain data is read"):
            open_images(path)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([], "without records"),
        ([(b"k", b"plain text")], "not a Headrace pack, and its key 'k' cannot be read"),
        ([(b"k", pickle.dumps((ramp(0), 0)))], "RGB or BGR"),
        ([(b"k", pickle.dumps((np.array([None]), 0)))], "only numbers are read"),
        ([(b"k", pickle.dumps((b"", [1, 2])))], "neither one number nor one name"),
        ([(b"k", msgpack.packb((b"", -1)))], "key 'k' in .*the label -1"),
        ([(b"k", msgpack.packb((3, b"", b"", 0)))], r"neither \(image, label\)"),
        ([(b"k", msgpack.packb((2, b"", b"", 0)))], "is a video, not an image"),
        ([(b"__keys__", msgpack.packb([b"gone"]))], "lists the key b'gone'"),
        ([(b"k", datum(channels=3, height=2, width=2, label=0))], "not an 8-bit image"),
        ([(b"k", datum(data=b"x", encoded=1))], "has no label"),
        *((fixture_entries(archive, "arrays"), "bare arrays") for archive in OLD_PYARROW),
    ],
)
def test_refusals(entries, message, tmp_path):
    with pytest.raises(DataError, match=message):
        open_images(write_lmdb(tmp_path / "a", entries))


def test_damaged_records_raise_nothing_but_value_errors(items):
    rng, pair = random.Random(0), (b"image", 1)
    records = [pickle.dumps(pair), msgpack.packb(pair), datum(data=b"image", label=1, encoded=1)]
    records += [fixture_entries(archive, "images")[0][1] for archive in OLD_PYARROW]
    refused = 0
    for record in records * 200:
        damaged = bytearray(record[: rng.choice([None, rng.randrange(len(record))])])
        if damaged:
            damaged[rng.randrange(len(damaged))] ^= 1 << rng.randrange(8)
        try:
            read_record(bytes(damaged))
        except ValueError:
            refused += 1
    assert 300 < refused < 1000


def test_a_store_is_left_untouched_and_can_be_open_twice(items, tmp_path):
    path = stores.pair_lmdb(tmp_path / "a", items)
    (path / "lock.mdb").unlink()
    before = (path / "data.mdb").read_bytes()
    first, second = open_images(path), open_images(path / "data.mdb")
    del first
    assert_holds(second, items)
    assert [file.read_bytes() for file in path.iterdir()] == [before]
    lmdb.open(str(path), readonly=True, lock=False).close()

    (path / "data.mdb").write_bytes(before[: len(before) // 2])
    with pytest.raises(DataError, match="cut short"):
        open_images(path)
