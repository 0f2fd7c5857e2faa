import multiprocessing
import os
import resource
import threading
import time
import zlib

import numpy as np
import pytest
import torch
from drawn import class_folders, epoch_of

from headrace.pipelines import DataError, ImageLoader, storage
from headrace.pipelines.packing import pack_source
from headrace.pipelines.range_reads import read_until_slow


@pytest.fixture
def most_in_flight(monkeypatch):
    """Makes every read wait, in the workers too, and counts those that wait together."""
    counts, pread = multiprocessing.Array("i", 2), os.pread

    def slow_pread(*arguments):
        with counts.get_lock():
            counts[0] += 1
            counts[1] = max(counts)
        time.sleep(0.03)
        with counts.get_lock():
            counts[0] -= 1
        return pread(*arguments)

    return lambda: (monkeypatch.setattr(os, "pread", slow_pread), counts)[1]


def load(source):
    return ImageLoader(source, 8, 16, workers=1, cache=False, normalize=False, device="cpu")


@pytest.mark.parametrize("packed", [False, True])
def test_slow_storage_gets_many_reads_at_once_and_the_same_batches(
    tmp_path, most_in_flight, packed
):
    class_folders(source := tmp_path / "images", 64)
    if packed:
        pack_source(source, source := tmp_path / "pack")
    expected = epoch_of(load(source))
    counts = most_in_flight()
    assert all(map(torch.equal, epoch_of(load(source)), expected))
    assert counts[1] > 16  # More than two jobs'.


def test_a_file_that_goes_missing_on_slow_storage_is_named(tmp_path, most_in_flight):
    files = class_folders(tmp_path, 40)
    loader = ImageLoader(tmp_path, 8, 16, train=False, workers=1, device="cpu")
    files[-1].unlink()
    most_in_flight()
    with pytest.raises(DataError, match=rf"{files[-1].name}: No such file"):
        epoch_of(loader)


CONTENT = np.random.default_rng(0).bytes(1 << 20)


@pytest.fixture
def descriptor(tmp_path):
    with (tmp_path / "file").open("w+b", buffering=0) as file:
        file.write(CONTENT)
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        yield file.fileno()


def evict_from_page_cache(descriptor):
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.mark.parametrize("state", ["cached", "evicted", "slow"])
def test_read_ranges_matches_zlib(descriptor, most_in_flight, state):
    rng = np.random.default_rng(1)
    sizes = rng.integers(0, 5000, 300)
    offsets, initial_values = rng.integers(len(CONTENT) - sizes), rng.integers(1 << 32, size=300)
    ranges = np.column_stack([offsets, sizes, np.cumsum(sizes) - sizes, initial_values])
    if state == "evicted":
        evict_from_page_cache(descriptor)
    elif state == "slow":
        most_in_flight()
        for _ in range(3):
            storage.read(descriptor, 0, 1)
    buffer, seconds = np.zeros(sizes.sum(), np.uint8), storage.seconds_spent()
    checksums = storage.read_ranges(descriptor, ranges, buffer)
    expected = [CONTENT[offset : offset + size] for offset, size, _, _ in ranges.tolist()]
    assert buffer.tobytes() == b"".join(expected)
    assert checksums.tolist() == list(map(zlib.crc32, expected, initial_values.tolist()))
    assert storage.seconds_spent() > seconds
    assert state != "slow" or threading.active_count() > 64


def test_read_ranges_marks_failures_and_stays_within_the_buffer(descriptor):
    memory, limit = np.zeros(30, np.uint8), np.iinfo(np.int64).max
    invalid = [[0, 11, 0], [0, 2, 9], [0, 1, -1], [0, -1, 5], [0, limit, limit], [-1, 1, 0]]
    invalid += [[len(CONTENT) - 1, 2, 0], [limit, 2, 0]]
    ranges = np.array([[*row, 7] for row in [*invalid, [-5, 0, 99], [3, 10, 0]]])
    checksums = storage.read_ranges(descriptor, ranges, memory[10:20])
    assert checksums.tolist() == [-1] * len(invalid) + [7, zlib.crc32(CONTENT[3:13], 7)]
    assert memory.tobytes() == bytes(10) + CONTENT[3:13] + bytes(10)
    assert storage.read_ranges(-1, ranges[-1:], memory).tolist() == [-1]
    assert storage.read_ranges(descriptor, ranges[:0], memory).tolist() == []
    with pytest.raises(ValueError, match=r"shape \(N, 4\)"):
        storage.read_ranges(descriptor, np.zeros((2, 3), np.int64), memory)


def test_only_blocked_reads_count_as_slow(descriptor):
    ranges = np.array([[0, len(CONTENT), 0, 0]] * 3)
    buffer, checksums = np.ones(len(CONTENT), np.uint8), np.empty(3, np.int64)
    assert read_until_slow(descriptor, ranges, buffer, checksums, 0, 1) == (3, False)
    evict_from_page_cache(descriptor)
    block_count = resource.getrusage(resource.RUSAGE_THREAD).ru_inblock
    result = read_until_slow(descriptor, ranges, buffer, checksums, 0, 1)
    if resource.getrusage(resource.RUSAGE_THREAD).ru_inblock == block_count:
        pytest.skip("the temporary directory is not on a block device")
    assert result == (1, True)
