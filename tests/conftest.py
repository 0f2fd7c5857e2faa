import os
from pathlib import Path

import pytest

from headrace.tools.cli import spare_the_cores

spare_the_cores()  # Test processes share them too.

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

import torch  # noqa: E402

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when a kernel is defined.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(
    params=[pytest.param("cuda", marks=pytest.mark.gpu) if torch.cuda.is_available() else "cpu"]
)
def triton_device(request):
    """The device of the Triton kernels: a GPU if there is one, else the interpreter's CPU."""
    return torch.device(request.param)


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the public sample data is not beside the checkout")
    return SHARED_DATA
