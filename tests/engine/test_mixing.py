from itertools import product

import pytest
import torch

from headrace.engine.errors import RunError
from headrace.engine.mixing import MixConfig
from headrace.engine.seeding import seed_everything


@pytest.mark.parametrize("shape", [(3, 9, 14), (3, 2, 9, 14)])
@pytest.mark.parametrize("keys", [{"mixup": 0.8}, {"cutmix": 1}, {"mixup": 0.2, "cutmix": 1}])
def test_targets_give_each_image_its_share_of_the_pixels(keys, shape):
    shades = torch.tensor([1.0, 10, 100, 1000])
    inputs = shades.view(4, *[1] * len(shape)).expand(4, *shape).clone()
    original, own_shares = inputs.clone(), []
    for seed in range(40):
        seed_everything(torch.device("cpu"), seed)
        mixed, targets = MixConfig(**keys).apply(inputs, torch.eye(4))
        torch.testing.assert_close(mixed.flatten(1).mean(1), targets @ shades, rtol=1e-4, atol=0)
        torch.testing.assert_close(targets.sum(1), torch.ones(4))
        own_shares.append(targets.diag().mean())
    assert torch.equal(inputs, original)
    assert 0.4 < torch.stack(own_shares).mean() < 0.8


def test_probability_leaves_some_batches_alone():
    seed_everything(torch.device("cpu"), 0)
    config, inputs = MixConfig(mixup=1, probability=0.25), torch.rand(2, 3, 4, 4)
    mixed = sum(config.apply(inputs, torch.eye(2))[0] is not inputs for _ in range(400))
    assert 70 < mixed < 130


@pytest.mark.parametrize("keys", [{"mixup": 50}, {"cutmix": 50}])
@pytest.mark.parametrize("repeats", [2, 3, 5])
def test_repeats_are_mixed_with_other_samples_at_any_batch_offset(keys, repeats):
    seed_everything(torch.device("cpu"), 0)
    for row_count, position in product(range(repeats + 1, 3 * repeats), range(2 * repeats)):
        samples = torch.arange(position, position + row_count) // repeats
        inputs = samples.float().view(-1, 1, 1, 1).expand(-1, 1, 8, 8)
        mixed, targets = MixConfig(**keys).apply(inputs, torch.eye(8)[samples], repeats, position)
        assert (targets > 0).sum(1).tolist() == [2] * row_count
        torch.testing.assert_close(mixed.flatten(1).mean(1), targets @ torch.arange(8.0))


def test_repeats_that_span_ranks_are_mixed_with_other_samples(make_run, data, tmp_path):
    files = sorted((data / "train").glob("*/*.jpg"))[:40]
    list_path = tmp_path / "one_class_per_image.txt"
    list_path.write_text("".join(f"{path} {label}\n" for label, path in enumerate(files)))
    run = make_run(
        *(f"data.train={list_path}", f"data.val={list_path}", "data.batch_size=8"),
        *("data.repeats=3", "mix.mixup=50", "hooks=[{kind: 'toys:Record'}]"),
    ).finish(2)
    targets = torch.cat([seen["targets"] for seen in run.seen()])
    assert (targets > 0).sum(1).tolist() == [2] * 80


def test_batch_of_one_repeated_sample_is_refused(make_run):
    with pytest.raises(RunError, match=r"data\.repeats=12, a per-rank batch of 12"):
        make_run("data.repeats=12", "mix.cutmix=1").train()
