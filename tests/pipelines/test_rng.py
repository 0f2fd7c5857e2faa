import numpy as np
import pytest
from scipy import stats

from headrace.pipelines import (
    CenterCrop,
    MultiScaleCrop,
    PadCrop,
    RandomResizedCrop,
    ShortSideJitter,
)
from headrace.pipelines.sampling.rng import RandomStreams, ScalarRandom


def test_a_stream_is_splitmix64():
    """The published outputs for the seed 1234567."""
    rng = RandomStreams(np.array([1234567], np.uint64))
    for expected in (6457827717110365317, 3203168211198807973, 9817491932198370423):
        assert rng.random()[0] == (expected >> 11) / 2**53


def test_values_are_uniform_or_normal_and_uncorrelated():
    rng = RandomStreams.create(0, range(20000))
    first, second = rng.random(), rng.random()
    assert stats.kstest(first, "uniform").pvalue > 0.001
    assert stats.kstest(rng.normal(), "norm").pvalue > 0.001
    correlations = np.corrcoef([first, second, np.roll(first, 1), np.roll(second, 1)])
    assert np.abs(correlations - np.eye(4)).max() < 0.03


def test_the_scalar_view_continues_its_row():
    streams, expected = RandomStreams.create(1, range(5)), RandomStreams.create(1, range(3, 4))
    assert streams.random()[3] == expected.random()[0]
    assert ScalarRandom(streams, 3).random() == expected.random()[0]
    assert streams.select_row(3).random() == expected.random()


@pytest.mark.parametrize(
    "crop", [RandomResizedCrop(), PadCrop(), CenterCrop(), MultiScaleCrop(), ShortSideJitter()]
)
def test_a_crop_does_not_depend_on_its_batch(crop):
    sizes = np.random.default_rng(0).integers(1, 600, (200, 2))
    together = crop.sample_crops(sizes, (30, 40), RandomStreams.create(7, range(200)))
    for row, expected in enumerate(together):
        rng = RandomStreams.create(7, range(row, row + 1))
        assert np.array_equal(crop.sample_crops(sizes[row : row + 1], (30, 40), rng)[0], expected)
    starts, lengths = together[..., 0], together[..., 1]
    assert ((starts >= 0) & (lengths > 0) & (starts + lengths <= sizes)).all()
