"""Class folders, and the training classes as they apply to validation."""

import itertools

import pytest
from sources.stores import write_files
from torchvision.datasets import ImageFolder

from headrace.pipelines import DataError
from headrace.pipelines.sources.labels import align_labels
from headrace.pipelines.sources.opening import open_images


def folders(root, *names):
    return open_images(write_files(root, [(f"{name}/a.jpg", b"") for name in names]))


def listed(root, *labels):
    rows = "".join(f"{number}.jpg {label}\n" for number, label in enumerate(labels))
    return open_images(write_files(root, [("a.txt", rows.encode())]) / "a.txt")


def test_order_and_labels_are_torchvisions(tmp_path):
    names = ["b/z.jpg", "b/deep/a.PNG", "B/a b.JPEG", "é/1.jpg", "é/10.jpg", "é/2.jpg", "10/a.bmp"]
    source = open_images(write_files(tmp_path, [(name, b"") for name in names]))
    reference = ImageFolder(tmp_path)
    assert source.classes == reference.classes
    assert list(zip(map(source.file, range(7)), source.labels, strict=True)) == reference.samples


def test_strays_and_links(tmp_path):
    strays = [".git/a.jpg", "cat/._a.jpg", "__MACOSX/a.jpg", "cat/Thumbs.db", "README", "cat.tar"]
    root = write_files(tmp_path / "set", [(name, b"") for name in [*strays, "cat/a.jpg"]])
    (root / "cow").mkdir()
    (root / "dog").symlink_to(write_files(tmp_path / "elsewhere", [("b.jpg", b"")]))
    (root / "cat" / "loop").symlink_to(root / "cat")
    (root / "cat" / "up").symlink_to(root)
    source = open_images(root)
    assert (list(source.names), source.labels.tolist()) == (["cat/a.jpg", "dog/b.jpg"], [0, 2])


def test_link_cycles_yield_each_file_once(tmp_path):
    names = [f"cat/{index:02}/a.jpg" for index in range(12)] + ["dog/a.jpg"]
    root = write_files(tmp_path / "train", [(name, b"") for name in names])
    write_files(tmp_path, [("val/dog/b.jpg", b"")])
    for first, second in itertools.permutations(range(12), 2):
        (root / f"cat/{first:02}/link{second}").symlink_to(f"../{second:02}")
    for link, target in (("again", "."), ("cat/up", "../.."), ("dog/loop", "loop")):
        (root / link).symlink_to(target)
    source = open_images(root)
    assert (source.classes, source.labels.tolist()) == (["cat", "dog"], [0] * 12 + [1])


@pytest.mark.parametrize(
    ("link", "target", "message"),
    [("cat/link", "../dog", "two labels"), ("cow", "../unmounted", "cow is a link to .* missing")],
)
def test_links_that_would_change_labels_are_refused(link, target, message, tmp_path):
    folders(tmp_path, "cat", "dog")
    (tmp_path / link).symlink_to(target)
    with pytest.raises(DataError, match=message):
        open_images(tmp_path)


def test_media_files_are_recognized_by_content(items, tmp_path):
    names = ["cat/a", "cat/b.jpg", "cat/c.jpg_large", "cat/sub/a.jpg", "dog/a.pnm"]
    write_files(tmp_path, [(name, items[0].file) for name in names] + [("cat/NOTES", b"BMW")])
    assert list(open_images(tmp_path).names) == names
    write_files(tmp_path, [("dog/clip", b"\0\0\0\x14ftypqt  ")])
    with pytest.raises(DataError, match=r"dog/clip is not a readable image \(detected: video"):
        open_images(tmp_path)


def test_nfc_and_nfd_directories_are_one_class(tmp_path):
    source = folders(tmp_path, "e\u0301", "f", "é")
    assert (source.classes, source.labels.tolist()) == (["f", "é"], [1, 0, 1])


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.jpg"], "in no class folder"),
        (["a.jpg", "cat/b.jpg"], "in no class folder"),
        (["train/cat/a.jpg", "val/cat/a.jpg"], "holds splits"),
        (["cat/a.txt"], "holds no files"),
        (["images/cat/a.jpg", "images/dog/a.jpg"], "class directories are in .*images"),
        (["cat/a.jpg", "cat/b.HEIC"], r"cat/b\.HEIC is not a readable image"),
    ],
)
def test_folders_that_give_no_labels(names, message, tmp_path):
    with pytest.raises(DataError, match=message):
        open_images(write_files(tmp_path, [(name, b"") for name in names]))


@pytest.mark.parametrize(
    ("make", "own", "classes", "num_classes", "expected"),
    [
        (folders, ["b", "d"], list("abcd"), 4, [1, 3]),
        (listed, ["d", "b"], list("abcd"), 4, [3, 1]),
        (folders, ["a", "b"], ["b", "a"], 2, [1, 0]),
        (folders, ["e\u0301"], ["a", "é"], 2, [1]),
        (listed, [3, 0], list("abcd"), 4, [3, 0]),
        (folders, ["2", "10"], ["1", "2", "10"], 3, [1, 2]),
        (listed, [10, 1], ["01", "02", "10"], 3, [2, 0]),
        (folders, ["2", "7"], None, 10, [2, 7]),
    ],
)
def test_validation_takes_the_training_numbers(make, own, classes, num_classes, expected, tmp_path):
    assert align_labels(make(tmp_path, *own), classes, num_classes, False).tolist() == expected


@pytest.mark.parametrize(
    ("make", "own", "classes", "message"),
    [
        (folders, ["a", "x"], list("abc"), r"x/a\.jpg: its class 'x' is not one of the 3"),
        (listed, [1, 3], list("abc"), r"1\.jpg: label 3 is out of range"),
        (folders, ["a", "b"], None, "names 2 classes, but the network has 3"),
    ],
)
def test_labels_that_cannot_be_matched(make, own, classes, message, tmp_path):
    with pytest.raises(DataError, match=message):
        align_labels(make(tmp_path, *own), classes, 3, False)
