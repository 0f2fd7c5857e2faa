"""A loader that meets a process group, a fork, threads or pickling after it is built."""

import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from drawn import class_folders, epoch_of

from headrace.pipelines import ImageLoader


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    class_folders(root, 24)
    return root


def create_loader(source, **options):
    defaults = {"workers": 1, "cache": False, "return_index": True, "device": "cpu"}
    return ImageLoader(source, 4, 16, **defaults | options)


def assert_equal_epochs(found, expected):
    assert all(torch.equal(a, b) for a, b in zip(found, expected, strict=True))


def load_as_rank(loader, rank, store_path, results):
    dist.init_process_group("gloo", f"file://{store_path}", rank=rank, world_size=2)
    results.put((rank, len(loader), epoch_of(loader)[2].tolist()))


def test_a_later_process_group_gives_disjoint_shards(source, tmp_path):
    loader, context = create_loader(source), multiprocessing.get_context("fork")
    results = context.Queue()
    for rank in range(2):
        arguments = loader, rank, tmp_path / "store", results
        context.Process(target=load_as_rank, args=arguments).start()
    for rank, length, indices in (results.get(timeout=60) for _ in range(2)):
        expected = epoch_of(create_loader(source, rank=rank, world_size=2))[2].tolist()
        assert (length, indices) == (3, expected)


def test_a_forked_child_and_its_parent_both_continue(source):
    loader, reference = (
        create_loader(source, normalize=False),
        create_loader(source, normalize=False),
    )
    epoch_of(loader), epoch_of(reference)
    expected = epoch_of(reference)

    def continue_in_child():
        torch.set_num_threads(1)
        assert_equal_epochs(epoch_of(loader), expected)

    child = multiprocessing.get_context("fork").Process(target=continue_in_child)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert_equal_epochs(epoch_of(loader), expected)


def test_a_pickled_loader_continues_at_the_same_epoch(source):
    epoch_of(loader := create_loader(source))
    assert_equal_epochs(epoch_of(pickle.loads(pickle.dumps(loader))), epoch_of(loader))


def test_two_threads_each_get_their_epoch(source):
    loader, reference = create_loader(source), create_loader(source)
    with ThreadPoolExecutor(2) as executor:
        epochs = list(executor.map(epoch_of, [iter(loader), iter(loader)]))
    for epoch in epochs:
        assert_equal_epochs(epoch, epoch_of(reference))
