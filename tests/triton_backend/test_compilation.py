import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from triton_backend.packs import encode_photo, write_pack

KERNELS = {
    *("prepare_images", "decode_tiles", "invert_dct", "convert_color", "resample_crops"),
    *("prepare_step", "apply_step"),
}


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile_once_and_without_spills(tmp_path, capability):
    pack = write_pack(tmp_path, [encode_photo(30 + seed, 40, seed) for seed in range(35)])
    command = [
        sys.executable,
        Path(__file__).with_name("compile_kernels.py"),
        pack,
        str(capability),
    ]
    environment = os.environ | {
        "TRITON_INTERPRET": "0",
        "TRITON_CACHE_DIR": str(tmp_path / "cache"),
    }
    report = json.loads(subprocess.check_output(command, env=environment))
    assert {kernel["name"] for kernel in report["kernels"]} == KERNELS
    assert all(kernel["STACK"] == kernel["LOCAL"] == 0 for kernel in report["kernels"])
    assert report["recompiled"] == 0
