"""Packing deletes only its own files, and fails cleanly when a worker or the disk does."""

import fcntl
import multiprocessing
import os
import resource
import shutil
import signal
import threading
import time
from contextlib import closing
from pathlib import Path

import lmdb
import numpy as np
import psutil
import pytest
from drawn import class_folders

from headrace.pipelines import DataError
from headrace.pipelines.packing import pack_source
from headrace.pipelines.packs.job import Job, run_job
from headrace.pipelines.packs.options import PackOptions
from headrace.pipelines.packs.reader import Pack
from headrace.pipelines.packs.writer import PackWriter
from headrace.pipelines.parallel import map_samples
from headrace.pipelines.sources.opening import open_images

FINISHED_PACK = Path(__file__).with_name("pack_v2")


@pytest.fixture
def images(tmp_path):
    class_folders(tmp_path / "images", 6)
    return tmp_path / "images"


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "name", ["spool/photos/0.jpg", "spool/0", "spool", "data.mdb", "partial.mdb", "data.mdb/a"]
)
@pytest.mark.parametrize("is_lmdb", [False, True])
def test_foreign_files_are_untouched(name, is_lmdb, images, tmp_path):
    (file := tmp_path / "output" / name).parent.mkdir(parents=True)
    if is_lmdb:
        with (
            lmdb.open(str(file), subdir=False, lock=False) as environment,
            environment.begin(write=True) as transaction,
        ):
            transaction.put(b"key", b"value")
    else:
        file.write_bytes(b"user data")
    expected = read_files(tmp_path / "output")
    for overwrite in (False, True):
        with pytest.raises(DataError, match="output") as error:
            pack_source(images, tmp_path / "output", workers=1, overwrite=overwrite)
        assert "finished pack" not in str(error.value)
        assert read_files(tmp_path / "output") == expected


def test_leftover_spool_files_are_removed_on_resume(images, tmp_path):
    PackWriter(tmp_path / "pack", overwrite=False).close()
    (tmp_path / "pack/spool").mkdir()
    (tmp_path / "pack/spool/3").write_bytes(b"record")
    pack_source(images, tmp_path / "pack", workers=1)
    assert [path.name for path in (tmp_path / "pack").iterdir()] == ["data.mdb"]


def test_a_pack_published_just_before_the_lock_is_kept(images, tmp_path, monkeypatch):
    flock = fcntl.flock

    def publish_and_lock(*arguments):
        shutil.copy(FINISHED_PACK / "data.mdb", tmp_path / "pack")
        flock(*arguments)

    monkeypatch.setattr(fcntl, "flock", publish_and_lock)
    with pytest.raises(DataError, match="--overwrite"):
        pack_source(images, tmp_path / "pack", workers=1)


def test_a_recreated_destination_is_left_to_its_new_writer(images, tmp_path):
    path = tmp_path / "pack"

    def encode(index):
        if index == 0:
            shutil.rmtree(path)
            path.mkdir()
            (path / "partial.mdb").write_bytes(b"second writer")
        return [b"record"], {}

    with pytest.raises(DataError, match="moved or deleted"):
        run_job(Job(open_images(images), "images", PackOptions(), encode, 4), path, 1, False, False)
    assert read_files(path) == {path / "partial.mdb": b"second writer"}


def test_packing_resumes_after_a_failed_write_at_any_size(images, tmp_path):
    size = pack_source(images, tmp_path / "expected", workers=1).pack_bytes

    def pack_with_limit(path, limit):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        with pytest.raises(DataError, match=r"cannot write .*partial\.mdb"):
            pack_source(images, path, workers=1)

    for limit in (0, 5000, 10000, size // 2, size - 1):
        path = tmp_path / str(limit)
        process = multiprocessing.get_context("fork").Process(
            target=pack_with_limit, args=(path, limit)
        )
        process.start()
        process.join()
        assert process.exitcode == 0
        pack_source(images, path, workers=1)
        assert Pack(path).fingerprint == Pack(tmp_path / "expected").fingerprint


@pytest.mark.parametrize("is_sending", [False, True])
def test_a_killed_worker_is_an_error(is_sending, images):
    def kill_after_first_write(initial_count):
        while is_sending and psutil.Process().io_counters().write_count == initial_count:
            time.sleep(0)
        os.kill(os.getpid(), signal.SIGKILL)

    def work(index):
        if index == 0:
            time.sleep(60)  # The error must not wait for earlier samples.
        write_count = psutil.Process().io_counters().write_count
        threading.Thread(target=kill_after_first_write, args=(write_count,)).start()
        return bytes(64 << 20)  # The length prefix is a write of its own.

    source, start = open_images(images), time.monotonic()
    with (
        closing(map_samples(source, work, np.arange(2), 2, 1)) as outcomes,
        pytest.raises(DataError, match=f"a worker died near {source.describe(1)}"),
    ):
        next(outcomes)
    assert time.monotonic() - start < 30
