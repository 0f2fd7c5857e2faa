"""A source that changes after it is opened gives its original samples or an error."""

import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from sources.stores import LAYOUTS

from headrace.pipelines import DataError, ImageLoader, storage
from headrace.pipelines.errors import SourceChangedError
from headrace.pipelines.packing import pack_source
from headrace.pipelines.sources.extents import Extents
from headrace.pipelines.sources.opening import open_images

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "pipelines"


def get_first_file(path):
    return path if path.is_file() else min(path.iterdir())


def replace_with_equal_mtime(source, destination):
    shutil.copystat(destination, source)
    source.replace(destination)


CHANGES = {
    "overwrite": shutil.copyfile,
    "rename": replace_with_equal_mtime,
    "truncate": lambda _, file: os.truncate(file, 0),
    "delete": lambda _, file: file.unlink(),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("layout", ["tar", "webdataset", "tar.xz", "parquet", "pickle"])
def test_a_changed_file_is_unaffected_or_named(layout, change, items, tmp_path, monkeypatch):
    monkeypatch.setattr(Extents, "max_open_files", 1)  # The WebDataset layout has more.
    path = LAYOUTS[layout](tmp_path / "old", items)
    file = get_first_file(path)
    replacement = get_first_file(LAYOUTS[layout](tmp_path / "new", items[::-1]))
    os.utime(file, (1, 1))
    source = open_images(path, in_order=True)
    file.chmod(0o600)
    (tmp_path / "backup").hardlink_to(file)
    assert source.read(0) == items[0].file
    CHANGES[change](replacement, file)
    source.advise([7])
    if layout in ("tar", "pickle") and change in ("rename", "delete"):
        assert source.read(7) == items[7].file
        source = pickle.loads(pickle.dumps(source))
    with pytest.raises(SourceChangedError, match=f"{file} was"):
        source.read(7)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("version", [1, 2])
def test_a_changed_pack_is_unaffected_or_named(version, change, tmp_path):
    path = Path(shutil.copytree(FIXTURE_DIRECTORY / f"pack_v{version}", tmp_path / "pack"))
    replacement = tmp_path / "new.mdb"
    shutil.copy(FIXTURE_DIRECTORY.parent / f"video/jpeg_v{version}/data.mdb", replacement)
    pack = open_images(path)
    expected, names = pack.read(0), list(pack.names)
    CHANGES[change](replacement, path / "data.mdb")
    assert list(pack.names) == names
    if change in ("rename", "delete"):
        assert pack.read(0) == expected
        return
    with pytest.raises(SourceChangedError, match=r"pack/data\.mdb was"):
        pack.read(0)
    if version == 1:
        with pytest.raises(SourceChangedError):
            storage.read_ranges(pack.file, np.array([[0, 1, 0, 0]]), np.empty(1, np.uint8))


def test_a_pickled_pack_does_not_open_its_replacement(items, tmp_path):
    pack_source(LAYOUTS["tar"](tmp_path, items[::4]), tmp_path / "pack", workers=1)
    state = pickle.dumps(open_images(tmp_path / "pack"))
    shutil.copy(FIXTURE_DIRECTORY / "pack_v2/data.mdb", tmp_path / "pack")
    with pytest.raises(SourceChangedError):
        pickle.loads(state)


@pytest.mark.parametrize("workers", [0, 1])
def test_skip_bad_does_not_skip_a_changed_source(workers, items, tmp_path):
    path = LAYOUTS["tar"](tmp_path / "old", items)
    source = open_images(path)
    os.truncate(path, 512)
    with pytest.raises(DataError, match=r"a\.tar was replaced"):
        list(ImageLoader(source, 8, 8, train=False, workers=workers, skip_bad=True, device="cpu"))
