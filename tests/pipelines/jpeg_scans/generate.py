"""Writes the JPEG files in this directory, whose scan scripts Pillow cannot produce.

Usage: python generate.py, with libjpeg-turbo's `cjpeg` on the PATH.
"""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

# Each scan is "components: Ss Se Ah Al".
SCAN_SCRIPTS = {
    "sequential": "2: 0 63 0 0; 0: 0 63 0 0; 1: 0 63 0 0;",
    "interleaved": "0 2: 0 63 0 0; 1: 0 63 0 0;",
    "progressive": "0: 0 0 0 2; 1 2: 0 0 0 0; 0: 9 63 0 3; 0: 1 8 0 0; 2: 1 63 0 1; 0: 0 0 2 1;"
    "0: 9 63 3 2; 0: 9 63 2 1; 1: 1 63 0 0; 0: 9 20 1 0; 0: 21 63 1 0; 2: 1 63 1 0; 0: 0 0 1 0;",
    "gray": "0: 0 0 0 0; 0: 1 63 0 1; 0: 1 63 1 0;",
}
# The scan script, the luma sampling and the restart interval: in MCUs with "B", else in MCU rows.
VARIANTS = [
    ("sequential", "2x2", "0"),
    ("sequential", "4x1", "1"),
    ("interleaved", "1x2", "2B"),
    ("progressive", "1x1", "0"),
    ("progressive", "2x1", "3B"),
    ("progressive", "2x2", "1"),
    ("progressive", "1x2", "0"),
    ("progressive", "4x1", "0"),
    ("gray", "2x2", "0"),
]

if __name__ == "__main__":
    # At 37 x 21, every subsampled MCU grid has padding blocks.
    pixels = np.random.default_rng(0).integers(0, 256, (21, 37, 3), np.uint8)
    pixels[:8, 8:32] = 200  # Constant blocks produce end-of-band runs.
    for name, sampling, restart in VARIANTS:
        with tempfile.NamedTemporaryFile("w") as script:
            print(SCAN_SCRIPTS[name], file=script, flush=True)
            command = ["cjpeg", "-optimize", "-quality", "50", "-scans", script.name]
            command += ["-sample", sampling, "-restart", restart] + ["-grayscale"] * (
                name == "gray"
            )
            command += ["-outfile", str(Path(__file__).with_name(f"{name}_{sampling}.jpg"))]
            subprocess.run(command, input=b"P6 37 21 255\n" + pixels.tobytes(), check=True)
