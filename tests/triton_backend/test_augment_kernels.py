import numpy as np
import pytest
import torch
from drawn import photo

pytest.importorskip("triton")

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
from headrace.pipelines.augment.steps import STEP_WIDTH, Operation
from headrace.pipelines.backends.triton import launch
from headrace.pipelines.backends.triton.augment import apply_steps
from headrace.pipelines.device import IMAGENET_MEAN, IMAGENET_STD
from headrace.pipelines.plan import Plan

SIZE = (27, 37)
ALL_POLICIES = [
    RandAugment(),
    TrivialAugment(),
    AutoAugment(),
    ColorJitter(hue=0.1),
    Lighting(),
    RandomErasing(0.5),
]
INTEGER_OPERATIONS = [
    Operation.NONE,
    Operation.INVERT,
    Operation.POSTERIZE,
    Operation.SOLARIZE,
    Operation.SOLARIZE_ADD,
    Operation.AUTOCONTRAST,
    Operation.EQUALIZE,
    Operation.ERASE,
]
BLENDS = [Operation.BRIGHTNESS, Operation.CONTRAST, Operation.SATURATION, Operation.SHARPNESS]
# Every operation needs an entry.
PARAMETERS = {
    Operation.NONE: [()],
    Operation.INVERT: [()],
    Operation.POSTERIZE: [(0,), (0xE0,), (0xFF,)],
    Operation.SOLARIZE: [(0,), (100,), (255,), (256,)],
    Operation.SOLARIZE_ADD: [(0,), (99,), (128,)],
    **{operation: [(0,), (0.3,), (1.9,)] for operation in BLENDS},
    Operation.HUE: [(-0.5,), (-0.1,), (0.07,), (0.5,)],
    Operation.SHIFT_COLOR: [(-20.3, 7.5, 300)],
    Operation.AUTOCONTRAST: [()],
    Operation.EQUALIZE: [()],
    Operation.AFFINE: [(0.05, 0.02, -1.3, -0.01, 0.09, -0.8)],
    Operation.ERASE: [(0, 0, 27, 37, 26, 36), (3, 5, 11, 7, 2, 9), (26, 36, 1, 1, 0, 0)],
}


def create_augmenter(policies, size=SIZE, interpolation="bilinear"):
    settings = interpolation, IMAGENET_MEAN, IMAGENET_STD, torch.device("cpu")
    return Augmenter(policies, Plan(1000, 1000, True, 0, 10), (*size, 3), *settings)


def create_pixels(sample_count, frame_count=2, size=SIZE):
    """Alternate low-contrast photos with full-range noise, so that frame statistics differ."""
    rng = np.random.default_rng(0)
    frames = [
        rng.integers(0, 256, (*size, 3), np.uint8)
        if index % 2
        else np.array(photo(*size, index)) // 2 + 20
        for index in range(sample_count * frame_count)
    ]
    return torch.from_numpy(np.stack(frames)).unflatten(0, (sample_count, frame_count))


def create_steps(rows):
    """Return one slot, with a sample for each (operation, *parameters) in `rows`."""
    return np.array([[(*row, *[0] * (STEP_WIDTH - len(row)))] for row in rows], np.float32)


def run_kernels(pixels, steps, style, device):
    steps = np.ascontiguousarray(steps)
    style = style._replace(fill=style.fill.to(device), noise=style.noise.to(device))
    device_steps = torch.from_numpy(steps).to(device)
    return apply_steps(pixels.to(device, copy=True), device_steps, steps, style).cpu()


def assert_kernels_match_torch(pixels, steps, style, device):
    """Compare slot by slot, since a later step can amplify a difference of 1 level."""
    for slot in range(steps.shape[1]):
        slot_steps, expected = steps[:, slot : slot + 1], pixels.clone()
        run_steps(expected, slot_steps, style)
        pixels = run_kernels(pixels, slot_steps, style, device)
        differences = (pixels.int() - expected.int()).abs()
        for step, difference in zip(slot_steps[:, 0], differences, strict=True):
            assert difference.max() <= (0 if step[0] in INTEGER_OPERATIONS else 1), step
    return pixels


def assert_policies_match_torch(policies, pixels, interpolation, device):
    augmenter = create_augmenter(policies, pixels.shape[2:4], interpolation)
    steps = augmenter.sample_steps(0, range(len(pixels)))
    result = run_kernels(pixels, steps, augmenter.style, device)
    assert not torch.equal(result, pixels)
    assert torch.equal(result, assert_kernels_match_torch(pixels, steps, augmenter.style, device))
    augmenter(pixels, 0, range(len(pixels)))
    assert (result.float() - pixels).abs().mean() < 0.1


@pytest.fixture(scope="module")
def style():
    return create_augmenter([RandomErasing()]).style


@pytest.mark.parametrize("operation", Operation, ids=lambda operation: operation.name)
def test_operation_matches_torch(operation, style, triton_device):
    steps = create_steps([(operation, *parameters) for parameters in PARAMETERS[operation]])
    assert_kernels_match_torch(create_pixels(len(steps)), steps, style, triton_device)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_warps_match_torch_at_the_border(interpolation, style, triton_device):
    # A shear of 0.2 and a translation of 2.5 map pixel centers exactly onto the border.
    limits = samplers.Limits(0.2, 135.0, 0.0, 0.0, translation_pixels=2.5, follows_timm=True)
    warps = [Transform[name] for name in ("Rotate", "ShearX", "ShearY", "TranslateX", "TranslateY")]
    steps = np.zeros((len(warps), 1, STEP_WIDTH), np.float32)
    for index, transform in enumerate(warps):
        samplers.write_step(steps[index, 0], int(transform), (-1.0) ** index, limits, SIZE)
    style = style._replace(interpolation=interpolation)
    assert_kernels_match_torch(create_pixels(len(steps)), steps, style, triton_device)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_neutral_parameters_are_the_identity(interpolation, style, triton_device):
    identity_warp = (Operation.AFFINE, 2 / SIZE[1], 0, -1, 0, 2 / SIZE[0], -1)
    blends = [(operation, 1) for operation in BLENDS]
    steps = create_steps([*blends, (Operation.HUE,), (Operation.SHIFT_COLOR,), identity_warp])
    pixels, style = create_pixels(len(steps)), style._replace(interpolation=interpolation)
    assert torch.equal(run_kernels(pixels, steps, style, triton_device), pixels)


def test_histogram_operations_preserve_constant_images(style, triton_device):
    steps = create_steps([(Operation.AUTOCONTRAST,), (Operation.EQUALIZE,)])
    pixels = torch.tensor([0, 100, 255], dtype=torch.uint8).repeat(2, 1, *SIZE, 1)
    assert torch.equal(run_kernels(pixels, steps, style, triton_device), pixels)


@pytest.mark.parametrize("size", [(1, 1), (1, 5), (4, 2), (67, 71)])
def test_frames_smaller_and_larger_than_a_block(size, style, triton_device, monkeypatch):
    monkeypatch.setattr(launch, "IS_INTERPRETED", False)  # Selects the GPU's block sizes.
    operations = [Operation.CONTRAST, Operation.EQUALIZE, Operation.SHARPNESS, Operation.AFFINE]
    steps = create_steps([(operation, *PARAMETERS[operation][-1]) for operation in operations])
    pixels = torch.randint(
        256, (len(steps), 1, *size, 3), generator=torch.Generator().manual_seed(0)
    )
    assert_kernels_match_torch(pixels.to(torch.uint8), steps, style, triton_device)


@pytest.mark.parametrize("policy", ALL_POLICIES, ids=lambda policy: policy.kind)
def test_policy_matches_torch(policy, triton_device):
    assert_policies_match_torch([policy], create_pixels(6, 1), "bicubic", triton_device)


def test_policy_without_steps_is_the_identity(triton_device):
    augmenter, pixels = create_augmenter([ColorJitter(0, 0, 0)]), create_pixels(2)
    steps = augmenter.sample_steps(0, range(2))
    assert torch.equal(run_kernels(pixels, steps, augmenter.style, triton_device), pixels)


@pytest.mark.gpu
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_all_policies_match_torch_at_224_pixels(interpolation):
    pixels = create_pixels(48, 2, (224, 224))
    assert_policies_match_torch(ALL_POLICIES, pixels, interpolation, torch.device("cuda"))


@pytest.mark.gpu
def test_offsets_above_2_gib():
    size = (1024, 1024)
    style = create_augmenter([RandomErasing()], size).style
    operations = [Operation.EQUALIZE, Operation.SHARPNESS]
    last_steps = create_steps([(operation, *PARAMETERS[operation][-1]) for operation in operations])
    last_pixels = create_pixels(len(operations), 1, size)
    empty_count = 2**31 // last_pixels[0].numel() + 1
    steps = np.pad(last_steps, ((empty_count, 0), (0, 0), (0, 0)))
    pixels = torch.cat([last_pixels.new_zeros(empty_count, 1, *size, 3), last_pixels])
    device = torch.device("cuda")
    result = run_kernels(pixels, steps, style, device)
    assert torch.equal(result[empty_count:], run_kernels(last_pixels, last_steps, style, device))
    assert not result[:empty_count].any()
