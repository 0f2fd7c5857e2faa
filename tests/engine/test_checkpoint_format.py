"""Release 0.1.0 wrote checkpoint_v1.pt. Every release must open it, so never make it again."""

import random
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_flatten

from headrace.engine.checkpoint import read_checkpoint, read_tensors, write_checkpoint
from headrace.engine.errors import RunError
from headrace.engine.trained import Trained

VERSION_1 = Path(__file__).with_name("checkpoint_v1.pt")


def test_version_1_gives_the_outputs_that_it_gave():
    trained = Trained(VERSION_1)
    network = trained.network(*trained.choose(None, None))
    [outputs] = network(torch.linspace(-2, 2, 768).view(1, 3, 16, 16)).tolist()
    assert outputs == pytest.approx([-2.41576, 0.63050, 0.21790], abs=1e-4)
    assert trained.class_names == ["a_red", "b_green", "c_blue"]


def test_version_1_resumes(make_run):
    run = make_run(
        "model={name: resnet8, args: {width: 2}}",
        "optimizer={name: adamw, lr: 0.02, weight_decay: 0}",
        *("ema.decay=0.9", "val.calibration_batches=2", "train.epochs=3"),
    )
    run.folder.mkdir()
    shutil.copy(VERSION_1, run.folder / "last.pt")
    run.train()
    assert [line["step"] for line in run.lines("train")] == [14, 16, 18]
    assert run.load()["optimizer"]["head.bias"]["step"] == 18


def test_a_later_version_is_refused_by_number(tmp_path):
    torch.save(torch.load(VERSION_1, weights_only=True) | {"version": 99}, tmp_path / "new.pt")
    with pytest.raises(RunError, match="format version 99"):
        Trained(tmp_path / "new.pt")


def flip_bit(content, bit_index):
    flipped = bytearray(content)
    flipped[bit_index // 8] ^= 1 << bit_index % 8
    return flipped


def count_rejected_flips(original, path, bit_indices):
    """Assert that each flip gives the original values or an error that names `path`."""
    content, rejected_count = original.read_bytes(), 0
    expected, expected_structure = tree_flatten(torch.load(original, weights_only=True))
    for bit_index in bit_indices:
        path.write_bytes(flip_bit(content, bit_index))
        try:
            actual, structure = tree_flatten(read_checkpoint(path))
        except RunError as error:
            assert str(path) in str(error)
            rejected_count += 1
            continue
        assert structure == expected_structure
        for left, right in zip(actual, expected, strict=True):
            assert torch.equal(left, right) if torch.is_tensor(right) else left == right, bit_index
    return rejected_count


def test_random_bit_flips_are_detected_or_harmless(tmp_path):
    bit_indices = random.Random(0).sample(range(8 * VERSION_1.stat().st_size), 40)
    assert count_rejected_flips(VERSION_1, tmp_path / "flipped.pt", bit_indices) > 10


def test_bit_flips_in_a_central_directory_entry_are_detected_or_harmless(tmp_path):
    original = tmp_path / "original.pt"
    write_checkpoint({"model": torch.arange(1.0, 100)}, original)
    name_offset = original.read_bytes().rindex(b"archive/data/0")
    bit_indices = range(8 * (name_offset - 46), 8 * name_offset)
    assert count_rejected_flips(original, tmp_path / "flipped.pt", bit_indices) > 100


def test_weights_without_checksums_load(tmp_path):
    torch.save(torch.ones(3), tmp_path / "legacy.pt", _use_new_zipfile_serialization=False)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(torch.ones(3), tmp_path / "no_crc.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    for name in ("legacy.pt", "no_crc.pt"):
        assert read_tensors(tmp_path / name).tolist() == [1, 1, 1]


def test_a_zip_bomb_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "bomb.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", bytes(1 << 20))
    with pytest.raises(RunError, match=r"bomb\.pt .* 20 times its size"):
        read_tensors(tmp_path / "bomb.pt")


def test_compression_other_than_deflate_is_rejected_before_decompressing(tmp_path):
    with zipfile.ZipFile(tmp_path / "bzip2.pt", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("archive/data.pkl", b"data")
    with pytest.raises(RunError, match=r"bzip2\.pt .* unsupported compression"):
        read_tensors(tmp_path / "bzip2.pt")
