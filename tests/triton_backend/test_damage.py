"""Damaged records: an error that names them, and no access outside the kernels' buffers."""

import os
from collections import Counter

import numpy as np
import pytest
import torch
from drawn import epoch_of
from triton.runtime import interpreter
from triton_backend.packs import create_loader, encode_photo, overwrite_bytes, write_pack

from headrace.pipelines import CenterCrop, DataError
from headrace.pipelines.backends.base import Batch, BatchRequest
from headrace.pipelines.backends.triton.backend import TritonBackend
from headrace.pipelines.packs.reader import Pack

WHOLE_IMAGE = {"crop": CenterCrop(1), "size": 24}


@pytest.fixture
def pack(tmp_path):
    return write_pack(tmp_path, [encode_photo(24, 24, seed) for seed in range(4)])


def locate_record(pack, index):
    """Return the file offsets of a record's start, first tile and end."""
    reader = Pack(pack)
    offset, size = reader.get_extent(index, 0)
    head_size = int(reader.read_image_headers(np.array([index]))["head_size"][0])
    return offset, offset + head_size, offset + size


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("part", ["table", "tile"])
def test_a_checksum_mismatch_names_the_sample(pack, triton_device, part, cache):
    start, first_tile, _ = locate_record(pack, 2)
    overwrite_bytes(pack, start + 80 if part == "table" else first_tile + 3, b"\x5a")
    with pytest.raises(DataError, match=r"0002\.jpg.*checksum"):
        epoch_of(create_loader(pack, triton_device, cache=cache, **WHOLE_IMAGE))


def test_the_kernels_detect_a_damaged_tile_without_checksums(pack, triton_device):
    overwrite_bytes(pack, locate_record(pack, 2)[1], b"\xff\x00" * 4)

    def load_indices(**options):
        with create_loader(pack, triton_device, workers=1, **WHOLE_IMAGE, **options) as loader:
            loader.source.record_checksums = None
            return epoch_of(loader)[2].tolist(), list(loader.skipped)

    with pytest.raises(DataError, match=r"0002\.jpg.*a tile of its record is damaged"):
        load_indices()
    assert load_indices(skip_bad=True, train=False) == ([0, 1, 3], [2])
    indices, skipped = load_indices(skip_bad=True)
    assert len(indices) == 4 and 2 not in indices and skipped == [2]


@pytest.fixture
def checked_accesses(monkeypatch):
    """Assert that each load and store of the interpreter lies within one argument of its kernel."""
    extents, counts = [], Counter()
    launch = interpreter.GridExecutor.__call__

    def launch_with_extents(self, *arguments, **options):
        tensors = [value for value in arguments if torch.is_tensor(value)]
        extents[:] = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors]
        return launch(self, *arguments, **options)

    def add_check(name, mask_index):
        access = getattr(interpreter.InterpreterBuilder, name)

        def check_and_access(self, pointers, *arguments, **options):
            addresses = pointers.data[arguments[mask_index].data.astype(bool)]
            if addresses.size:
                size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
                low, high = int(addresses.min()), int(addresses.max()) + size
                assert any(start <= low and high <= end for start, end in extents)
                counts[name] += addresses.size
            return access(self, pointers, *arguments, **options)

        monkeypatch.setattr(interpreter.InterpreterBuilder, name, check_and_access)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_with_extents)
    add_check("create_masked_load", 0)
    add_check("create_masked_store", 1)
    return counts


def mutate_record(pack, index, rng):
    start, first_tile, end = locate_record(pack, index)
    low, high = [(start, start + 40), (start, first_tile), (first_tile, end)][min(index % 4, 2)]
    for offset in rng.integers(low, high, rng.integers(1, 4)).tolist():
        values = [rng.bytes(1), b"\xff", b"\x00" * 8, b"\xff\x00" * 4, rng.bytes(16)]
        overwrite_bytes(pack, offset, values[rng.integers(5) * rng.integers(2)][: end - offset])


@pytest.mark.skipif(torch.cuda.is_available(), reason="it instruments Triton's interpreter")
def test_mutated_records_stay_within_their_buffers(tmp_path, checked_accesses):
    count, rng = int(os.environ.get("HEADRACE_TEST_MUTATIONS", 60)), np.random.default_rng(0)
    shapes = rng.integers(1, 40, (count, 2)).tolist()
    files = [
        encode_photo(
            *shape,
            n,
            n % 8 + 1,
            "L" if n % 7 == 0 else "RGB",
            subsampling=n % 3,
            optimize=n % 5 < 2,
        )
        for n, shape in enumerate(shapes)
    ]
    pack = write_pack(tmp_path, files)
    for index in range(count):
        mutate_record(pack, index, rng)
    loader = create_loader(pack, "cpu", batch_size=count, train=False, crop=CenterCrop(1), size=8)
    loader.source.record_checksums = None

    backend, positions, rejected = TritonBackend(loader._settings), range(count), []
    rows = np.zeros((count, backend.row_bytes), np.uint8)
    staging = np.zeros(backend.staging_bytes, np.uint8)
    indices, mirrored = np.arange(count), np.zeros(count, np.int64)
    streams = loader._plan.create_streams(0, positions)
    buffers = rows, staging, mirrored
    backend.load_batch(
        BatchRequest(0, positions, indices, streams, *buffers, lambda row, _: rejected.append(row))
    )
    pending = backend._launch_batch(Batch(rows, indices, mirrored, 0, positions, staging=staging))

    flagged_count = int(pending.errors.sum())
    print(f"{len(rejected)} rejected on the host, {flagged_count} flagged, {checked_accesses}")
    assert len(pending.errors) == count - len(rejected) > count / 2
    assert len(rejected) > count / 8 and flagged_count > count / 4
    assert min(checked_accesses.values()) > 100 * count and len(checked_accesses) == 2
