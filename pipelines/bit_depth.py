"""Interprets the sample range that an image file declares."""

import numpy as np
from PIL import ExifTags, Image

from .jpeg.header import BASELINE, EXTENDED, PROGRESSIVE, iter_segments
from .orientation import read_exif_tag

_PNG_DEPTH_OFFSET = 24
_TIFF_SIGNED, _TIFF_WHITE_IS_ZERO = 2, 0


def get_max_sample(image: Image.Image, data: bytes) -> int:
    """The largest sample value that the file `data` can store. `image` must not be loaded yet."""
    if image.format == "PNG":
        return (1 << data[_PNG_DEPTH_OFFSET]) - 1
    if image.format == "TIFF":
        return (1 << int(_get_tiff_tag(image, ExifTags.Base.BitsPerSample, 1))) - 1
    if image.format == "PPM" and image.mode not in ("1", "F"):
        # Pillow passes maxval to its decoder, unless it is 255 or 65535 in a binary file.
        arguments = image.tile[0].args  # type: ignore[attr-defined]
        if isinstance(arguments, tuple):
            return arguments[-1]
    return 65535 if image.mode == "I" else 255


def convert_to_8_bits(image: Image.Image, data: bytes) -> Image.Image:
    """Scale grayscale samples of over 8 bits. Pillow scales every other kind as it decodes."""
    is_tiff = image.format == "TIFF"
    if is_tiff and _get_tiff_tag(image, ExifTags.Base.SampleFormat, 1) == _TIFF_SIGNED:
        raise ValueError("its signed samples have no defined range; save it with unsigned samples")
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        bit_depth = get_max_sample(image, data).bit_length() if is_tiff else 16
        is_inverted = is_tiff and (
            _get_tiff_tag(image, ExifTags.Base.PhotometricInterpretation, 1) == _TIFF_WHITE_IS_ZERO
        )
        levels = (np.asarray(image) >> (bit_depth - 8)).astype(np.uint8)
        return Image.fromarray(~levels if is_inverted else levels)
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit samples have no defined range; save it with 8 or 16 bits")
    return image


def describe_unsupported_depth(data: bytes) -> str | None:
    """For a file that Pillow cannot open: the cause, if it is the declared bit depth."""
    if data.startswith((b"II*\0", b"MM\0*")):
        bits = read_exif_tag(data, ExifTags.Base.BitsPerSample)
        if bits not in (None, 8, (8, 8, 8)):
            return f"it is a TIFF with an unsupported sample layout (BitsPerSample={bits!s:.40})"
    elif data.startswith(b"\xff\xd8"):
        for marker, body, _ in iter_segments(data, 2):
            if marker in (BASELINE, EXTENDED, PROGRESSIVE) and body and body[0] != 8:
                return f"it is a {body[0]}-bit JPEG; save it with 8 bits, or as a PNG"
    return None


def _get_tiff_tag(image: Image.Image, tag: int, default: int) -> int:
    value = image.tag_v2.get(tag, default)  # type: ignore[attr-defined]
    return value[0] if isinstance(value, tuple) else value
