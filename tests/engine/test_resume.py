import os
import random
import resource
import shutil
import signal
import threading
import time

import psutil
import pytest
import torch
from runs import assert_same_end, is_running, wait_until

from headrace.engine.errors import RunError, Stopped
from headrace.engine.hooks import saving

EVERYTHING = (
    *("model.args.dropout=0.2", "mix={mixup: 0.4, cutmix: 1}", "ema.decay=0.9"),
    *("val.calibration_batches=2", "train.accumulate=2", "run.save_every=5 steps"),
    "data.stages=[{size: 12, until: 4 steps}]",
)


def struck_and_unbroken(make_run, tmp_path, template, *overrides):
    """Two runs whose `template` names a marker. Only the first finds it missing, and strikes."""
    return (
        make_run(template.replace("MARKER", str(marker)), *overrides)
        for marker in (tmp_path / "struck", tmp_path)
    )


def strike(step, name, rank=0):
    return (
        f"hooks=[{{kind: 'toys:Strike', step: {step}, name: {name}, rank: {rank}, marker: MARKER}}]"
    )


@pytest.mark.parametrize(
    ("step", "name", "extra"),
    [
        (1, "SIGINT", "optimizer.name=adamw"),
        (5, "SIGUSR1", "optimizer.name=rmsprop"),
        (6, "SIGTERM", "schedule={name: plateau, patience: 0}"),
        (7, "SIGTERM", "train.precision=fp16"),
        (12, "SIGTERM", "schedule.hold=3 steps"),
    ],
)
def test_a_signal_saves_at_once_and_the_resume_is_exact(make_run, tmp_path, step, name, extra):
    run, unbroken = struck_and_unbroken(make_run, tmp_path, strike(step, name), *EVERYTHING, extra)
    with pytest.raises(Stopped) as stop:
        run.train()
    assert (stop.value.code, run.load()["step"]) == (128 + signal.Signals[name], step)
    run.train(), unbroken.train()
    assert_same_end(run, unbroken)


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_signal_to_one_rank_in_validation(make_run, tmp_path, ranks):
    task = f"task={{kind: 'toys:StrikeInValidation', rank: {ranks - 1}, marker: MARKER}}"
    run, unbroken = struck_and_unbroken(make_run, tmp_path, task, "data.val_batch_size=3")
    assert run.start(ranks).wait() == [143] * ranks
    assert (run.load()["step"], run.lines("val")) == (6, [])
    assert_same_end(run.finish(ranks), unbroken.finish(ranks))


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_interruptions_at_random_moments(make_run, ranks):
    overrides = (*EVERYTHING, "train.epochs=8", "hooks=[{kind: 'toys:Dawdle'}]")
    run, rng = make_run(*overrides), random.Random(ranks)
    for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL):
        logged = len(run.lines())
        run.start(ranks)
        wait_until(lambda logged=logged: len(run.lines()) > logged + 1)
        time.sleep(rng.uniform(0, 0.1))
        family = [child for r in run.ranks for child in psutil.Process(r.pid).children(True)]
        os.killpg(rng.choice(run.ranks).pid, number)
        assert 0 not in run.wait(30)
        wait_until(lambda family=family: not any(map(is_running, family)), 10)
    assert "Traceback" not in run.errors()
    assert_same_end(run.finish(ranks), make_run(*overrides).finish(ranks))


def test_a_run_stopped_on_two_ranks_and_resumed_on_four_sees_each_sample_once(make_run, tmp_path):
    hooks = strike(2, "SIGTERM", rank=1).replace("]", ", {kind: 'toys:Record'}]")
    run, alone = struck_and_unbroken(make_run, tmp_path, hooks, "train.epochs=1")
    assert run.start(2).wait() == [143, 143]
    assert 0 < run.load()["step"] < 6
    run.finish(4), alone.train()
    ours, theirs = (torch.cat([seen["inputs"] for seen in r.seen()]) for r in (run, alone))
    assert torch.equal(ours, theirs) and len(ours.unique(dim=0)) == 72
    assert run.load()["hooks"]["hooks.1"] == {"steps": 6}


@pytest.mark.parametrize("allreduce", ["plain", "fp16", "bf16", "powersgd"])
def test_each_allreduce_hook_trains_and_resumes_exactly(make_run, tmp_path, allreduce):
    if allreduce == "bf16" and not torch.distributed.is_nccl_available():
        pytest.skip("torch refuses this hook in builds without NCCL")
    keys = f"distributed={{allreduce: {allreduce}, powersgd_start: 2, powersgd_rank: 2}}"
    run, unbroken = struck_and_unbroken(
        make_run, tmp_path, strike(8, "SIGTERM"), keys, "train.epochs=6"
    )
    assert run.start(3).wait() == [143] * 3
    assert bool(run.load()["ranks"][2]["allreduce"].get("error_dict")) == (allreduce == "powersgd")
    assert_same_end(run.finish(3), unbroken.finish(3))
    assert run.load("best.pt")["history"][-1]["score"] > 60
    assert run.finish(2, "train.epochs=7").load()["step"] == 42


def test_only_length_logging_and_location_may_change(make_run, data, tmp_path):
    run = make_run()
    run.train()
    before = {path: path.read_bytes() for path in run.folder.iterdir()}
    with pytest.raises(RunError, match=r"optimizer\.lr was 0\.05, and is now 0\.01"):
        run.train("optimizer.lr=0.01")
    with pytest.raises(RunError, match=r"data\.train: .* other samples"):
        run.train(f"data.train={data}/val")
    with pytest.raises(RunError, match=r"data\.val: .* this run's scores"):
        run.train(f"data.val={data}/train")
    with pytest.raises(RunError, match=r"train\.epochs: .* past the 6"):
        run.train("train.epochs=1")
    assert {path: path.read_bytes() for path in run.folder.iterdir()} == before

    moved = shutil.copytree(data / "train", tmp_path / "moved")
    changes = ("train.epochs=3", "data.workers=2", "run.log_every=1 step", f"data.train={moved}")
    assert run.train(*changes).step == 18
    lines = run.lines()
    assert run.train(*changes).step == 18 and run.lines() == lines


def test_memory_and_validation_settings_may_change(make_run, tmp_path):
    run, uninterrupted = struck_and_unbroken(
        make_run, tmp_path, strike(4, "SIGTERM"), "model.args.bn=false"
    )
    with pytest.raises(Stopped):
        run.train()
    run.train("train.accumulate=3", "data.val_batch_size=2", "val.every=5 steps")
    uninterrupted.train()
    assert [line["step"] for line in run.lines("val")] == [5, 10, 12]
    torch.testing.assert_close(run.load()["model"], uninterrupted.load()["model"])


def test_a_start_that_failed_without_results_can_be_corrected(make_run):
    run = make_run("train.epochs=1", "run.log_every=5 steps")
    with pytest.raises(RunError, match="non-finite"):
        run.train("optimizer.lr=1e30")
    assert run.train().step == 6


def test_a_folder_is_claimed_before_its_first_checkpoint(make_run):
    run = make_run("train.epochs=999", "val.every=999 epochs", "hooks=[{kind: 'toys:Dawdle'}]")
    run.start(1)
    wait_until(run.lines)
    with pytest.raises(RunError, match="another job is running"):
        run.train()
    run.kill(), run.wait()
    with pytest.raises(RunError, match=r"run\.seed was 0, and is now 1"):
        run.train("run.seed=1")


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl", "last.pt", "trace.json"])
def test_the_users_own_files_are_never_overwritten(make_run, name):
    run = make_run()
    run.folder.mkdir()
    (run.folder / name).write_text("# mine")
    with pytest.raises(RunError, match=name):
        run.train()
    assert (run.folder / name).read_text() == "# mine"


def test_a_dead_decoder_ends_every_rank_with_the_cause(make_run):
    run = make_run("train.epochs=999", "val.every=999 epochs", "data.cache=false").start(2)
    wait_until(run.lines)
    for worker in psutil.Process(run.ranks[1].pid).children():
        worker.kill()
    assert run.wait(30) == [1, 1]
    first, second = [line for line in run.errors().splitlines() if line.startswith("error")]
    assert "worker" in first and "another rank has ended" in second


def test_a_full_disk_leaves_the_previous_checkpoint(make_run):
    run = make_run()
    run.train()
    good = (run.folder / "last.pt").read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    # Writes past this limit fail as they do on a full disk.
    def write_to_small_disk(*arguments, write=saving.write_checkpoint):
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(good) // 2, limits[1]))
        try:
            write(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(saving, "write_checkpoint", write_to_small_disk)
        with pytest.raises(RunError, match=r"cannot write .*\.pt: File too large"):
            run.train("train.epochs=3")
    assert (run.folder / "last.pt").read_bytes() == good
    assert list(run.folder.glob(".*partial")) == []
    assert run.train("train.epochs=3").step == 18


def test_training_goes_on_during_a_slow_write(make_run, monkeypatch):
    run = make_run("run.save_every=4 steps", "val.every=9 epochs", "hooks=[{kind: 'toys:Record'}]")
    written = {}

    def write_late(checkpoint, path, write=saving.write_checkpoint):
        if checkpoint["step"] == 4:
            assert threading.current_thread() is not threading.main_thread()
            wait_until((run.folder / "seen-007-0.pt").exists, 20)
            written.update(checkpoint["model"])
        write(checkpoint, path)

    monkeypatch.setattr(saving, "write_checkpoint", write_late)
    run.train()
    assert torch.equal(written["0.weight"], run.seen()[4]["weights"]["0.weight"])


def test_a_damaged_checkpoint_is_named_and_best_pt_can_stand_in(make_run):
    run, unbroken = make_run("train.epochs=5"), make_run("train.epochs=5")
    run.train(), unbroken.train()
    last = run.folder / "last.pt"
    last.write_bytes(last.read_bytes()[:5000])
    with pytest.raises(RunError, match=r"last\.pt is damaged"):
        run.train()
    last.unlink()
    with (run.folder / "metrics.jsonl").open("a") as file:
        file.write('{"phase": "tra')
    run.train()
    assert_same_end(run, unbroken)


def test_a_deleted_best_pt_is_replaced_by_the_best_remaining_weights(make_run, caplog):
    run = make_run("train.epochs=1", "run.log_every=9 epochs")
    run.train()
    checkpoint = run.load()
    checkpoint["history"].insert(0, checkpoint["history"][0] | {"step": 1, "score": 101.0})
    torch.save(checkpoint, run.folder / "last.pt")
    with pytest.raises(RunError, match=r"best\.pt and last\.pt are from different runs"):
        run.train()
    (run.folder / "best.pt").unlink()
    run.train()
    assert run.load("best.pt")["step"] == 6

    (run.folder / "best.pt").unlink()
    torch.save(checkpoint | {"scored": None}, run.folder / "last.pt")
    run.train("train.epochs=2")
    score = run.lines("val")[-1]["top1"]
    assert run.load("best.pt")["step"] == 12
    assert f"Best top1: {score:.2f}, at step 12" in caplog.messages[-1]
