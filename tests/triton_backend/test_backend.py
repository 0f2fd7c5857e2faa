"""The `triton` backend against `cpu`, through the loaders."""

import logging
from pathlib import Path

import pytest
import torch
from dense.dense_data import write_people, write_scenes
from drawn import encoded, epoch_of, photo
from PIL import Image
from torch.multiprocessing.reductions import StorageWeakRef
from triton_backend.packs import assert_matches_cpu, create_loader, encode_photo, write_pack
from video.clips import write_frames, write_video

from headrace.pipelines import (
    CenterCrop,
    DataError,
    ImageLoader,
    KeypointLoader,
    MultiScaleCrop,
    PadCrop,
    RandomResizedCrop,
    SegmentationLoader,
    ShortSideJitter,
    VideoLoader,
    storage,
)
from headrace.pipelines.augment import ColorJitter, RandAugment, RandomErasing
from headrace.pipelines.backends.triton import capacity, decoder, regions, resample, staging
from headrace.pipelines.packing import pack_source
from headrace.pipelines.packs.options import PackOptions

TESTS = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def mixed_pack(tmp_path_factory):
    """Ten records that the kernels decode, then two that they cannot."""
    files = [encode_photo(20 + 7 * n, 75 - 6 * n, n, n, subsampling=n % 3) for n in range(1, 9)]
    files += [encode_photo(30, 41, progressive=True), encode_photo(33, 12, mode="L")]
    files += [encode_photo(25, 30, mode="CMYK"), encoded(photo(31, 40), "PNG")]
    return write_pack(tmp_path_factory.mktemp("mixed"), files)


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    files = [encode_photo(24 + 5 * n, 40, n) for n in range(5)]
    return write_pack(tmp_path_factory.mktemp("plain"), files)


@pytest.fixture
def decoded_groups(monkeypatch):
    groups, decode_group = [], decoder.DeviceDecoder.decode_group

    def record_group(self, group, *arguments):
        groups.append(group.copy())
        decode_group(self, group, *arguments)

    monkeypatch.setattr(decoder.DeviceDecoder, "decode_group", record_group)
    return groups


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("crop", [RandomResizedCrop(), CenterCrop(), PadCrop(9)])
def test_a_mixed_pack_matches_cpu(mixed_pack, triton_device, crop, interpolation):
    options = {"crop": crop, "interpolation": interpolation, "size": (18, 23)}
    counts = assert_matches_cpu(mixed_pack, triton_device, **options)
    assert counts == {"triton": 10, "cpu": 2}


def test_workers_ranks_and_a_partial_batch_match_cpu(mixed_pack, triton_device):
    options = {"batch_size": 4, "workers": 2, "rank": 1, "world_size": 2, "train": False}
    assert assert_matches_cpu(mixed_pack, triton_device, **options) == {"triton": 4, "cpu": 2}


def test_any_batch_can_be_resumed_and_held(pack, triton_device):
    with create_loader(pack, triton_device, batch_size=3, workers=1, normalize=True) as loader:
        held = [batch for _ in range(2) for batch in loader]
        loader.set_epoch(0, 1)
        (resumed,) = loader
    assert all(map(torch.equal, resumed, held[1])) and not torch.equal(held[0][0], held[2][0])


def test_a_version_1_pack_matches_cpu(triton_device):
    assert assert_matches_cpu(TESTS / "pipelines" / "pack_v1", triton_device)["triton"] > 0


def test_repeats_are_decoded_once(pack, triton_device, decoded_groups):
    assert_matches_cpu(pack, triton_device, repeats=3, batch_size=5)
    assert (decoded_groups[0]["image_count"], decoded_groups[0]["crop_count"]) == (2, 5)


def test_augmentation_matches_cpu(mixed_pack, triton_device):
    """Unscaled crops are exact, so any difference comes from the augmentation."""
    augment = [ColorJitter(), RandomErasing(probability=0.7)]
    assert_matches_cpu(mixed_pack, triton_device, augment=augment, size=12, tolerance=4)


def test_a_policy_without_steps_matches_cpu(pack, triton_device):
    assert_matches_cpu(pack, triton_device, augment=[ColorJitter(0, 0, 0)])


def test_scratch_memory_is_released_before_it_grows(triton_device, monkeypatch):
    monkeypatch.setattr(decoder, "_SCRATCH_GRANULARITY", 16)
    device_decoder = decoder.DeviceDecoder(triton_device, False, 3)
    storage_reference = StorageWeakRef(
        device_decoder._allocate_scratch((16,) * 6)[0].untyped_storage()
    )
    were_released, allocate = [], torch.empty

    def record_and_allocate(*arguments, **options):
        were_released.append(storage_reference.expired())
        return allocate(*arguments, **options)

    monkeypatch.setattr(torch, "empty", record_and_allocate)
    device_decoder._allocate_scratch((64,) * 6)
    assert were_released == [True]


def test_scratch_memory_is_bounded(pack, triton_device, decoded_groups, monkeypatch):
    """The limit splits the batch into groups, and sends the largest image to the `cpu` path."""
    limit = sum(regions.count_scratch_bytes(1, 6, 54, 1600))
    monkeypatch.setattr(staging, "SCRATCH_BYTES", limit)
    counts = assert_matches_cpu(pack, triton_device, train=False, crop=PadCrop(0), size=(24, 40))
    assert counts == {"triton": 5} and len(decoded_groups) >= 5
    monkeypatch.setattr(staging, "SCRATCH_BYTES", 1000)
    assert assert_matches_cpu(pack, triton_device) == {"cpu": 5}


def test_records_beyond_the_staging_capacity_use_the_cpu_path(pack, triton_device, monkeypatch):
    monkeypatch.setattr(capacity, "_HEADROOM", 0.7)
    counts = assert_matches_cpu(pack, triton_device, train=False, crop=CenterCrop(1), size=40)
    assert counts["triton"] and counts["cpu"]


@pytest.mark.parametrize("workers", [1, 32])
def test_pinned_memory_is_limited_to_an_eighth(pack, triton_device, monkeypatch, workers):
    monkeypatch.setattr(capacity, "usable_memory", lambda: 80_000)
    settings = create_loader(pack, triton_device, workers=workers)._settings
    estimate = capacity.estimate_capacity(settings)
    assert estimate.record_bytes == 10_000 // (workers + 6) and estimate.needs_cpu


def test_a_cached_pack_is_not_read_again(mixed_pack, triton_device, monkeypatch):
    with create_loader(mixed_pack, triton_device, cache=True) as loader:
        next(iter(loader))
        monkeypatch.setattr(storage, "read_ranges", None)
        cached = epoch_of(loader)
        assert loader.caches and loader.decode_counts["triton"] == 20
    monkeypatch.undo()
    uncached = create_loader(mixed_pack, triton_device)
    uncached.set_epoch(1)
    assert all(map(torch.equal, cached, epoch_of(uncached)))


@pytest.mark.parametrize(
    "options",
    [
        {"crop": MultiScaleCrop(), "flip_pairs": [(0, 1)], "augment": [RandomErasing(1)]},
        {"crop": ShortSideJitter((24, 30)), "sampling": "dense", "fps": 10},
        {"train": False, "crops": 3, "clips": 2, "cache": True},
    ],
)
def test_clips_match_cpu(tmp_path, triton_device, options):
    for name, length in (("left/a", 9), ("right/b", 2)):
        write_video(tmp_path / "files" / f"{name}.mp4", length)
    stored_as = PackOptions(codec="jpeg", quality=10, short_side=24)
    pack_source(tmp_path / "files", tmp_path / "pack", stored_as, workers=1)
    options |= {"frames": 3, "batch_size": 12}
    counts = assert_matches_cpu(tmp_path / "pack", triton_device, VideoLoader, **options)
    assert set(counts) == {"triton"}


def test_flow_matches_cpu(tmp_path, triton_device):
    write_frames(tmp_path / "v", 7, "img_{:05d}.jpg")
    for number in range(1, 7):
        for axis in "xy":
            file = encode_photo(16, 24, number + ord(axis) * 9, mode="L")
            (tmp_path / "v" / f"{axis}_{number:05d}.jpg").write_bytes(file)
    (tmp_path / "list.txt").write_text("v 1 7 0")
    pack_source(tmp_path / "list.txt", tmp_path / "pack", PackOptions(modality="flow"), workers=1)
    options = {"modality": "flow", "frames": 1, "size": 8, "train": False, "crops": 10}
    counts = assert_matches_cpu(tmp_path / "pack", triton_device, VideoLoader, **options)
    assert counts == {"triton": 10}


@pytest.mark.parametrize("train", [True, False])
def test_keypoints_match_cpu(tmp_path, triton_device, train):
    annotations = write_people(tmp_path, 2)
    pack_source(annotations, tmp_path / "pack", PackOptions(max_side=90, quality=20), workers=1)
    options = {"size": (32, 24), "train": train}
    counts = assert_matches_cpu(tmp_path / "pack", triton_device, KeypointLoader, **options)
    assert counts == {"triton": 4}


@pytest.mark.parametrize("options", [{"augment": [RandomErasing(1)]}, {"train": False}])
def test_segmentation_matches_cpu(tmp_path, triton_device, options):
    write_scenes(tmp_path / "scenes", 3, seed=0)
    pack_source(tmp_path / "scenes", tmp_path / "pack", PackOptions(quality=10), workers=1)
    options = options | {"size": 64}
    loaders = [
        create_loader(tmp_path / "pack", device, SegmentationLoader, backend=backend, **options)
        for backend, device in (("triton", triton_device), ("cpu", "cpu"))
    ]
    for (pixels, masks, _), (expected_pixels, expected_masks, _) in zip(*loaders, strict=True):
        assert (pixels.cpu().int() - expected_pixels).abs().max() <= 1
        assert torch.equal(masks.cpu(), expected_masks)
    assert +loaders[0].decode_counts == {"triton": 3}


class PrefersTriton(ImageLoader):
    """Selects as `auto` does on a GPU without DALI."""

    def _select_backends(self, name):
        return ["triton", "cpu"]


def shift_the_crops(monkeypatch):
    describe = regions.describe_resizes

    def describe_shifted(*arguments):
        crops = describe(*arguments)
        crops["matrix"][:, 1, 2] += 1
        return crops

    monkeypatch.setattr(regions, "describe_resizes", describe_shifted)
    return r"Triton's pixels for \S+\.jpg in .* differ .* by up to \d+ levels"


def fail_to_compile(monkeypatch):
    def raise_error(*arguments, **options):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(resample.resample_crops, "run", raise_error)
    return "Triton cannot run its kernels: Failed to find C compiler"


@pytest.mark.parametrize("inject_error", [shift_the_crops, fail_to_compile])
def test_auto_falls_back_with_the_cause(pack, triton_device, inject_error, monkeypatch, caplog):
    message = inject_error(monkeypatch)
    with pytest.raises(DataError, match=message):
        next(iter(create_loader(pack, triton_device)))
    loader = create_loader(pack, triton_device, PrefersTriton)
    with caplog.at_level(logging.WARNING):
        found = [column.cpu() for column in epoch_of(loader)]
    assert all(map(torch.equal, found, epoch_of(create_loader(pack, "cpu", backend="cpu"))))
    assert loader.backend == "cpu" and "cpu backend: Triton" in caplog.text


def test_unsupported_settings_are_named(pack, triton_device):
    with pytest.raises(DataError, match="files is not a pack"):
        create_loader(pack.parent / "files", triton_device)
    with pytest.raises(DataError, match="transform"):
        create_loader(pack, triton_device, transform=abs)
    with pytest.raises(DataError, match="does not load compressed video"):
        create_loader(TESTS / "video" / "h264_v1", triton_device, VideoLoader)
    with pytest.raises(DataError, match="TRITON_INTERPRET"):
        create_loader(pack, "meta")


@pytest.mark.gpu
def test_auto_selects_triton_for_packs_on_cuda(pack):
    assert ImageLoader(pack).backend == "triton"
    assert ImageLoader(pack.parent / "files").backend != "triton"
    with ImageLoader(pack, device_cache_fraction=0) as loader:
        next(iter(loader))
        assert loader.backend == "triton" and not loader.caches


@pytest.mark.gpu
@pytest.mark.parametrize("cache", [False, True])
def test_a_busy_stream_reads_each_batch_before_its_memory_is_reused(mixed_pack, cache):
    options = {"batch_size": 4, "workers": 2, "augment": [RandAugment()], "cache": cache}
    expected = [
        epoch_of(loader)[0].cpu() for loader in [create_loader(mixed_pack, "cuda", **options)] * 12
    ]
    copies = []
    with (
        create_loader(mixed_pack, "cuda", **options) as loader,
        torch.cuda.stream(torch.cuda.Stream()),
    ):
        for pixels, *_ in (batch for _ in range(12) for batch in loader):
            torch.cuda._sleep(40_000_000)  # The host runs far ahead of this read.
            copies.append(pixels.clone())
        is_host_ahead = not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
    assert torch.equal(torch.cat(copies).cpu(), torch.cat(expected)) and is_host_ahead


@pytest.mark.gpu
def test_a_batch_of_50_megapixel_photos_has_bounded_memory(tmp_path):
    image = photo(577, 866).resize((8660, 5773), Image.Resampling.BICUBIC)
    pack = write_pack(tmp_path, [encoded(image, quality=80)] * 12)
    torch.cuda.reset_peak_memory_stats()
    baseline = torch.cuda.memory_allocated()
    pixels = epoch_of(loader := create_loader(pack, "cuda", size=224, train=False))[0]
    assert +loader.decode_counts == {"triton": 12}
    record_bytes = (pack / "data.mdb").stat().st_size
    assert torch.cuda.max_memory_allocated() - baseline < 2**30 + 2 * record_bytes + 2**24
    expected = next(iter(create_loader(pack, "cpu", backend="cpu", size=224, train=False)))[0]
    assert (pixels.cpu().float() - expected).abs().mean() < 1
