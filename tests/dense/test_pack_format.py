"""Each format version must open in every release, and match what it was made from."""

from pathlib import Path

import pytest
from dense_data import write_people, write_scenes
from drawn import epoch_of, grey_levels_apart

from headrace.pipelines import KeypointLoader, SegmentationLoader


@pytest.mark.parametrize("kind", ["keypoints", "segmentation"])
@pytest.mark.parametrize("version", [1, 2])
def test_every_format_version_opens(kind, version, tmp_path):
    if kind == "keypoints":
        make, source = KeypointLoader, write_people(tmp_path, 1)
    else:
        make, source = SegmentationLoader, tmp_path
        write_scenes(tmp_path, 2, seed=0)
    (pixels, labels), (expected_pixels, expected_labels) = (
        epoch_of(make(path, size=32, workers=0, normalize=False, device="cpu"))
        for path in (Path(__file__).with_name(f"{kind}_v{version}"), source)
    )
    assert len(pixels) == 2 and grey_levels_apart(pixels, expected_pixels) < 1
    assert grey_levels_apart(labels, expected_labels) < 1e-3
