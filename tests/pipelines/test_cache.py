import gc

import numpy as np
import psutil
import pytest
import torch
from drawn import class_folders, encoded, epoch_of, photo
from PIL import Image

from headrace.pipelines import DataError, ImageLoader, PadCrop
from headrace.pipelines.augment import RandAugment, RandomErasing
from headrace.pipelines.cache import budget
from headrace.pipelines.device import HOST

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def load(source, **options):
    defaults = {"batch_size": 8, "size": (16, 24), "normalize": False, "return_index": True}
    return ImageLoader(source, **{**defaults, "workers": 2, "device": "cpu", **options})


def epochs(loader, count=3):
    return [column for _ in range(count) for column in epoch_of(loader)]


def same(a, b):
    return all(torch.equal(x, y) for x, y in zip(a, b, strict=True))


def empty(files):
    for file in files:
        file.write_bytes(b"")


@pytest.fixture
def tiny(tmp_path):
    """Pictures with the output's ratio: most of its size, some larger, and one stored sideways."""
    for index in range(29):
        file = tmp_path / f"class{index % 3}" / f"{index}.jpg"
        file.parent.mkdir(exist_ok=True)
        image, exif = photo(*((48, 72) if index % 7 == 0 else (16, 24)), index), Image.Exif()
        if index == 3:
            image, exif[0x112] = image.transpose(Image.Transpose.ROTATE_90), 6
        file.write_bytes(encoded(image, exif=exif))
    return tmp_path


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"crop": PadCrop(0), "flip": False, "workers": 0},
        {"crop": PadCrop(20), "seed": 9, "interpolation": "bicubic"},
        {"rank": 1, "world_size": 3, "batch_size": 3, "drop_last": True},
        {"repeats": 3, "balanced": True, "fraction": 0.6},
        {"augment": [RandAugment(), RandomErasing(0.5)]},
    ],
)
def test_a_resident_set_gives_the_pixels_of_decoding(tiny, device, options):
    options = {"crop": PadCrop(), "device": device} | options
    resident = load(tiny, **options)
    found, expected = epochs(resident), epochs(load(tiny, cache=False, **options))
    assert resident.caches and found[0].device.type == device
    assert same(found, expected)


def test_a_resident_set_needs_no_files_or_workers_and_resumes_anywhere(tiny):
    expected = epochs(load(tiny, crop=PadCrop(), cache=False))
    gc.collect()
    before = psutil.Process().children()
    loader = load(tiny, crop=PadCrop())
    with torch.inference_mode():
        next(iter(loader))
    for pixels, *_ in loader:
        pixels.zero_()
    assert psutil.Process().children() == before
    empty(tiny.glob("*/*"))
    loader.set_epoch(2, 1)
    assert same(epoch_of(loader), [column[8:] for column in expected[6:]])


def test_one_odd_shape_changes_no_pixel(tiny):
    photo(30, 24).save(tiny / "class1" / "odd.jpg")
    assert same(*(epochs(load(tiny, crop=PadCrop(), cache=cache)) for cache in ("auto", False)))


def test_a_resident_set_names_a_bad_file(tiny):
    empty([tiny / "class1" / "4.jpg"])
    with pytest.raises(DataError, match=r"4\.jpg: the file is empty"):
        epoch_of(load(tiny, crop=PadCrop()))


@pytest.mark.parametrize("options", [{}, {"repeats": 2, "workers": 0}, {"skip_bad": True}])
def test_kept_photos_give_the_pixels_of_decoding(tmp_path, options):
    files = class_folders(tmp_path, 30)
    if "skip_bad" in options:
        files[4].write_bytes(files[4].read_bytes()[:-400])
    expected, loader = epochs(load(tmp_path, cache=False, **options)), load(tmp_path, **options)
    found = epochs(loader, 1)
    if not options:
        empty(files)
    assert same(found + epochs(loader, 2), expected) and loader.caches


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("backend", "world_size"), [("cpu", 1), ("cpu", 3), ("dali", 1)])
def test_evaluation_needs_no_second_read(tmp_path, backend, world_size, device):
    if backend == "dali":
        pytest.importorskip("nvidia.dali")
    files = class_folders(tmp_path, 41)
    options = {"train": False, "rank": world_size - 1, "world_size": world_size, "batch_size": 2}
    options |= {"backend": backend, "device": device}
    cached, uncached = load(tmp_path, **options), load(tmp_path, cache=False, **options)
    expected = epoch_of(uncached)
    next(iter(cached))  # A pass that is left early.
    for _ in range(2):
        for batch in cached:
            for column in batch:
                column.zero_()
    empty(files)
    assert same(epoch_of(cached), expected)
    with pytest.raises(DataError, match="empty"):
        epoch_of(uncached)


def test_all_caches_of_all_local_ranks_share_a_quarter_of_the_memory(tmp_path, monkeypatch):
    class_folders(tmp_path, 16)
    gc.collect()
    whole = budget.available(HOST)
    assert whole <= psutil.virtual_memory().total / 4
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert budget.available(HOST) <= whole // 4 + 1
    crops = 16 * 16 * 24 * 3
    others = budget.claim(budget.available(HOST) - crops, HOST)
    first, second, training = (load(tmp_path, train=train) for train in (False, False, True))
    for loader in (first, second, training):
        epoch_of(loader)
    assert (first.caches, second.caches, training.caches) == (True, False, False)
    first.close()
    assert budget.available(HOST) == crops and others


def test_a_held_float_batch_keeps_its_buffer(tiny):
    held = [
        (inputs[1:], inputs[1:].clone())
        for number, (inputs, *_) in enumerate(load(tiny, normalize=True, batch_size=2))
        if number % 3 == 0 and len(inputs) > 1
    ]
    assert all(np.array_equal(view, copy) for view, copy in held)
