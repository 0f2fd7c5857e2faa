"""ImageNet's flat validation set, whose labels come from another file."""

import io

import numpy as np
import pytest
import scipy.io
from sources.stores import SYNSETS, assert_holds, write_files, write_tar

from headrace.pipelines import DataError
from headrace.pipelines.sources.opening import open_images

DEVKIT = "ILSVRC2012_devkit_t12"
DEVKIT_IDS = [3, 1, 2]  # Of SYNSETS. As in the real devkit, they are not in sorted order.


@pytest.fixture
def val(items):
    shuffled = [items[i] for i in np.random.default_rng(0).permutation(len(items))]
    return [i._replace(name=f"ILSVRC2012_val_{n:08}.JPEG") for n, i in enumerate(shuffled, 1)]


def devkit_files(val):
    rows = sorted((DEVKIT_IDS[i], synset, "a, b", "", 0) for i, synset in enumerate(SYNSETS))
    fields = ["ILSVRC2012_ID", "WNID", "words", "gloss", "num_children"]
    synsets = np.array([*rows, (4, "n00001740", "entity", "", 3)], [(f, object) for f in fields])
    meta = io.BytesIO()
    scipy.io.savemat(meta, {"synsets": synsets[:, None]}, do_compression=True)
    truth = "".join(f"{DEVKIT_IDS[item.label]}\n" for item in val).encode()
    return [
        (f"{DEVKIT}/data/meta.mat", meta.getvalue()),
        (f"{DEVKIT}/data/ILSVRC2012_validation_ground_truth.txt", truth),
    ]


def kaggle_files(val):
    rows = [f"{i.name[:-5]},{f'{SYNSETS[i.label]} 85 1 499 272 ' * 2}\n" for i in reversed(val)]
    return [("LOC_val_solution.csv", "".join(["ImageId,PredictionString\n", *rows]).encode())]


LABELS = {
    "devkit": lambda root, val: write_files(root, devkit_files(val)),
    "packed devkit": lambda root, val: write_tar(root / f"{DEVKIT}.tar.gz", devkit_files(val)),
    "kaggle": lambda root, val: write_files(root, kaggle_files(val)),
    "list": lambda root, val: (root / "val.txt").write_text(
        "".join(f"{item.name} {item.label}\n" for item in val)
    ),
}


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("container", ["ILSVRC2012_img_val", "ILSVRC2012_img_val.tar"])
def test_labels_are_found_beside_the_images(labels, container, val, tmp_path):
    write = write_tar if container.endswith(".tar") else write_files
    path = write(tmp_path / container, [(item.name, item.file) for item in val[::-1]])
    with pytest.raises(DataError, match=f"Put {DEVKIT}.tar.gz, LOC_val_solution.csv or a list"):
        open_images(path)
    assert set(open_images(path, labelled=False).labels) == {-1}

    LABELS[labels](tmp_path, val)
    source = open_images(path)
    assert_holds(source, val[::-1] if write is write_tar else val)
    assert source.classes == (None if labels == "list" else SYNSETS)


def test_kaggle_layout(val, tmp_path):
    images = write_files(tmp_path / "ILSVRC/Data/CLS-LOC/val", [(i.name, i.file) for i in val])
    write_files(tmp_path, kaggle_files(val))
    assert_holds(open_images(images), val)
    assert_holds(open_images(tmp_path / "LOC_val_solution.csv"), val)


def test_missing_images_are_refused_except_for_prediction(val, tmp_path):
    write_files(tmp_path, devkit_files(val))
    kept = [item for item in val if item.label != 0]
    path = write_files(tmp_path / "val", [(i.name, i.file) for i in kept])
    with pytest.raises(DataError, match="has only 16 of the 24 files"):
        open_images(path)
    assert_holds(open_images(path, labelled=False), kept)


def test_an_image_without_a_label_and_a_damaged_devkit(val, tmp_path):
    images = write_files(tmp_path / "val", [(item.name, item.file) for item in val])
    write_files(tmp_path, devkit_files(val[:-1]))
    with pytest.raises(DataError, match=f"{val[-1].name} has no label in .*{DEVKIT}"):
        open_images(images)
    (tmp_path / DEVKIT / "data/meta.mat").write_bytes(b"junk")
    with pytest.raises(DataError, match="not a whole ImageNet devkit"):
        open_images(images)
