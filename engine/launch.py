"""Starting one process per GPU. torchrun does the work; this only tells it where it is."""

import ipaddress
import os
import re
import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import psutil
import torch

from .errors import RunError
from .rendezvous import JOB_ID_VARIABLE

MAX_HOSTFILE_BYTES = 1 << 20


def relaunch(
    arguments: Sequence[str],
    processes: int | str | None,
    hostfile: Path | None,
    port: int,
    restarts: int,
) -> NoReturn:
    """Become torchrun, running `headrace train` with these arguments in each process."""
    if isinstance(processes, int) and processes < 1:
        raise RunError(f"--processes must be positive, not {processes}")
    slurm = slurm_environment(os.environ)
    if slurm and not (hostfile and slurm["LOCAL_WORLD_SIZE"] == "1"):
        raise RunError(
            "each of srun's tasks would start a job of its own. Run one task per GPU without "
            "--all-gpus, --processes and --restarts, or one task per node with --hostfile"
        )
    if not isinstance(processes, int) and not torch.cuda.is_available():
        raise RunError("torch finds no GPU; to use several CPU processes, give --processes N")
    if hostfile:
        hosts = read_hostfile(hostfile)
        rank = node_rank(hosts, socket.gethostname(), hostfile)
        nodes = [f"--nnodes={len(hosts)}", f"--node-rank={rank}"]
        nodes += [f"--master-addr={hosts[0]}", f"--master-port={port}"]
    else:
        nodes = ["--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *nodes]
    command += [f"--nproc-per-node={processes or 'gpu'}", f"--max-restarts={restarts}"]
    # torchrun installs a handler for each listed signal, which would replace nohup's SIG_IGN.
    hangup = "" if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else ",SIGHUP"
    command += [f"--signals-to-handle=SIGTERM,SIGINT,SIGQUIT,SIGUSR1{hangup}"]
    os.execv(sys.executable, [*command, "-m", "--", "headrace.tools.train", *arguments])


def read_hostfile(path: Path) -> list[str]:
    """Return the distinct hosts in order. PBS and LSF repeat a host once per slot."""
    with path.open("rb") as file:
        content = file.read(MAX_HOSTFILE_BYTES + 1)
    if len(content) > MAX_HOSTFILE_BYTES:
        raise RunError(f"{path} exceeds the hostfile size limit of {MAX_HOSTFILE_BYTES:,} bytes")
    try:
        lines = content.decode("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise RunError(f"{path} is not UTF-8 text: {error}") from None
    entries = dict.fromkeys(words[0] for line in lines if (words := line.partition("#")[0].split()))
    return list(dict.fromkeys(map(_parse_host, entries)))


def _parse_host(entry: str) -> str:
    """Return the normalized host of `[user@]host[:slots]`, where host may be an IPv6 address."""
    host = entry.rpartition("@")[2]
    if host.startswith("["):
        host = host[1:].partition("]")[0]
    try:
        return str(ipaddress.IPv6Address(host))
    except ValueError:
        return host.partition(":")[0].rstrip(".").lower()


def node_rank(hosts: Sequence[str], hostname: str, origin: Path) -> int:
    """Return the index of this host, matched by full name, else short name, else IP address."""
    full_name = _parse_host(hostname)
    short_name = full_name.partition(".")[0]
    addresses = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
    matches = (
        [index for index, host in enumerate(hosts) if host in (full_name, "localhost")]
        or [index for index, host in enumerate(hosts) if host.partition(".")[0] == short_name]
        or [index for index, host in enumerate(hosts) if host in addresses]
    )
    if len(matches) != 1:
        raise RunError(
            f"{origin} must list this host, {hostname}, under exactly one name or address; "
            f"{len(matches)} match"
        )
    return matches[0]


def slurm_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that torchrun would set, for a task that srun started directly."""
    tasks = environment.get("SLURM_STEP_NUM_TASKS", "1")
    if tasks == "1" or "RANK" in environment:
        return {}
    # "4(x2),3" is four tasks on each of two nodes, then three.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])
    tasks_per_node = [count for count, nodes in runs for _ in range(int(nodes or 1))]
    # "gpu[03-07,11],big1" starts with gpu03.
    first_host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", environment["SLURM_STEP_NODELIST"]).split(",")[0]
    job_id, step_id = int(environment["SLURM_JOB_ID"]), int(environment.get("SLURM_STEP_ID", "0"))
    # The stride is coprime to the range, and keeps steps away from the ports of consecutive jobs.
    port = 20000 + (job_id + 3821 * step_id) % 10000
    return {
        "RANK": environment["SLURM_PROCID"],
        "WORLD_SIZE": tasks,
        "LOCAL_RANK": environment["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": tasks_per_node[int(environment["SLURM_NODEID"])],
        "MASTER_ADDR": environment.get("MASTER_ADDR", first_host),
        "MASTER_PORT": environment.get("MASTER_PORT", str(port)),
        JOB_ID_VARIABLE: f"{job_id}.{step_id}",
    }
