"""A store for the ranks to meet in that holds nothing from before a restart.

torchrun keeps one store through all restarts, so a new rank can read the address of a dead one and
fail to connect. Its restart count cannot tell the attempts apart, because a replaced machine counts
from zero. So the leader numbers each attempt, and tells the number to every rank that asks.
"""

import os
import time
from datetime import timedelta

import torch.distributed as dist

from .errors import RunError

JOB_ID_VARIABLE = "HEADRACE_JOB_ID"
"""Prefixes the store's keys, so that ranks of two jobs with one port never form one world."""


def meet(timeout: timedelta) -> tuple[dist.Store, int, int]:
    """The store, this process's rank, and the number of ranks."""
    try:
        shared, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        store = dist.PrefixStore(f"headrace{os.environ.get(JOB_ID_VARIABLE, '')}", shared)
        attempt = _answer(store, size, timeout) if rank == 0 else _ask(store)
    except dist.DistError as error:
        raise RunError(
            f"rendezvous at MASTER_ADDR={os.environ['MASTER_ADDR']}, "
            f"MASTER_PORT={os.environ['MASTER_PORT']} failed: {str(error).splitlines()[0]}"
        ) from error
    return dist.PrefixStore(f"attempt/{attempt}", store), rank, size


def _ask(store: dist.Store) -> int:
    attempt = int(store.get(f"answer/{store.add('questions', 1)}"))
    store.add(f"joined/{attempt}", 1)
    return attempt


def _answer(store: dist.Store, size: int, timeout: timedelta) -> int:
    attempt, answered = store.add("attempts", 1), 0
    deadline = time.monotonic() + timeout.total_seconds()
    while (joined := 1 + store.add(f"joined/{attempt}", 0)) < size:
        if time.monotonic() > deadline:
            raise RunError(f"only {joined} of {size} ranks started within distributed.timeout")
        while answered < store.add("questions", 0):
            answered += 1
            store.set(f"answer/{answered}", str(attempt))
        time.sleep(0.01)
    return attempt
