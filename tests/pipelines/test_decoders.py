"""Sharing the work between DALI and the workers, and not trusting DALI."""

import logging
import time

import pytest
import torch
from drawn import class_folders, epoch_of, grey_levels_apart

from headrace.pipelines import DataError, ImageLoader, prefetch
from headrace.pipelines.backends import cpu

dali = pytest.importorskip("headrace.pipelines.backends.dali")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("decoders")
    class_folders(root, 45)
    return root


def load(source, kind=ImageLoader, **options):
    defaults = {"batch_size": 16, "size": 28, "normalize": False, "return_index": True}
    return kind(source, **{**defaults, "workers": 2, "device": "cpu", "cache": False, **options})


class PrefersDali(ImageLoader):
    """Chooses as `auto` does on a GPU."""

    def _select_backends(self, name):
        return ["dali", "cpu"]


@pytest.mark.parametrize("device", DEVICES)
def test_idle_workers_take_a_growing_share(folder, device, monkeypatch):
    monkeypatch.setattr(prefetch, "_SHARE_RISE", 0.2)
    hybrid, plain = load(folder, backend="hybrid", device=device), load(folder, backend="cpu")
    exact = []
    for _ in range(5):
        for (pixels, *rest), (expected, *expected_rest) in zip(hybrid, plain, strict=True):
            assert all(torch.equal(a.cpu(), b) for a, b in zip(rest, expected_rest, strict=True))
            assert max(map(grey_levels_apart, pixels.cpu(), expected)) < 1
            exact.append(sum(map(torch.equal, pixels.cpu(), expected)) / len(pixels))
            deadline = time.monotonic() + 10
            while hybrid.ready < 4 and time.monotonic() < deadline:
                time.sleep(0.005)
    # Only the workers' rows have the cpu backend's very pixels.
    assert exact[0] < 0.3 and max(exact) > 0.7


def mirror_wrongly(monkeypatch):
    right = dali.set_geometry
    monkeypatch.setattr(dali, "set_geometry", lambda e, view, *at: right(e, view.flip(), *at))
    return r"DALI's pixels for .*\.jpg are \d+\.\d grey levels"


def fail_in_the_graph(monkeypatch):
    right = dali.set_geometry
    monkeypatch.setattr(dali, "set_geometry", lambda entry, view, *_: right(entry, view, 500, 500))
    return "DALI failed"


@pytest.mark.parametrize("fault", [mirror_wrongly, fail_in_the_graph])
def test_a_dali_fault_gives_no_wrong_pixel(folder, fault, monkeypatch, caplog):
    message = fault(monkeypatch)
    with pytest.raises(DataError, match=message):
        next(iter(load(folder, backend="dali")))
    loader = load(folder, PrefersDali)
    with caplog.at_level(logging.WARNING):
        found = epoch_of(loader)
    assert all(map(torch.equal, found, epoch_of(load(folder, backend="cpu"))))
    assert loader.backend == "cpu" and "Going on with the cpu backend" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cpu", "dali", "hybrid"])
def test_a_busy_stream_reads_each_batch_before_its_memory_is_reused(folder, backend):
    expected = [batch[0] for loader in [load(folder)] for _ in range(8) for batch in loader]
    loader, copies = load(folder, backend=backend, device="cuda"), []
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(8):
            for pixels, *_ in loader:
                torch.cuda._sleep(40_000_000)  # The host runs far ahead of this read.
                copies.append(pixels.clone())
    torch.cuda.synchronize()
    for found, batch in zip(copies, expected, strict=True):
        assert max(map(grey_levels_apart, found.cpu(), batch)) < 1


@pytest.mark.parametrize("device", DEVICES)
def test_a_restart_ends_the_last_stream_s_copies_first(folder, device, monkeypatch):
    """On CUDA, pinning the same memory twice is an error."""
    pinned, to_device = [], cpu.to_device

    def recording(*arguments):
        assert not pinned
        pinned.append(True)
        try:
            yield from to_device(*arguments)
        finally:
            pinned.clear()

    monkeypatch.setattr(cpu, "to_device", recording)
    with load(folder, backend="hybrid", device=device) as loader:
        for _ in range(3):
            next(iter(loader))
            assert pinned
    assert not pinned
