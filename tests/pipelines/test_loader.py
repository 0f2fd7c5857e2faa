import gc
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from drawn import centre_crop, class_folders, epoch_of, grey_levels_apart, upright
from torchvision.transforms import v2

from headrace.pipelines import IMAGENET_MEAN, IMAGENET_STD, DataError, ImageLoader, PadCrop
from headrace.pipelines.packing import pack_source

COUNT = 53
BACKENDS = [
    ("cpu", "cpu"),
    ("dali", "cpu"),
    pytest.param("cpu", "cuda", marks=pytest.mark.gpu),
    pytest.param("dali", "cuda", marks=pytest.mark.gpu),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("loader") / "images"
    class_folders(root, COUNT)
    return root


@pytest.fixture(scope="module")
def pack(folder):
    pack_source(folder, folder.with_name("pack"))
    return folder.with_name("pack")


def load(source, **options):
    defaults = {"batch_size": 8, "size": 28, "normalize": False, "return_index": True}
    if options.get("backend") == "dali":
        pytest.importorskip("nvidia.dali")
    return ImageLoader(source, **{**defaults, "workers": 2, "device": "cpu", **options})


def same(a, b):
    return all(torch.equal(x, y) for x, y in zip(a, b, strict=True))


@pytest.mark.parametrize(("backend", "device"), BACKENDS)
def test_evaluation_matches_torchvision_in_source_order(folder, pack, backend, device):
    files = sorted(folder.glob("*/*.jpg"))
    expected = torch.stack([centre_crop(upright(file), 32, 28) for file in files])
    for source in (folder, pack):
        loader = load(source, train=False, backend=backend, device=device)
        pixels, targets, indices = epoch_of(loader)
        assert {pixels.device.type, targets.device.type} == {device}
        assert max(map(grey_levels_apart, pixels.cpu(), expected)) < 1
        assert indices.tolist() == list(range(COUNT))
        assert [loader.classes[target] for target in targets] == [f.parent.name for f in files]


@pytest.mark.parametrize(("backend", "device"), BACKENDS[1:])
@pytest.mark.parametrize(
    "options", [{}, {"crop": PadCrop()}, {"size": (20, 36), "interpolation": "bicubic"}]
)
def test_backends_draw_the_same_training_crops(pack, backend, device, options):
    expected = epoch_of(load(pack, **options))
    pixels, *rest = (
        x.cpu() for x in epoch_of(load(pack, backend=backend, device=device, **options))
    )
    assert same(rest, expected[1:])
    assert max(map(grey_levels_apart, pixels, expected[0])) < 1


def test_batches_do_not_depend_on_source_workers_or_ranks(folder, pack):
    expected = epoch_of(load(pack, batch_size=12, drop_last=True))
    for options in ({"workers": 0}, {"workers": 5}, {"batch_size": 48}):
        assert same(
            epoch_of(load(folder, **{"batch_size": 12, "drop_last": True, **options})), expected
        )
    ranks = [load(pack, batch_size=4, rank=rank, world_size=3, drop_last=True) for rank in range(3)]
    assert same(epoch_of(batch for step in zip(*ranks, strict=True) for batch in step), expected)


def test_half_of_the_training_crops_are_flipped(pack):
    flipped, plain = (epoch_of(load(pack, flip=flip))[0] for flip in (True, False))
    mirrored = [torch.equal(a, b.flip(-1)) for a, b in zip(flipped, plain, strict=True)]
    assert all(m != torch.equal(a, b) for m, a, b in zip(mirrored, flipped, plain, strict=True))
    assert 15 < sum(mirrored) < 38


@pytest.mark.parametrize(("backend", "device"), BACKENDS)
def test_epochs_advance_and_any_batch_can_be_resumed(pack, backend, device):
    loader = load(pack, backend=backend, device=device)
    epochs = [list(loader) for _ in range(3)]
    assert len(loader) == len(epochs[0]) == 7
    assert not torch.equal(epochs[0][0][2], epochs[1][0][2])
    for epoch, batch in [(2, 6), (0, 0), (1, 3), (1, 7)]:
        loader.set_epoch(epoch, batch)
        resumed = list(loader)
        assert len(resumed) == 7 - batch and all(map(same, resumed, epochs[epoch][batch:]))
    loader.set_epoch(0)
    next(iter(loader))
    assert all(map(same, loader, epochs[1]))


@pytest.mark.parametrize(("backend", "device"), BACKENDS)
def test_a_view_of_a_held_batch_is_never_overwritten(pack, backend, device):
    loader = load(pack, backend=backend, device=device)
    held = [(pixels[1:, 0], pixels[1:, 0].clone()) for _ in range(5) for pixels, *_ in loader]
    loader.close()
    gc.collect()
    assert all(torch.equal(view, copy) for view, copy in held)


def test_normalising_matches_torchvision(pack):
    inputs, _ = next(iter(ImageLoader(pack, 8, 28, device="cpu")))
    expected = v2.functional.normalize(next(iter(load(pack)))[0] / 255, IMAGENET_MEAN, IMAGENET_STD)
    torch.testing.assert_close(inputs, expected)
    assert inputs.is_contiguous(memory_format=torch.channels_last)


def test_prefetching_runs_on_across_the_end_of_an_epoch(pack):
    loader = load(pack)
    list(loader)
    deadline = time.monotonic() + 20
    while loader.ready < 2 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert loader.ready >= 2


def test_fewer_samples_than_ranks(tmp_path):
    class_folders(tmp_path, 2)
    ranks = [list(load(tmp_path, train=False, rank=rank, world_size=3)) for rank in range(3)]
    assert sorted(index for rank in ranks for *_, indices in rank for index in indices) == [0, 1]


def test_a_random_transform_is_reproducible_and_leaves_the_caller_s_generator(pack):
    plain = epoch_of(load(pack))[0]
    assert torch.equal(epoch_of(load(pack, transform=lambda x: 255 - x))[0], 255 - plain)
    state = torch.get_rng_state()
    runs = [epoch_of(load(pack, transform=v2.ColorJitter(0.5), workers=n))[0] for n in (0, 3)]
    assert torch.equal(*runs) and not torch.equal(runs[0], plain)
    assert torch.equal(state, torch.get_rng_state())


def test_a_faulty_transform_is_blamed_and_not_the_file(pack):
    with pytest.raises(DataError, match="must return uint8"):
        epoch_of(load(pack, transform=lambda x: x / 255, skip_bad=True))
    with pytest.raises(DataError, match="invalid literal"):
        epoch_of(load(pack, transform=lambda x: int("x"), skip_bad=True))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda _: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL"),
        (lambda _: time.sleep(60), "stuck"),
    ],
)
def test_a_dead_or_stuck_worker_is_reported_with_its_file(pack, fault, message):
    before = psutil.Process().children()
    with pytest.raises(DataError, match=rf"{message}.* class\d/\d+\.jpg"):
        epoch_of(load(pack, transform=fault, timeout=2))
    assert set(psutil.Process().children()) <= set(before)


def test_workers_and_descriptors_go_with_their_loader(pack):
    gc.collect()
    me = psutil.Process()
    before = me.num_fds(), set(me.children())
    for _ in range(10):
        next(iter(load(pack)))
    assert (me.num_fds(), set(me.children())) == before


@pytest.mark.parametrize(("device", "lower"), [("cpu", 10), ("meta", 0)])
def test_workers_give_way_only_to_a_step_on_the_cpu(pack, device, lower):
    me = psutil.Process()
    own, others = me.nice(), set(me.children())
    with ImageLoader(pack, 8, 16, workers=1, cache=False, device=device) as loader:
        next(iter(loader))
        (worker,) = set(me.children()) - others
        assert (me.nice(), worker.nice()) == (own, min(own + lower, 19))


def test_workers_outlive_a_group_signal_but_not_their_parent(pack):
    script = f"""
import os, signal
from headrace.pipelines import ImageLoader
signal.signal(signal.SIGTERM, lambda *_: None)
loader = ImageLoader({str(pack)!r}, 8, 16, workers=2, device="cpu")
list(loader)
os.killpg(0, signal.SIGTERM)
print(len(list(loader)), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""
    # Workers hold the output pipe, so this returns only when they too have gone.
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, capture_output=True, start_new_session=True, timeout=120)
    assert result.stdout == b"7\n"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_source_that_has_been_read_crosses_to_another_process(pack, method):
    source = load(pack).source
    expected = source.read(5)
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert pool.apply(source.read, (5,)) == expected


def test_auto_says_what_it_chose(pack, caplog):
    with caplog.at_level(logging.INFO, "headrace"):
        assert load(pack).backend == "cpu"
    assert "cpu backend" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"size": (8, 8, 8)}, "size"),
        ({"backend": "gpu"}, "backend"),
        ({"rank": 2, "world_size": 2}, "rank"),
        ({"batch_size": 99, "drop_last": True}, "fewer than one batch"),
        ({"num_classes": 2}, r"class2/.*label 2 is out of range"),
        ({"backend": "dali", "transform": abs}, "transform"),
        ({"normalize": True, "std": (1, 0, 1)}, "std"),
    ],
)
def test_bad_settings_are_named(pack, options, message):
    with pytest.raises(DataError, match=message):
        load(pack, **options)


def test_a_mean_in_grey_levels_is_refused(tmp_path):
    class_folders(tmp_path, 3)
    with pytest.raises(DataError, match="pixels from 0 to 1"):
        ImageLoader(tmp_path, mean=(123.7, 116.3, 103.5), std=(58.4, 57.1, 57.4))
