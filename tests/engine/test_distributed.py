import contextlib
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
import torch
from runs import assert_same_end, free_port, is_running, wait_until
from torch.testing import assert_close

from headrace.engine.distributed import choose_device
from headrace.engine.errors import RunError
from headrace.engine.launch import node_rank, read_hostfile, relaunch, slurm_environment
from headrace.pipelines import resources

TRAIN = ("-m", "headrace.tools.train")


@pytest.fixture
def launch():
    started = []

    def launch(*arguments, wrapper=()):
        started.append(psutil.Popen([*wrapper, sys.executable, *map(str, arguments)]))
        return started[-1]

    yield launch
    for process in started:
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in [*process.children(True), process]:
                member.kill()


@pytest.mark.parametrize(
    "keys", [["model.args.bn=false"], ["model.name=toys:TwoHeads", "method.kind=toys:BothHeads"]]
)
def test_ranks_and_accumulation_give_the_same_weights(make_run, keys):
    expected = make_run(*keys).train().network.state_dict()
    for ranks, accumulate in [(1, 3), (2, 1), (3, 2)]:
        run = make_run(*keys, f"train.accumulate={accumulate}").finish(ranks)
        assert_close(run.load()["model"], expected, rtol=0, atol=1e-6)


def test_bn_statistics_are_kept_per_rank_and_scored_as_their_mean(make_run):
    saved = make_run().finish(2).load()
    first, second = (rank["raw"]["1.running_mean"] for rank in saved["ranks"])
    assert not torch.equal(first, second)
    for weights in (saved["model"], saved["scored"]["raw"]["default"]):
        assert_close(weights["1.running_mean"], (first + second) / 2)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_sync_bn_over_nccl_equals_one_gpu(make_run):
    keys = ("run.device=cuda", "train.precision=fp32", "distributed.sync_bn=true")
    one, two = (make_run(*keys).finish(ranks).load()["model"] for ranks in (1, 2))
    assert_close(two, one, rtol=0, atol=5e-3)


@pytest.mark.parametrize(
    ("override", "message"),
    [("data.batch_size=9", "does not divide among 2"), ("distributed.sync_bn=true", "needs GPUs")],
)
def test_what_cannot_run_on_these_ranks_is_refused(make_run, override, message):
    run = make_run(override)
    assert run.start(2).wait(30) == [1, 1] and message in run.errors()


def test_two_torchrun_nodes_train_together_and_die_together(make_run, launch):
    run, port = make_run("train.epochs=999"), free_port()
    torchrun = ("-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1")
    nodes = [
        launch(*torchrun, f"--master-port={port}", f"--node-rank={node}", *TRAIN, *run.argv())
        for node in range(2)
    ]
    wait_until((run.folder / "last.pt").exists, 180)
    family = [member for node in nodes for member in (node, *node.children(True))]
    nodes[1].children()[0].kill()
    wait_until(lambda: not any(map(is_running, family)), 30)
    assert 0 not in [node.wait() for node in nodes]
    assert len(run.load()["ranks"]) == 2


def test_with_restarts_a_job_finishes_by_itself(make_run, launch, tmp_path):
    hooks = (
        f"hooks=[{{kind: 'toys:Strike', step: 9, rank: 1, name: SIGKILL, marker: {tmp_path}/x}}]"
    )
    run = make_run(hooks)
    assert launch(*TRAIN, *run.argv(), "--processes=2", "--restarts=1").wait(240) == 0
    assert (tmp_path / "x").exists()
    assert_same_end(run, make_run(hooks).finish(2))


def test_a_hostfile_launch_under_nohup_ignores_sighup_and_passes_on_sigusr1(
    make_run, launch, tmp_path
):
    (tmp_path / "hosts").write_text("localhost slots=8\n")
    run = make_run("train.epochs=999", "val.every=999 epochs")
    job = launch(
        *TRAIN,
        *run.argv(),
        f"--hostfile={tmp_path}/hosts",
        f"--port={free_port()}",
        "--processes=2",
        wrapper=["nohup"],
    )
    wait_until(run.lines, 180)
    job.send_signal(signal.SIGHUP)
    line_count = len(run.lines())
    wait_until(lambda: len(run.lines()) > line_count + 10 or not is_running(job))
    assert is_running(job)
    job.send_signal(signal.SIGUSR1)
    assert job.wait(30) != 0
    assert run.load()["step"] >= run.lines()[-1]["step"]


def test_a_hostfile_is_matched_by_whole_names(tmp_path):
    path = tmp_path / "hosts"
    path.write_bytes(b"\xef\xbb\xbfnode10 slots=8\r\n\r\n# spare\r\nnode1.lab # new\r\nnode2\r\n")
    hosts = read_hostfile(path)
    assert [node_rank(hosts, name, path) for name in ("node10", "node1", "node2.lab")] == [0, 1, 2]
    with pytest.raises(RunError, match="node3"):
        node_rank(hosts, "node3", path)


@pytest.mark.parametrize(
    ("content", "expected_hosts"),
    [
        ("node1:8\nnode2:8:ifhn=ib2\n", ["node1", "node2"]),  # MPICH
        ("me@node1 slots=8\nme@node2 slots=8\n", ["node1", "node2"]),  # Open MPI
        ("node1\nnode1\nnode2\nnode2\n", ["node1", "node2"]),  # PBS
        ("NODE1.Lab.\nNODE2.Lab.\n", ["node1.lab", "node2.lab"]),
        ("192.0.2.1:8\n127.0.0.1:8\n", ["192.0.2.1", "127.0.0.1"]),
        ("[2001:DB8::1]:8\nnode2\n2001:db8::3\n", ["2001:db8::1", "node2", "2001:db8::3"]),
    ],
)
def test_hostfile_formats(tmp_path, content, expected_hosts):
    path = tmp_path / "hosts"
    path.write_text(content)
    assert read_hostfile(path) == expected_hosts
    assert node_rank(expected_hosts, "Node2", path) == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [("node1\n".encode("utf-16"), "not UTF-8"), (b"node1\n" * 200_000, "size limit")],
    ids=["utf-16", "oversized"],
)
def test_invalid_hostfiles_are_rejected(tmp_path, content, message):
    (tmp_path / "hosts").write_bytes(content)
    with pytest.raises(RunError, match=f"hosts .*{message}"):
        read_hostfile(tmp_path / "hosts")


@pytest.mark.parametrize(
    ("device_count", "variables", "expected_index"),
    [
        (4, {}, 3),
        (2, {}, None),
        (1, {}, None),
        (2, {"SLURM_LOCALID": "0", "TORCHELASTIC_RUN_ID": "none"}, None),
        (1, {"SLURM_LOCALID": "3"}, 0),
        (1, {"CUDA_VISIBLE_DEVICES": "3"}, 0),
    ],
)
def test_local_rank_3_needs_its_own_gpu(monkeypatch, device_count, variables, expected_index):
    monkeypatch.setattr(os, "environ", {"LOCAL_RANK": "3"} | variables)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: device_count)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    if expected_index is None:
        with pytest.raises(RunError, match=f"LOCAL_RANK=3, but the GPU count is {device_count}"):
            choose_device("auto")
    else:
        assert choose_device("auto") == torch.device("cuda", expected_index)


def test_ranks_that_report_one_gpu_all_stop(make_run):
    assert make_run("hooks=[{kind: 'toys:ReportGpu', gpus: [a, b]}]").finish(2).load()["step"] == 12
    run = make_run("hooks=[{kind: 'toys:ReportGpu', gpus: [a, b, a]}]")
    assert run.start(3).wait(30) == [1] * 3
    assert run.errors().count("ranks 0 and 2 both use a") == 3


@pytest.mark.parametrize(
    ("bind_list", "variables", "expected_count"),
    [
        ("", {}, 4),  # --cpu-bind=none
        ("0x03,0x0C,0x30,0xC0", {}, 1),
        ("0x0F,0xF0,0x0F,0xF0", {}, 2),  # --cpu-bind=sockets
        ("0x0F*3,0xF0", {}, 3),
        ("0xFF", {}, 4),
        ("0x03,0x0C,0x30,0xC0", {"TORCHELASTIC_RUN_ID": "none"}, 4),
    ],
)
def test_ranks_that_share_an_affinity_mask(monkeypatch, bind_list, variables, expected_count):
    environment = {"LOCAL_WORLD_SIZE": "4", "LOCAL_RANK": "1", "SLURM_CPU_BIND_LIST": bind_list}
    monkeypatch.setattr(os, "environ", environment | variables)
    assert resources._count_ranks_sharing_affinity() == expected_count


def srun_environment(rank, size, port):
    step = {"NUM_TASKS": size, "TASKS_PER_NODE": size, "NODELIST": "localhost"}
    task = {"PROCID": rank, "LOCALID": rank, "NODEID": 0, "JOB_ID": 7}
    task |= {f"STEP_{name}": value for name, value in step.items()}
    return {f"SLURM_{name}": str(value) for name, value in task.items()} | {"MASTER_PORT": port}


def test_tasks_with_sruns_variables_train_together(make_run):
    assert len(make_run().finish(2, environment=srun_environment).load()["ranks"]) == 2


def test_slurm_steps_get_distinct_ports():
    variables = srun_environment(0, 2, None)
    del variables["MASTER_PORT"]
    steps = [
        variables | {"SLURM_JOB_ID": str(job_id), "SLURM_STEP_ID": str(step_id)}
        for job_id in range(9990, 10010)
        for step_id in range(100)
    ]
    assert len({slurm_environment(step)["MASTER_PORT"] for step in steps}) == len(steps)


def test_slurm_steps_with_one_port_do_not_form_one_world(make_run):
    def make_environment(rank, size, port):
        return srun_environment(rank, size, port) | {"SLURM_STEP_ID": rank}

    run = make_run("distributed.timeout=2").start(2, environment=make_environment)
    assert run.wait(30) == [1, 1] and "Traceback" not in run.errors()
    assert not run.folder.exists()


def test_slurms_compressed_lists():
    variables = srun_environment(9, 11, "1") | {
        "SLURM_STEP_NODELIST": "r[2-3]gpu[03-04,11],big1",
        "SLURM_STEP_TASKS_PER_NODE": "4(x2),3",
        "SLURM_NODEID": "2",
    }
    found = slurm_environment(variables)
    assert (found["MASTER_ADDR"], found["LOCAL_WORLD_SIZE"], found["RANK"]) == ("r2gpu03", "3", "9")
    assert slurm_environment(variables | {"RANK": "0"}) == {}


@pytest.mark.parametrize("hostfile", [None, Path("hosts")])
def test_a_launcher_under_several_srun_tasks_is_refused(monkeypatch, hostfile):
    for name, value in srun_environment(1, 2, "1").items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(RunError, match="a job of its own"):
        relaunch([], 2, hostfile, 29500, 0)
