"""Generated pictures, for benchmarks and tests."""

import io
from typing import Any

import numpy as np
from PIL import Image


def photo(height: int, width: int, seed: int = 0, grain: float = 12) -> Image.Image:
    """Smooth colour with fine grain, so that both resampling and entropy coding have work to do."""
    rng = np.random.default_rng(seed)
    coarse = rng.integers(0, 256, (height // 12 + 2, width // 12 + 2, 3), np.uint8)
    smooth = np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))
    grainy = smooth + rng.normal(0, grain, smooth.shape)
    return Image.fromarray(grainy.clip(0, 255).astype(np.uint8))


def encoded(image: Image.Image, format: str = "JPEG", **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()
