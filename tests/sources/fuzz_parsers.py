"""Seeded round trips and mutations for the tar, record and Parquet parsers.

Usage: python fuzz_parsers.py SEED SECONDS_PER_PARSER, with tests/ on PYTHONPATH
"""

import gzip
import io
import pickle
import resource
import sys
import tarfile
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from random import Random

import msgpack
import numpy as np
from sources.stores import Item, datum, fixture_entries, write_parquet

from headrace.pipelines import DataError
from headrace.pipelines.sources.opening import open_images
from headrace.pipelines.sources.records import Record, read_record

EXTREME_VALUES = [b"\xff" * 8, b"\xff\xff\xff\x7f", b"77777777777", b"-1", bytes(8), b"r\0\0\0\x7f"]


def mutate_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        offset = rng.randrange(len(data) + 1)
        value = rng.choice(
            [rng.randbytes(1), rng.choice(EXTREME_VALUES), data[offset // 2 : offset]]
        )
        data[offset : offset + rng.choice([len(value), len(value), 0, 1, len(data)])] = value
    return bytes(data)


def read_samples(path):
    source = open_images(path, in_order=True)
    samples = []
    for index in range(len(source)):
        with suppress(ValueError):  # Loaders report it with the sample's name.
            samples.append((source.name(index), source.labels[index], source.read(index)))
    return samples


def check_mutated_file(path, content):
    path.write_bytes(content)
    try:
        read_samples(path)
    except DataError as error:
        assert path.name in str(error)


def fuzz_tar(rng, directory):
    content, expected, header_offsets = b"", [], []
    for _ in range(rng.randint(1, 2)):
        stream = io.BytesIO()
        tar_format = rng.choice([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
        with tarfile.open(fileobj=stream, mode="w", format=tar_format) as archive:
            for index in range(rng.randint(1, 4)):
                key = "".join(rng.choices("ab é猫=", k=rng.choice([1, 95, 300]))) + str(index)
                image, label = rng.randbytes(rng.choice([0, 1, 512, 700])), rng.randrange(9)
                expected.append((f"{key}.jpg", label, image))
                for suffix, data in (("jpg", image), ("cls", b"%d" % label)):
                    header = tarfile.TarInfo(f"{key}.{suffix}")
                    header.size = len(data)
                    header_offsets.append(len(content) + archive.offset)
                    archive.addfile(header, io.BytesIO(data))
        content += stream.getvalue()
    encode = rng.choice([bytes, gzip.compress])
    (path := directory / "a.tar").write_bytes(encode(content))
    assert read_samples(path) == expected
    check_mutated_file(path, mutate_bytes(encode(content), rng))

    # With a valid checksum, the mutation reaches the code that interprets the header.
    offset = rng.choice(header_offsets)
    header = bytearray(content[offset : offset + 512])
    start = rng.choice([0, 124, 157, 345, 386, 482])
    value = rng.choice([b"", b"%011o" % rng.randrange(4096), *EXTREME_VALUES])
    header[start : start + len(value)] = value
    header[148:157] = b" " * 8 + bytes([rng.choice(b"\0000125DKLMSVgx")])
    header[148:155] = b"%06o\0" % sum(header)
    check_mutated_file(path, encode(content[:offset] + header + content[offset + 512 :]))


def check_record(data, expected, rng):
    assert read_record(data) == expected
    with suppress(ValueError):
        read_record(mutate_bytes(data, rng))


def generate_fields(rng, convert):
    frames = [rng.randbytes(rng.choice([2, 30, 300])) for _ in range(rng.randint(1, 3))]
    frames += frames[: rng.randrange(2)]
    label = rng.choice([0, 300, 70000, "é猫"])
    if len(frames) == 1:
        return (convert(frames[0]), label), Record(frames, str(label))
    return [len(frames), *map(convert, frames), label], Record(frames, str(label), is_video=True)


def fuzz_pickle(rng, directory):
    converters = [bytes, bytearray, lambda x: np.frombuffer(x, np.uint8), lambda x: {"data": x}]
    fields, expected = generate_fields(rng, rng.choice(converters))
    check_record(pickle.dumps(fields, rng.randrange(6)), expected, rng)


def fuzz_msgpack(rng, directory):
    convert = rng.choice([bytes, lambda x: {b"shape": [len(x)], b"data": x}])
    fields, expected = generate_fields(rng, convert)
    check_record(msgpack.packb(fields), expected, rng)


def fuzz_caffe(rng, directory):
    label, (blue, green, red) = rng.randrange(1000), (pixel := rng.randbytes(3))
    if rng.random() < 0.5:
        data, image = datum(data=pixel, label=label, encoded=1), pixel
    else:
        data = datum(channels=3, height=1, width=1, data=pixel, label=label)
        image = read_record(data).images[0][:-3] + bytes([red, green, blue])
    check_record(data, Record([image], str(label)), rng)


@cache
def load_arrow_records():
    archives = ["pyarrow-0.14.1.zip", "pyarrow-11.0.0.zip"]
    return [fixture_entries(name, kind)[0][1] for name in archives for kind in ("images", "videos")]


def fuzz_arrow(rng, directory):
    with suppress(ValueError):
        read_record(mutate_bytes(rng.choice(load_arrow_records()), rng))


def fuzz_parquet(rng, directory):
    items = [Item(f"{i}.jpg", rng.randbytes(9), rng.randrange(3)) for i in range(rng.randint(1, 9))]
    path = write_parquet(directory / "a.parquet", items)
    assert read_samples(path) == [(item.name, item.label, item.file) for item in items]
    check_mutated_file(path, mutate_bytes(path.read_bytes(), rng))


FUZZERS = [fuzz_tar, fuzz_pickle, fuzz_msgpack, fuzz_caffe, fuzz_arrow, fuzz_parquet]

if __name__ == "__main__":
    for fuzzer in FUZZERS:
        rng, end = Random(int(sys.argv[1])), time.process_time() + float(sys.argv[2])
        round_count, max_seconds = 0, 0.0
        with tempfile.TemporaryDirectory() as name:
            while (start := time.process_time()) < end:
                fuzzer(rng, Path(name))
                round_count += 1
                max_seconds = max(max_seconds, time.process_time() - start)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        print(f"{fuzzer.__name__}: {round_count} rounds, slowest {max_seconds:.2f} s, {peak} MiB")
