"""Parser properties, limits, second label fields and LMDB page sizes."""

import mmap
import pickle
import struct
import tempfile
from pathlib import Path
from random import Random

import lmdb
import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sources.fuzz_parsers import FUZZERS, fuzz_parquet, fuzz_tar
from sources.stores import datum, write_lmdb

from headrace.pipelines import DataError
from headrace.pipelines.sources.opening import open_images
from headrace.pipelines.sources.records import deserialise


@pytest.mark.parametrize("fuzzer", FUZZERS)
def test_round_trips_and_mutations(fuzzer, tmp_path):
    rng = Random(0)
    for _ in range(60 if fuzzer in (fuzz_tar, fuzz_parquet) else 1000):
        fuzzer(rng, tmp_path)


def encode_null_arrow_record(length):
    nulls = pa.Array.from_buffers(pa.null(), length, [None])
    batch = pa.record_batch([pa.ListArray.from_arrays([0, length], nulls)], ["list"])
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), batch.schema) as writer:
        writer.write_batch(batch)
    return bytes(16) + sink.getvalue().to_pybytes()


FRAME = np.zeros(1 << 20, np.uint8)
INVALID_RECORDS = {
    "memo index": (b"\x80\x02]r\xff\xff\xff\x7f.", "invalid or unsupported opcode"),
    "text memo index": (b"(lp2147483647\n.", "invalid or unsupported opcode"),
    "declared length": (b"\x80\x05\x96" + struct.pack("<Q", 1 << 40) + b".", "truncated"),
    "pickle values": (b"\x80\x02" + b"]" * 1_000_001 + b".", "more than 1,000,000 values"),
    "nested key": (b"\x80\x02}N" + b"\x85" * 900_000 + b"Ns.", "tuple as a dictionary key"),
    "repeated frame": (pickle.dumps((2000, *[FRAME] * 2000, 0)), "larger than the limit"),
    "msgpack values": (msgpack.packb([[0] * 1000] * 1001), "more than 1,000,000 values"),
    "arrow values": (encode_null_arrow_record(2_000_000_000), "more than 1,000,000 values"),
    "second label": (pickle.dumps((b"image", 7, 1)), "2 fields after its image"),
    "second Caffe label": (datum(data=b"x", label=7, encoded=1) + b"\x28\x01", "2 labels"),
    "Caffe targets": (datum(data=b"x", label=0, encoded=1) + b"\x35\0\0\0\0", "float_data"),
}


@pytest.mark.parametrize("name", INVALID_RECORDS)
def test_invalid_records_are_named(name, tmp_path):
    record, message = INVALID_RECORDS[name]
    with pytest.raises(DataError, match=f"data.mdb .*key 'k' .*{message}"):
        open_images(write_lmdb(tmp_path / "a", [(b"k", record)]))


@pytest.mark.parametrize("page_size", [4096, 16384, 32768])
def test_lmdb_with_another_hosts_page_size(page_size):
    # Mappings of ext4 and XFS files may be aligned to 2 MiB, and those of tmpfs files are not.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        file, options = Path(directory, "data.mdb"), {"subdir": False, "lock": False}
        lmdb.open(str(file), lib_version=0, **options).close()
        content = file.read_bytes()
        pages = [
            bytearray(content[i * mmap.PAGESIZE :][:512].ljust(page_size, b"\0")) for i in (0, 1)
        ]
        for page in pages:
            struct.pack_into("<I", page, 40, page_size)  # MDB_meta.mm_dbs[0].md_pad
        file.write_bytes(b"".join(pages))
        expected = [Random(i).randbytes(40_000 if i % 9 == 8 else i * 11) for i in range(60)]
        entries = [(b"%03d" % i, pickle.dumps((image, 0))) for i, image in enumerate(expected)]
        with lmdb.open(str(file), map_size=1 << 20, **options) as environment:
            assert environment.stat()["psize"] == page_size
            with environment.begin(write=True) as transaction:
                transaction.cursor().putmulti(entries)
        mappings = []
        for _ in range(8):
            mappings.append(mmap.mmap(-1, (11 << 20) + mmap.PAGESIZE))  # Shifts the next mapping.
            source = open_images(directory)
            assert [source.read(index) for index in range(len(source))] == expected


def write_columns(path, **columns):
    pq.write_table(pa.table({"image": [{"bytes": b"x", "path": "a"}] * 2, **columns}), path)
    return path


def test_parquet_label_column_selection(tmp_path):
    path = tmp_path / "a.parquet"
    for columns in (
        {"class": [0, 1], "label": [7, 9]},
        {"coarse_label": [0, 1], "fine_label": [7, 9]},
        {"label": [b"7", b"9"], "split": ["train", "train"]},
    ):
        assert open_images(write_columns(path, **columns), in_order=True).labels.tolist() == [7, 9]
    for columns, message in (
        ({"labels": [0, 1], "class": [7, 9]}, "several label columns: labels, class"),
        ({"label": [0, 1], "split": ["train", "test"]}, "'split' mixes splits"),
    ):
        with pytest.raises(DataError, match=message):
            open_images(write_columns(path, **columns), in_order=True)


def test_msgpack_values_are_counted_before_their_container_ends():
    unfinished_array = b"\x9a" + b"\x01" * 9
    with pytest.raises(ValueError, match="more than 10 values"):
        deserialise(unfinished_array * 20, max_value_count=10)


def test_msgpack_value_count_is_exact_for_every_type():
    payloads = [b"\x9f" * size for size in (1, 2, 3, 4, 8, 16, 300, 70_000)]
    values = [None, True, 0.5, *(sign << bits for sign in (1, -1) for bits in (0, 7, 15, 31, 62))]
    values += [*payloads, *(msgpack.ExtType(1, payload) for payload in payloads)]
    values += ["x" * size for size in (3, 40, 300, 70_000)]
    data = msgpack.packb([values, dict.fromkeys("abcdefghijklmnopq"), {"a": 1}, [1]])
    value_count = 4 + len(values) + 17 + 1 + 1
    assert deserialise(data, value_count) == msgpack.unpackb(data, raw=True)
    with pytest.raises(ValueError, match="more than"):
        deserialise(data, value_count - 1)
