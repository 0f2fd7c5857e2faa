import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

sys.path.insert(0, str(Path(__file__).parent))

from runs import Run

from headrace.engine import plugins

plugins.allow("toys")

RECIPE = """
data: {{train: {0}/train, val: {0}/val, batch_size: 12, size: 16, workers: 1}}
model: {{name: "toys:Tiny"}}
train: {{epochs: 2, compile: false}}
optimizer: {{lr: 0.05, weight_decay: 1e-3}}
run: {{device: cpu, log_every: 2 steps}}
"""


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """Sums round differently on another number of threads, and the networks here are tiny."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Noisy, tinted images of three classes: 72 to train on, and a prime 23 to validate."""
    root, rng = tmp_path_factory.mktemp("tints"), np.random.default_rng(0)
    for split, count in (("train", 72), ("val", 23)):
        for index in range(count):
            pixels = rng.integers(0, 200, (24, 28, 3), dtype=np.uint8)
            pixels[..., index % 3] += np.uint8(rng.integers(0, 40))
            path = root / split / ("a_red", "b_green", "c_blue")[index % 3] / f"{index}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path, quality=95)
    (root / "recipe.yaml").write_text(RECIPE.format(root))
    return root


@pytest.fixture
def make_run(data, tmp_path):
    """Makes runs of the tiny recipe, 6 steps an epoch, each in a folder of its own."""
    made = []

    def make(*overrides):
        made.append(Run(data / "recipe.yaml", tmp_path / f"run{len(made)}", overrides))
        return made[-1]

    yield make
    for run in made:
        run.kill()
