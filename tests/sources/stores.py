"""Writes one small set of images in every layout, with each layout's own serialiser."""

import io
import json
import pickle
import zipfile
from pathlib import Path

import msgpack
import numpy as np
from PIL import Image

from headrace.benchmarks.stores import (
    SYNSETS,
    Item,
    class_folders,
    numbered_records,
    pair_lmdb,
    tar_bytes,
    write_files,
    write_lmdb,
    write_tar,
)
from headrace.pipelines.pictures import Scratch

FIXTURES = Path(__file__).with_name("fixtures")


def make_items(count=24, size=None):
    """JPEG and PNG files in class order, as a folder lists them."""
    rng, items = np.random.default_rng(0), []
    for number in range(count):
        height, width = size or rng.integers(20, 70, 2).tolist()
        coarse = Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8))
        suffix, file = ("png" if number % 5 == 4 else "jpeg"), io.BytesIO()
        coarse.resize((width, height)).save(file, suffix)
        items.append(Item(f"{number:06}.{suffix}", file.getvalue(), number * 3 // count))
    return items


def pixels_of(source, index):
    picture = source.picture(index)
    return picture.decode(0, 0, picture.height, picture.width, Scratch()).data


def assert_holds(source, items):
    assert source.labels.tolist() == [item.label for item in items]
    for index, item in enumerate(items):
        np.testing.assert_array_equal(pixels_of(source, index), item.pixels)


def class_tars(items):
    for label, synset in enumerate(SYNSETS):
        yield f"{synset}.tar", tar_bytes((i.name, i.file) for i in items if i.label == label)


def write_webdataset(root, items, suffix=".tar", label=lambda item: {"cls": item.label}):
    import webdataset

    root.mkdir()
    pattern = str(root / f"train-%04d{suffix}")
    with webdataset.ShardWriter(pattern, maxcount=len(items) // 2 - 1, verbose=0) as writer:
        for item in items:
            key, extension = item.name.split(".")
            writer.write({"__key__": key, extension: item.file, **label(item)})
    return root


def write_parquet(path, items, names=SYNSETS, label_column="label", rows_a_group=5):
    import pyarrow as pa
    import pyarrow.parquet as pq

    features = {"image": {"_type": "Image"}, label_column: {"names": names, "_type": "ClassLabel"}}
    table = pa.table(
        {
            "image": [{"bytes": item.file, "path": item.name} for item in items],
            label_column: [item.label for item in items],
        },
        metadata={"huggingface": json.dumps({"info": {"features": features}})} if names else None,
    )
    path.parent.mkdir(exist_ok=True)
    pq.write_table(table, path, row_group_size=rows_a_group)
    return path


def msgpack_map_lmdb(path, items):
    pairs = [({b"nd": True, b"shape": [len(i.file)], b"data": i.file}, i.label) for i in items]
    return write_lmdb(path, list(numbered_records(pairs, msgpack.packb))[:-1])


def datum(**fields):
    """Caffe's Datum by protobuf's own encoder, which needs no schema for unknown fields."""
    from google.protobuf.internal import encoder

    numbers = {"channels": 1, "height": 2, "width": 3, "data": 4, "label": 5, "encoded": 7}
    parts = []
    for name in sorted(fields, key=numbers.get):
        kind = encoder.BytesEncoder if name == "data" else encoder.Int32Encoder
        kind(numbers[name], False, False)(parts.append, fields[name], False)
    return b"".join(parts)


def caffe_lmdb(path, items, encoded):
    def record(item):
        if encoded:
            return datum(data=item.file, label=item.label, encoded=1)
        planes = item.pixels[..., ::-1].transpose(2, 0, 1)
        _, height, width = planes.shape
        data = planes.tobytes()
        return datum(channels=3, height=height, width=width, data=data, label=item.label)

    keys = (f"{number:08}_{item.name}".encode() for number, item in enumerate(items))
    return write_lmdb(path, zip(keys, map(record, items), strict=True))


def fixture_entries(archive, folder):
    """What fixtures/write.py wrote."""
    with zipfile.ZipFile(FIXTURES / archive) as entries:
        names = [name for name in entries.namelist() if name.startswith(f"{folder}/")]
        return [(name.partition("/")[2].encode(), entries.read(name)) for name in names]


LAYOUTS = {
    "folder": class_folders,
    "tar": lambda root, items: write_tar(
        root / "a.tar", ((f"./a/{i.path}", i.file) for i in items)
    ),
    "tar.xz": lambda root, items: write_tar(root / "a.tar.xz", ((i.path, i.file) for i in items)),
    "nested tar": lambda root, items: write_tar(root / "a.tar", class_tars(items)),
    "class tars": lambda root, items: write_files(root, class_tars(items)),
    "webdataset": write_webdataset,
    "webdataset, gzip": lambda root, items: write_webdataset(root, items, ".tar.gz"),
    "webdataset, json": lambda root, items: write_webdataset(
        root, items, label=lambda item: {"json": {"label": SYNSETS[item.label]}}
    ),
    "parquet": lambda root, items: (
        [
            write_parquet(root / "train-0.parquet", items[:11]),
            write_parquet(root / "train-1.parquet", items[11:], rows_a_group=100),
        ][0].parent
    ),
    "pickle": pair_lmdb,
    "pickle 2": lambda root, items: pair_lmdb(root, items, lambda value: pickle.dumps(value, 2)),
    "pickle, one file": lambda root, items: pair_lmdb(root, items, subdir=False),
    "pickle, LMDB 1": lambda root, items: pair_lmdb(root, items, lib_version=1),
    "msgpack": lambda root, items: pair_lmdb(root, items, msgpack.packb),
    "msgpack, map": msgpack_map_lmdb,
    "caffe, raw": lambda root, items: caffe_lmdb(root, items, encoded=False),
    "caffe, encoded": lambda root, items: caffe_lmdb(root, items, encoded=True),
}
NEED_PACKING = ("tar.xz", "webdataset, gzip", "parquet")
