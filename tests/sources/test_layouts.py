"""Every layout gives the pixels and labels of the files that it was made from."""

import pickle
import sys

import numpy as np
import pytest
import torch
from sources import stores
from sources.stores import LAYOUTS, NEED_PACKING, SYNSETS, assert_holds

from headrace.benchmarks.stores import cifar_files
from headrace.pipelines import DataError, ImageLoader
from headrace.pipelines.packing import pack_source
from headrace.pipelines.sources import extents
from headrace.pipelines.sources.opening import open_images

CIFAR = ["cifar-10-batches-py", "cifar-10-batches-bin", "cifar-100-python", "cifar-100-binary"]


def epoch(source):
    with ImageLoader(source, 8, 16, backend="cpu", workers=2, normalize=False) as loader:
        return [torch.cat(column) for column in zip(*loader, strict=True)]


@pytest.fixture(scope="module")
def folder_epoch(tmp_path_factory, items):
    return epoch(LAYOUTS["folder"](tmp_path_factory.mktemp("folder"), items))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_directly_and_through_a_pack(layout, items, folder_epoch, tmp_path):
    path = LAYOUTS[layout](tmp_path / "source", items)
    source = open_images(path, in_order=True)
    assert_holds(pickle.loads(pickle.dumps(source)), items)
    assert source.classes in (SYNSETS, None)

    pack_source(path, tmp_path / "pack", workers=2)
    pack = open_images(tmp_path / "pack")
    assert_holds(pack, items)
    assert pack.classes == source.classes

    if layout in NEED_PACKING:
        with pytest.raises(DataError, match="headrace pack"):
            ImageLoader(path)
    else:
        assert all(map(torch.equal, epoch(path), folder_epoch))


@pytest.mark.parametrize("layout", NEED_PACKING)
def test_reading_out_of_order_is_still_right(layout, items, tmp_path):
    source = open_images(LAYOUTS[layout](tmp_path / "source", items), in_order=True)
    for index in np.random.default_rng(0).integers(len(items), size=40).tolist():
        assert source.read(index) == items[index].file


@pytest.mark.parametrize("edition", CIFAR)
@pytest.mark.parametrize("packed", [True, False])
def test_cifar(edition, packed, tmp_path):
    items = stores.make_items(12, (32, 32))
    files = cifar_files(edition, items)
    if packed:
        holder = stores.write_tar(tmp_path / "renamed.tar.gz", files)
    else:
        holder = stores.write_files(tmp_path, files) / edition
    for split in ("train", "test"):
        source = open_images(holder / split)
        assert_holds(source, items)
        assert source.classes == SYNSETS
    pack_source(holder / "train", tmp_path / "pack", workers=1)
    assert_holds(open_images(tmp_path / "pack"), items)
    assert len(epoch(holder / "test")[0]) == len(items)
    for path in (holder, holder / "val"):
        with pytest.raises(DataError, match="name a split"):
            open_images(path)


@pytest.mark.parametrize("edition", CIFAR[:2])
def test_cifar_with_a_short_or_missing_batch(edition, tmp_path):
    stores.write_files(tmp_path, cifar_files(edition, stores.make_items(10, (32, 32))))
    [batch] = (tmp_path / edition).glob("data_batch_3*")
    batch.write_bytes(batch.read_bytes()[:-100])
    with pytest.raises(DataError, match=r"data_batch_3.* is not a whole"):
        open_images(tmp_path / edition / "train")
    batch.unlink()
    with pytest.raises(DataError, match="lacks data_batch_3"):
        open_images(tmp_path / edition / "train")


@pytest.mark.parametrize("layout", ["nested tar", "webdataset", "pickle"])
def test_a_slow_scan_is_remembered_until_the_files_change(layout, items, tmp_path, monkeypatch):
    monkeypatch.setattr(extents, "WORTH_KEEPING_SECONDS", 0)
    path = LAYOUTS[layout](tmp_path / "source", items)
    first = open_images(path)
    [entry] = (tmp_path / ".cache").rglob("*.npz")
    written = entry.stat().st_mtime_ns
    again = open_images(path)
    assert entry.stat().st_mtime_ns == written
    assert (list(again.names), again.classes) == (list(first.names), first.classes)
    assert_holds(again, items)

    (tmp_path / "source").rename(tmp_path / "old")
    assert_holds(open_images(LAYOUTS[layout](tmp_path / "source", items[::2])), items[::2])


def test_a_missing_library_is_named(items, tmp_path, monkeypatch):
    path = stores.write_parquet(tmp_path / "a.parquet", items)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(DataError, match=r"needs pyarrow.*'formats' extra"):
        open_images(path, in_order=True)
