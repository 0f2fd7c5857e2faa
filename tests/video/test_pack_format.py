"""Each format version must open in every release. These packs hold 11 numbered frames."""

from pathlib import Path

import pytest
from video.clips import numbers_in, whole_frames


@pytest.mark.parametrize("codec", ["h264", "jpeg"])
@pytest.mark.parametrize("version", [1, 2])
def test_every_format_version_opens(codec, version):
    loader = whole_frames(
        Path(__file__).with_name(f"{codec}_v{version}"), frames=11, sampling="dense"
    )
    [(clips, labels)] = loader
    assert numbers_in(clips[0]) == list(range(11))
    assert (loader.classes, labels.tolist()) == (["count"], [0])
    assert loader.source.video(0).times() * 25 == pytest.approx(range(11), abs=1e-4)
