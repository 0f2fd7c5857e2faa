import json
import os
import re
import subprocess
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import av
import numpy as np
import pytest
import torch
from drawn import class_folders

from headrace.benchmarks import affinity, compare, timing
from headrace.benchmarks.dali_peers import search
from headrace.benchmarks.diagnosis import as_lines, verdict
from headrace.benchmarks.training import race
from headrace.benchmarks.work import Unavailable, Work
from headrace.engine.config import load_config
from headrace.pipelines import ImageLoader
from headrace.pipelines.augment import RandomErasing
from headrace.pipelines.packing import pack_source
from headrace.pipelines.packs.options import PackOptions
from headrace.tools import bench_loader


def bench(source, *arguments):
    keys = [f"data.train={source}", "data.batch_size=8", "data.size=24", "data.workers=1"]
    quick = ["--rounds", "2", "--seconds", "0.05"]
    keys.append("model.name=resnet8")
    bench_loader.main(["-c", "imagenet/resnet18", *keys, *quick, *map(str, arguments)])


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    root = tmp_path_factory.mktemp("bench")
    class_folders(root / "images", 30)
    pack_source(root / "images", root / "pack")
    return root / "pack"


def test_every_peer_is_timed_or_explained(pack, capsys):
    bench(pack, "--json", "--samples", 20, "--loader-only")
    report = json.loads(capsys.readouterr().out)
    results = report["results"]
    assert {*results, *report["unavailable"]} >= {"dali", "ffcv", "timm"}
    assert {"headrace", "pillow", "torchvision"} <= set(results)
    assert (report["samples"], report["batch_shape"]) == (20, [8, 3, 24, 24])
    assert report["hardware"]["cores"] >= 1 and "torch" in report["versions"]


def test_only_timm_is_compared_under_rand_augment(pack, capsys):
    bench(pack, "data.augment=[{kind: rand_augment}]", "--originals", pack.with_name("images"))
    rows = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line}
    assert rows["timm"].endswith("x") and "not run" in rows["pillow"]


def test_with_the_cache_on_peers_keep_their_pictures_too(pack, capsys):
    bench(pack, "--json", "--cache", "--loader-only", "--peers", "pillow,dali")
    report = json.loads(capsys.readouterr().out)
    assert report["cached"] and set(report["results"]) == {"headrace", "pillow"}
    assert "diagnosis" not in report


def test_a_slow_stage_is_named_as_the_limit(pack, capsys, monkeypatch):
    sample_steps = RandomErasing.sample_steps

    def sample_steps_slowly(policy, size, rng):
        time.sleep(0.02 * len(rng))
        return sample_steps(policy, size, rng)

    monkeypatch.setattr(RandomErasing, "sample_steps", sample_steps_slowly)
    bench(pack, "--json", "--peers=none", "--rounds=1", "data.augment=[{kind: random_erasing}]")
    report = json.loads(capsys.readouterr().out)["diagnosis"]
    assert report["limit"] == "loader" and report["stage_ms"]["augment"] >= 20
    assert report["rates"]["loader"] < 60 and "largest cost is augment" in report["verdict"]


def test_a_network_that_cannot_be_built_leaves_the_comparison(pack, capsys):
    bench(pack, "--peers=none", "model.args.depth=bottomless")
    output = capsys.readouterr().out
    assert "headrace " in output and "The network was not timed: model: cannot build" in output


@pytest.mark.parametrize(
    ("source", "workers", "rates", "said"),
    [
        ("images", 64, (100, 400, 90), "4.0 times its rate.*decode: pack the data once"),
        ("pack", 0, (100, 400, 90), "raise data.workers from 0"),
        ("pack", 64, (100, 400, 90), "--max-side 500`; use the new pack for a new run"),
        ("pack", 64, (500, 400, 240), "network is the limit, but loading beside it costs 40%"),
        ("pack", 64, (900, 100, 97), "network is the limit, and the loader keeps up: use a GPU"),
    ],
)
def test_verdicts(pack, source, workers, rates, said):
    loader = ImageLoader(pack.with_name(source), workers=workers, device="cpu")
    rates = dict(zip(("loader", "model", "together"), rates, strict=True))
    stages = {"storage": 0.1, "decode": 0.6, "resize": 0.3}
    assert re.search(said, verdict(rates, stages, loader, load_config("quickstart")))


def test_whole_training_is_raced_against_plain_loops(pack):
    keys = [f"data.train={pack}", "data.batch_size=4", "data.size=32", "data.workers=1"]
    keys += ["model.name=headrace.benchmarks.training:Patches", "run.device=cpu"]
    report = race("imagenet/resnet18", keys, ["torchvision", "timm"], None, 1, 0.02, True)
    assert set(report["results"]) == {"headrace", "synthetic", "torchvision", "timm"}
    assert report["data_wait"] > 0


def test_other_files_are_refused_as_originals(pack, tmp_path):
    class_folders(tmp_path, 9)
    with pytest.raises(SystemExit, match="does not list the samples"):
        bench(pack, "--originals", tmp_path)


@pytest.mark.parametrize(("ready_count", "prefetch_count"), [(6, 0), (11, 11)])
def test_prefetched_batches_do_not_count(monkeypatch, ready_count, prefetch_count):
    clock = [0.0]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])

    def generate_batches():
        yield from [torch.empty(10)] * ready_count
        while True:
            clock[0] += 0.5
            yield torch.empty(10)

    assert timing.steady_rate(generate_batches(), 2, 4, prefetch_count) == 20


def test_speedups_are_ratios_of_medians():
    results = compare.summarize_rates({"headrace": [90, 600, 700], "dali": [50, 100, 400]})
    assert results["dali"] == {"rate": 100, "rounds": [50, 100, 400], "speedup": 6}


def test_only_the_restricted_contender_s_turns_are_restricted(monkeypatch):
    monkeypatch.setattr(timing, "wait_until_idle", lambda: None)
    full_mask, counts = os.sched_getaffinity(0), {"restricted": set(), "free": set()}
    with subprocess.Popen([sys.executable, "-c", "open(0).read()"], stdin=subprocess.PIPE) as child:

        def record_affinity(name):
            while True:
                counts[name] |= {len(os.sched_getaffinity(pid)) for pid in (0, child.pid)}
                yield torch.empty(1)

        restricted = timing.Contender(record_affinity("restricted"), core_count=1)
        timing.interleaved_rates({"ours": restricted, "peer": record_affinity("free")}, 1, 2, 0)
    assert counts == {"restricted": {1}, "free": {len(full_mask)}}
    assert os.sched_getaffinity(0) == full_mask


def test_selected_cpus_are_on_distinct_physical_cores(tmp_path, monkeypatch):
    for cpu, siblings in enumerate(["0-1", "0-1", "2-3", "2-3"]):
        (tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (tmp_path / f"cpu{cpu}/topology/thread_siblings_list").write_text(siblings)
    monkeypatch.setattr(affinity, "_CPU_DIRECTORY", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2, 3})
    assert (affinity.select_cpus(2), affinity.select_cpus(9)) == ([0, 2], [0, 2, 1, 3])


def test_cores_option_leaves_all_cores_to_the_peers(pack, capsys, monkeypatch):
    monkeypatch.setattr(compare, "usable_cores", lambda: 16)
    bench(pack, "--loader-only", "--peers=none", "--cores=1")
    assert "1 workers on 1 cores, cpu backend; peers have 16 workers" in capsys.readouterr().out
    assert compare.count_peer_workers(SimpleNamespace(backend="triton", workers=4)) == 16
    assert compare.count_peer_workers(SimpleNamespace(backend="cpu", workers=4)) == 4
    with pytest.raises(SystemExit, match="--cores must be positive, not 0"):
        bench(pack, "--cores=0")


@pytest.mark.parametrize(
    ("decode_ms", "cached", "expected"),
    [
        (1.5, False, "the kernels on the device: pack at a lower resolution"),
        (0.5, False, "records on the host: .* raise data.workers from 3"),
        (0.5, True, "launching kernels: try a larger data.batch_size"),
    ],
)
def test_triton_verdict_compares_kernel_time_with_batch_time(decode_ms, cached, expected):
    loader = SimpleNamespace(backend="triton", batch_size=200, workers=3, caches=cached)
    rates = {"loader": 100_000, "model": 200_000, "together": 70_000}  # 2 ms per batch.
    kernel_ms = {"Memcpy HtoD": 1.0, "decode": decode_ms}
    text = verdict(rates, kernel_ms, loader, load_config("quickstart"))
    assert re.search(f"2.0 times its rate.*{expected}", text)
    report = {"model": "m", "batch_size": 200, "cached": cached, "rates": rates, "verdict": text}
    lines = as_lines(report | {"kernel_ms": kernel_ms})
    assert f"Milliseconds a batch on the device: Memcpy HtoD 1.000, decode {decode_ms:.3f}" in lines


def test_search_varies_the_fastest_candidate_and_records_errors():
    rates = {(0, 1): 10, (1, 1): 30, (1, 2): 40}
    dimensions = [("load", [0, 1, 2]), ("threads", [1, 2])]

    def measure_rate(settings):
        if settings["load"] == 2:
            raise RuntimeError("out of\nmemory\nStacktrace (3 entries)")
        return rates.pop((settings["load"], settings["threads"]))

    candidates = search.search_settings(measure_rate, [{"load": 0, "threads": 1}], dimensions)
    tuning = {"settings": {"load": 1, "threads": 2}, "candidates": candidates}
    assert compare.format_tuning("dali", tuning) == [
        "Settings of dali: load=1, threads=2",
        "- load=0, threads=1: 10 samples/s",
        "- threads=1: 30 samples/s",
        "- load=2, threads=1: out of memory",
        "- chosen: 40 samples/s",
    ]


def test_a_crash_or_a_hang_fails_only_its_isolated_call():
    call = search.IsolatedCall(eval, timeout=1)
    with pytest.raises(RuntimeError, match="terminated abruptly"):
        call("__import__('os')._exit(1)")
    with pytest.raises(TimeoutError, match="no result after 1 s"):
        call("__import__('time').sleep(60)")
    assert call("6 * 7") == 42
    call.close()


def create_work(files, recipe, *overrides):
    data = load_config(recipe, ["data.batch_size=3", "data.size=16", *overrides]).data
    files = [str(file) for file in files]
    return Work(files, [0] * len(files), data, 2, torch.device("cpu"), PackOptions(), None)


def test_dali_accepts_every_searched_image_setting(pack):
    pytest.importorskip("nvidia.dali")
    from headrace.benchmarks.dali_peers import images

    work = create_work(sorted(pack.with_name("images").glob("*/*")), "imagenet/resnet18")
    (defaults, tuned), dimensions = images.get_search_space(work)
    variants = [tuned | {name: value} for name, values in dimensions for value in values]
    for settings in (defaults, *variants):
        batch = next(images.start_pipeline(work, settings))
        assert (batch.shape, batch.dtype) == ((3, 3, 16, 16), torch.uint8)

    fastest = search.start_fastest(images.start_pipeline, work, [tuned], [])
    assert fastest.tuning["settings"] == tuned and next(fastest).shape == (3, 3, 16, 16)


@pytest.mark.parametrize(
    ("sampling", "stride"), [("{frames: 4}", 10), ("{frames: 4, sampling: dense, stride: 3}", 3)]
)
def test_dali_clips_have_the_recipe_s_frame_spacing(tmp_path, sampling, stride):
    pytest.importorskip("nvidia.dali")
    from headrace.benchmarks.dali_peers import videos

    files = [tmp_path / "a.mp4", tmp_path / "b.mp4"]
    for file in files:
        with av.open(file, "w") as container:
            stream = container.add_stream("libvpx-vp9", 30, {"lossless": "1"})
            stream.width = stream.height = 32
            for index in range(40):
                pixels = np.full((32, 32, 3), 30 + 5 * index, np.uint8)
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            container.mux(stream.encode())
    overrides = [f"data.video={sampling}", "data.crop.kind=random_resized"]
    work = create_work(files, "kinetics400/tsn", *overrides)
    settings = {"reader": "experimental.readers.video", "pipeline_count": 2, "stride": stride}
    for batches in (videos.start_videos(work), videos.start_pipelines(work, settings)):
        clips = next(batches)
        assert (clips.shape, clips.dtype) == ((3, 3, 4, 16, 16), torch.uint8)
        spacing = (clips.float().mean((1, 3, 4)).diff() / 5).round()
        assert spacing.unique().tolist() == [stride]

    long_clips = work.data.video.model_copy(update={"frames": 41})
    with pytest.raises(Unavailable, match="the shortest video has 40"):
        videos.start_videos(replace(work, data=work.data.model_copy(update={"video": long_clips})))
