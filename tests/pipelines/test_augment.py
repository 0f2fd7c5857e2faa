import itertools
import math
from collections import Counter

import numpy as np
import pytest
import torch
from drawn import class_folders, epoch_of, grey_levels_apart, photo
from PIL import Image
from timm.data import auto_augment as timm_ops
from torchvision.transforms import v2

from headrace.pipelines import DataError, ImageLoader
from headrace.pipelines.augment import (
    AutoAugment,
    ColorJitter,
    Lighting,
    RandAugment,
    RandomErasing,
    TrivialAugment,
    samplers,
)
from headrace.pipelines.augment.augmenter import Augmenter, run_steps
from headrace.pipelines.augment.samplers import Transform
from headrace.pipelines.augment.steps import STEP_WIDTH, Operation, Style
from headrace.pipelines.plan import Plan
from headrace.pipelines.sampling.rng import RandomStreams

SIZE = (60, 80)
FILL = (124, 116, 104)
ALL_POLICIES = [
    RandAugment(probability=1),
    TrivialAugment(),
    AutoAugment(),
    ColorJitter(hue=0.1),
    Lighting(),
    RandomErasing(1),
]
BLENDS = ("Brightness", "Color", "Contrast", "Sharpness")
WARPS = ("Rotate", "ShearX", "ShearY", "TranslateX", "TranslateY")
# From 13.1 Pillow rounds a blend. Before that it truncates, as torchvision and Headrace do.
PILLOW_ROUNDS = Image.blend(Image.new("L", (1, 1)), Image.new("L", (1, 1), 1), 0.75).getbbox()


def create_image(seed=0):
    # Less than the full range, so that autocontrast changes it.
    return photo(*SIZE, seed).point(lambda value: 20 + value * 3 // 4)


def create_step(*values):
    return np.pad(np.array(values, np.float32), (0, STEP_WIDTH - len(values)))


def create_transform_step(transform, strength, limits):
    step = create_step()
    samplers.write_step(step, int(transform), float(strength), limits, SIZE)
    return step


def apply_step(step, image, interpolation="bilinear"):
    style = Style(interpolation, torch.tensor(FILL).float(), torch.empty(0))
    pixels = torch.from_numpy(np.array(image))
    run_steps(pixels[None, None], step[None, None], style)
    return pixels


def sample_steps(policy, count):
    return policy.sample_steps(SIZE, RandomStreams.create(0, range(count)))


def create_augmenter(policies, shape, device="cpu"):
    plan = Plan(1000, 1000, True, 0, 10)
    return Augmenter(policies, plan, shape, "bilinear", [0.5], [0.1], torch.device(device))


def assert_distribution(outcomes, weighted_outcomes):
    """Compare rows of `outcomes` with (row, probability) pairs, within 5 standard deviations."""
    counts, expected = Counter(row.tobytes() for row in outcomes), Counter()
    for row, probability in weighted_outcomes:
        expected[row.tobytes()] += probability * len(outcomes)
    assert counts.keys() <= expected.keys()
    for key, expected_count in expected.items():
        assert abs(counts[key] - expected_count) <= 5 * math.sqrt(expected_count)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("timm_name", timm_ops._RAND_INCREASING_TRANSFORMS)
def test_rand_augment_matches_timm(timm_name, interpolation, monkeypatch):
    name = timm_name.removesuffix("Increasing").removesuffix("Rel")
    is_exact = name in ("Equalize", "Invert", "Posterize", "Solarize", "SolarizeAdd")
    settings = {"img_mean": FILL, "interpolation": Image.Resampling[interpolation.upper()]}
    limits = samplers.RAND_AUGMENT_LIMITS
    for magnitude, sign in [(9, 1), (9, -1), (3, 1), (0, 1), (10, -1)]:
        monkeypatch.setattr(timm_ops, "_randomly_negate", lambda value, sign=sign: sign * value)
        expected = timm_ops.AugmentOp(timm_name, 1, magnitude, settings)(create_image(magnitude))
        step = create_transform_step(Transform[name], sign * magnitude / 10, limits)
        pixels = apply_step(step, create_image(magnitude), interpolation)
        if name in BLENDS and PILLOW_ROUNDS:
            expected = torch.from_numpy(np.array(expected))
            pixels = torch.where(pixels.int() + 1 == expected, expected, pixels)
        tolerance = 0 if is_exact else 1 if name in WARPS else 0.1
        assert grey_levels_apart(pixels, expected) <= tolerance


@pytest.mark.parametrize(
    ("limits", "reference_class", "bin_count"),
    [
        (samplers.TRIVIAL_AUGMENT_LIMITS, v2.TrivialAugmentWide, 31),
        (samplers.AUTO_AUGMENT_LIMITS, v2.AutoAugment, 10),
    ],
)
def test_strengths_match_torchvision(limits, reference_class, bin_count):
    reference = reference_class(interpolation=v2.InterpolationMode.BILINEAR, fill=FILL)
    image = create_image()
    for name in sorted(reference._AUGMENTATION_SPACE.keys() - {"Identity"}):
        for level in (1, bin_count // 3 + 1, bin_count - 1):
            step = create_transform_step(Transform[name], level / (bin_count - 1), limits)
            table = reference._AUGMENTATION_SPACE[name][0](bin_count, *SIZE)
            magnitude = 0.0 if table is None else float(table[level])
            # Warps are sampled with both signs, so their direction is only a convention.
            candidates = [
                reference._apply_image_or_video_transform(
                    image, name, sign * magnitude, reference.interpolation, reference._fill
                )
                for sign in ((1, -1) if name in WARPS else (1,))
            ]
            pixels = apply_step(step, image)
            difference = min(grey_levels_apart(pixels, expected) for expected in candidates)
            assert difference <= 1, (name, level)


def test_rand_augment_samples_transforms_and_signs_uniformly():
    steps = sample_steps(RandAugment(7, magnitude_std=0, layers=2, probability=0.6), 20000)
    expected = [
        (create_transform_step(transform, strength, samplers.RAND_AUGMENT_LIMITS), 0.6 / 30)
        for transform, strength in itertools.product(Transform, (0.7, -0.7))
    ]
    assert_distribution(steps.reshape(-1, STEP_WIDTH), [*expected, (create_step(), 0.4)])
    is_empty = steps[:, :, 0] == Operation.NONE
    assert is_empty[is_empty[:, 0], 1].all()


def test_rand_augment_magnitudes_are_normal_and_clipped():
    steps = sample_steps(RandAugment(9, magnitude_std=1, probability=1), 30000)
    magnitudes = np.abs(steps[steps[:, :, 0] == Operation.BRIGHTNESS][:, 1] - 1) / 0.09
    quantiles = np.quantile(magnitudes, [0.023, 0.159, 0.5, 0.9, 1])
    np.testing.assert_allclose(quantiles, [7, 8, 9, 10, 10], atol=0.12)


def test_trivial_augment_samples_torchvision_transforms_uniformly():
    names = v2.TrivialAugmentWide._AUGMENTATION_SPACE.keys()
    limits = samplers.TRIVIAL_AUGMENT_LIMITS
    expected = [
        (create_transform_step(Transform[name], sign * level / 30, limits), 1 / len(names) / 62)
        for name, sign, level in itertools.product(names - {"Identity"}, (1, -1), range(31))
    ]
    steps = sample_steps(TrivialAugment(), 100000)
    assert_distribution(steps, [*expected, (create_step(), 1 / len(names))])


@pytest.mark.parametrize("name", ["imagenet", "cifar10", "svhn"])
def test_auto_augment_samples_torchvision_sub_policies(name):
    sub_policies = v2.AutoAugment(v2.AutoAugmentPolicy(name))._policies
    limits, weight = samplers.AUTO_AUGMENT_LIMITS, 1 / len(sub_policies) / 2
    expected = []
    for transform, probability, level in itertools.chain(*sub_policies):
        expected.append((create_step(), weight * (1 - probability)))
        for sign in (1, -1):
            step = create_transform_step(Transform[transform], sign * ((level or 0) / 9), limits)
            expected.append((step, weight * probability / 2))
    assert_distribution(sample_steps(AutoAugment(name), 20000).reshape(-1, STEP_WIDTH), expected)


def test_color_jitter_samples_uniform_orders_and_parameters():
    steps = sample_steps(ColorJitter(brightness=1.5, contrast=0, saturation=0.2, hue=0.1), 6000)
    ranges = {
        Operation.BRIGHTNESS: (0, 2.5),
        Operation.SATURATION: (0.8, 1.2),
        Operation.HUE: (-0.1, 0.1),
    }
    orders = np.array(list(itertools.permutations(ranges)), np.float32)
    assert_distribution(steps[:, :, 0], [(order, 1 / 6) for order in orders])
    for operation, (low, high) in ranges.items():
        quantiles = np.quantile(steps[steps[:, :, 0] == operation][:, 1], np.linspace(0, 1, 5))
        np.testing.assert_allclose(quantiles, np.linspace(low, high, 5), atol=(high - low) / 40)
    assert sample_steps(ColorJitter(0, 0, 0), 3).shape == (3, 0, STEP_WIDTH)


@pytest.mark.parametrize("rotation", [-0.5, -0.1, 0, 0.07, 0.4])
def test_hue_matches_torchvision(rotation):
    image = create_image()
    expected = v2.functional.adjust_hue(v2.functional.to_image(image) / 255, rotation) * 255
    pixels = apply_step(create_step(Operation.HUE, rotation), image)
    assert (pixels - expected.permute(1, 2, 0)).abs().max() <= 0.51


@pytest.mark.parametrize("operation", [Operation.EQUALIZE, Operation.AUTOCONTRAST])
def test_histogram_operations_preserve_constant_images(operation):
    image = Image.new("RGB", (9, 7), (10, 200, 30))
    assert grey_levels_apart(apply_step(create_step(operation), image), image) == 0


def test_lighting_has_the_documented_covariance():
    steps = sample_steps(Lighting(0.1), 4000)[:, 0]
    deviations = np.sqrt(np.linalg.eigvalsh(np.cov(steps[:, 1:4].T)))
    np.testing.assert_allclose(deviations, 25.5 * np.array([0.0045, 0.0188, 0.2175]), rtol=0.05)
    expected = np.array(create_image()) + steps[0, 1:4]
    assert np.abs(apply_step(steps[0], create_image()).numpy() - expected).max() <= 0.5001


def test_erasing_writes_one_box_of_standard_noise_at_the_documented_rate():
    pixels = torch.zeros(400, 40, 40, 3, dtype=torch.uint8)
    create_augmenter([RandomErasing()], (40, 40, 3))(pixels, 0, range(400))
    masks = [mask for mask in pixels.any(3) if mask.any()]
    assert len(masks) == pytest.approx(100, abs=25)
    for mask in masks:
        assert mask.sum() == mask.any(0).sum() * mask.any(1).sum()
        assert 0.015 < mask.float().mean() < 0.36
    noise = (pixels[pixels.any(3).bool()] / 255 - 0.5) / 0.1
    assert abs(noise.mean()) < 0.05 and abs(noise.std() - 1) < 0.05


def test_steps_depend_only_on_epoch_and_position():
    augmenter = create_augmenter(ALL_POLICIES, (*SIZE, 3))
    steps = augmenter.sample_steps(2, range(40))
    assert augmenter.step_count == 11
    assert steps.shape == (40, 11, STEP_WIDTH) and steps.dtype == np.float32
    np.testing.assert_array_equal(augmenter.sample_steps(2, range(7, 12)), steps[7:12])
    assert not np.array_equal(augmenter.sample_steps(3, range(40)), steps)


def test_frames_share_steps_and_batching_does_not_change_pixels():
    images = torch.from_numpy(np.stack([create_image(seed) for seed in range(40)]))
    clips = images[:, None].repeat(1, 3, 1, 1, 1)
    create_augmenter(ALL_POLICIES, (3, *SIZE, 3))(clips, 2, range(40))
    image_augmenter = create_augmenter(ALL_POLICIES, (*SIZE, 3))
    for position, image in enumerate(images):
        image_augmenter(image[None], 2, range(position, position + 1))
    for frame in clips.unbind(1):
        assert torch.equal(frame, images)


def test_no_operation_reads_from_the_device():
    pixels = torch.empty(200, 16, 16, 3, dtype=torch.uint8, device="meta")
    create_augmenter(ALL_POLICIES, (16, 16, 3), "meta")(pixels, 0, range(200))
    assert pixels.is_meta


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("augment")
    class_folders(root, 48)
    return root


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("policy", ALL_POLICIES, ids=lambda policy: policy.kind)
def test_backends_agree(image_directory, policy, device):
    pytest.importorskip("nvidia.dali")
    common = {"batch_size": 20, "size": 32, "normalize": False, "repeats": 2}
    (plain, _) = epoch_of(ImageLoader(image_directory, device="cpu", **common))
    (cpu, _) = epoch_of(ImageLoader(image_directory, device="cpu", augment=[policy], **common))
    (dali, _) = epoch_of(
        ImageLoader(image_directory, backend="dali", device=device, augment=[policy], **common)
    )
    assert grey_levels_apart(cpu, dali.cpu()) < 1 < grey_levels_apart(cpu, plain)


def test_repeats_are_decoded_once_and_cropped_independently(image_directory, tmp_path):
    import simplejpeg

    loader = ImageLoader(
        image_directory, 12, 32, workers=0, repeats=3, return_index=True, normalize=False
    )
    decode_calls = []
    with pytest.MonkeyPatch.context() as patch:
        decode = simplejpeg.decode_jpeg
        patch.setattr(
            simplejpeg, "decode_jpeg", lambda *a, **k: decode_calls.append(1) or decode(*a, **k)
        )
        pixels, _, indices = epoch_of(loader)
    assert len(decode_calls) == len(set(indices.tolist())) == 16
    assert torch.equal(indices[::3].repeat_interleave(3), indices)
    assert len(pixels.flatten(1).unique(dim=0)) == 48


def test_balanced_sampling_equalizes_classes_and_reaches_every_sample():
    labels = np.repeat([0, 1, 5], [900, 90, 10])
    plan = Plan(1000, 1000, True, 0, 100).balanced(labels)
    sampled = np.concatenate([plan.indices(epoch, range(1000)) for epoch in range(40)])
    for count in Counter(labels[sampled].tolist()).values():
        assert abs(count - 40000 / 3) < 4 * math.sqrt(40000 * 2 / 9)
    assert len(set(sampled.tolist())) == 1000


def test_balanced_loader(tmp_path):
    for path in class_folders(tmp_path, 120, classes=2)[:54]:
        path.unlink()
    _, targets = epoch_of(ImageLoader(tmp_path, size=8, balanced=True))
    assert 22 < (targets == 0).sum() < 44


def test_training_options_are_rejected_for_evaluation(image_directory):
    for option in ({"augment": [Lighting()]}, {"repeats": 2}, {"balanced": True}):
        with pytest.raises(DataError, match="training only"):
            ImageLoader(image_directory, train=False, **option)
    with pytest.raises(DataError, match="magnitude"):
        RandAugment(magnitude=11)
