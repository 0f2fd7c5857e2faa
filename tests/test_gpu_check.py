import json
import re
import time
from dataclasses import replace

import av
import pytest
import torch
from drawn import class_folders

from headrace.benchmarks.gpu import checks, inputs, outcomes, session, triton_rates
from headrace.benchmarks.gpu.checks import Check
from headrace.benchmarks.gpu.outcomes import Outcome
from headrace.benchmarks.gpu.report import format_report
from headrace.pipelines.video.opening import open_videos
from headrace.tools import check_gpu


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_no_gpu_is_one_clear_error(tmp_path):
    with pytest.raises(SystemExit, match="no CUDA device"):
        check_gpu.main([str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()


def test_a_rehearsal_measures_and_skips_by_name(tmp_path, monkeypatch, capsys):
    pytest.importorskip("nvidia.dali")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(inputs, "CPU_SCALE", inputs.CPU_SCALE._replace(photo_count=8, rounds=1))
    monkeypatch.setattr(inputs, "write_video", lambda *_: pytest.fail("no check needs a video"))
    class_folders(tmp_path / "mine", 20)
    only = "--only=tiles", "--only=tests", "--only=triton"
    check_gpu.main([str(tmp_path), "--device=cpu", f"--photos={tmp_path / 'mine'}", *only])
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["checks"]["tiles"]["status"] in ("met", "missed")
    table = capsys.readouterr().out
    assert "| tests | skipped | 0 | it needs a GPU |" in table
    assert "| triton | skipped | 0 | it needs a GPU or TRITON_INTERPRET=1 |" in table
    assert (tmp_path / "report.md").read_text() in table


def test_a_missing_package_or_too_little_time_is_named():
    check = Check("x", [], None, 30, ["nvidia_absent.dali"])
    assert session.find_skip_reason(check, "cuda", 99) == "it needs nvidia_absent.dali"
    assert "--only y" in session.find_skip_reason(Check("y", [], None, 30), "cuda", 3)


def test_every_benchmark_names_its_backend(tmp_path):
    triton, *others = checks.list_checks(
        inputs.Inputs(tmp_path, inputs.GPU_SCALE, None, None), "cuda"
    )
    assert triton.name == "triton" and "nvidia.dali" not in triton.requirements
    for check in others:
        assert check.name == "tests" or re.search(r"data\.backend=(?!auto)", str(check.command))


def test_a_generated_video_is_h264_at_a_constant_frame_rate(tmp_path):
    inputs.write_video(tmp_path / "a.mp4", (16, 24), 60)
    with av.open(tmp_path / "a.mp4") as container:
        stream = container.streams.video[0]
        assert (stream.codec.name, stream.frames, stream.average_rate) == ("h264", 60, 30)
        assert stream.duration * stream.time_base == 2


def test_one_video_is_packed_as_distinct_records(tmp_path):
    inputs.write_video(tmp_path / "a.mp4", (16, 24), 5)
    scale = inputs.CPU_SCALE._replace(video_count=3)
    datasets = inputs.Inputs(tmp_path, scale, None, str(tmp_path / "a.mp4"))
    datasets.write_pack("jpeg_pack")
    pack = open_videos(datasets.get_pack_path("jpeg_pack"))
    assert (len(pack), pack.codec, pack.video(2).length) == (3, "jpeg", 5)
    assert not datasets.photos.exists()


@pytest.mark.parametrize(
    ("targets", "status", "summary"),
    [
        ({"dali": 5}, "met", "on 4 cores; dali 20,000: 5.000x (target 5x)"),
        ({"dali": 5, "synthetic": 0.95}, "missed", "synthetic 125,000: 0.800x (target 0.95x)"),
        ({"timm": 2}, "skipped", "timm not run: absent"),
        ({"timm": 2, "synthetic": 0.8}, "met", "timm not run: absent; synthetic"),
        ({}, "measured", "100,000 samples/s with the triton backend"),
    ],
)
def test_ratios_are_compared_with_their_targets(targets, status, summary):
    results = {
        "headrace": {"rate": 100_000},
        "dali": {"rate": 20_000, "speedup": 5},
        "synthetic": {"rate": 125_000, "speedup": 0.8},
    }
    report = {"backend": "triton", "cpus": [0, 1, 2, 3], "results": results}
    output = json.dumps(report | {"unavailable": {"timm": "absent"}}, indent=2)
    outcome = outcomes.evaluate_ratios(targets, f"[native] warning\n{output}\n[native] exit\n")
    assert outcome.status == status and summary in outcome.summary


def test_a_failing_triton_case_leaves_the_other_figures(capsys):
    rates = {"rate": 2000, "rounds": [1000, 3000], "core_count": 4, "cached": False}
    kernel_ms = {"Memcpy HtoD": 0.5, "decode": 0.25, "resize": 0.125}
    triton_rates.run_cases(
        {
            "train": lambda: rates | {"first_batch_seconds": 2},
            "video": lambda: 1 / 0,
            "kernels": lambda: {"kernel_ms": kernel_ms, "batch_size": 256},
        }
    )
    outcome = outcomes.evaluate_triton(capsys.readouterr().out)
    assert outcome[:2] == ("failed", "samples/s: train 2,000; failed: video")
    text = format_report(
        {
            "hardware": {"gpus": 1, "gpu": "G", "cpu": "C", "cores": 16},
            "versions": {"torch": "2"},
            "photos": "generated",
            "videos": "generated",
            "seconds": 9,
            "checks": {"triton": outcome._asdict() | {"seconds": 9}},
        }
    )
    assert "| train | 2,000 | 1,000-3,000 | 4 | off | 2.0 |" in text
    assert "| All, without copies | 0.375 |" in text
    assert "- Case video failed: division by zero" in text


@pytest.mark.parametrize(
    ("names", "expected"),
    [(["tests", "a"], {"a"}), (["a", "b"], {"a", "b"}), (["a"], set())],
)
def test_networks_precompile_only_in_parallel(tmp_path, monkeypatch, names, expected):
    (tmp_path / "touch.py").write_text("import sys; open(sys.argv[1], 'x')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(session, "_get_gpu_bytes", lambda: 80 << 30)

    def list_compiled(output):
        return Outcome("measured", "", {path.stem for path in tmp_path.glob("*.compiled")})

    base = Check("tests", ["this"], list_compiled, 30, is_timed=False)
    selected = [
        replace(base, name=name, precompile=["touch", f"{name}.compiled"], is_timed=True)
        if name != "tests"
        else base
        for name in names
    ]
    runner = session.CheckRunner(selected, None, "cuda", tmp_path, time.monotonic() + 99)
    compiled = {check.name: runner.run(check).details for check in selected}
    assert compiled["a"] == expected


@pytest.mark.parametrize(
    ("code", "left", "status", "summary"),
    [
        ("import time; time.sleep(60)", 99, "failed", "stopped after"),
        ("import time; time.sleep(60)", 0.2, "skipped", "stopped after"),
        ("import os; os.abort()", 99, "failed", "status -6"),
        ("raise SystemExit('no memory')", 99, "failed", "status 1, see x.log: no memory"),
        ("import os; print(7, flush=True); os.abort()", 99, "failed", "status -6; 7"),
        ("print(7)", 99, "measured", "7"),
    ],
)
def test_a_crash_or_a_hang_costs_only_its_check(tmp_path, monkeypatch, code, left, status, summary):
    (tmp_path / "trial.py").write_text(code)
    monkeypatch.chdir(tmp_path)
    seconds = 0.5 if "sleep" in code else 30
    check = Check("x", ["trial"], lambda text: Outcome("measured", str(json.loads(text))), seconds)
    outcome = session.run_check(check, left, tmp_path / "x.log")
    assert outcome.status == status and re.match(summary, outcome.summary)


def test_pytest_s_results_are_listed_by_name(tmp_path):
    (tmp_path / "test_trial.py").write_text(
        "import pytest\n"
        "def test_good(): assert True\n"
        "def test_bad(): assert 1 == 2\n"
        "def test_absent(): pytest.skip('needs two GPUs')\n"
    )
    (tmp_path / "test_optional.py").write_text("import absent_package")
    results = tmp_path / "results.xml"
    command = ["pytest", tmp_path, "-p", "no:cacheprovider", f"--junitxml={results}"]
    command += ["--continue-on-collection-errors", f"--rootdir={tmp_path}"]
    check = Check("tests", command, lambda _: outcomes.evaluate_tests(results), 60)
    outcome = session.run_check(check, 60, tmp_path / "tests.log")
    assert outcome[:2] == ("failed", "1 passed, 1 failed, 2 skipped")
    assert outcome.details["skipped"] == {
        "test_trial.test_absent": "needs two GPUs",
        "test_optional": "No module named 'absent_package'",
    }


@pytest.mark.parametrize("name", ["report.md", "report.json"])
def test_a_report_of_another_program_is_kept(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(SystemExit, match=f"{name} exists, and is not an earlier output"):
        check_gpu.main([str(tmp_path), "--device=cpu"])
    assert (tmp_path / name).read_text() == "{}"
