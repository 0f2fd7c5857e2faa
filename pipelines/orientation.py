"""Reads an image's orientation, 1 to 8, from its metadata. EXIF takes precedence over XMP."""

import re
import struct
import warnings
import zlib
from collections.abc import Iterable
from contextlib import suppress

from PIL import ExifTags, Image

from .jpeg.header import EXIF, Header

MAX_TEXT_BYTES = 4 << 20
"""The decompressed size up to which a PNG text chunk is read."""
_EXIF_PREFIX, _XMP_PREFIX = b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0"
_XMP_ORIENTATION = re.compile(rb"""tiff:Orientation\s*(?:=\s*["']|>)\s*([1-8])(?!\d)""")
_RAW_PROFILE = b"raw profile type "
_PNG_KEYWORDS = (
    *(b"exif", b"xml:com.adobe.xmp"),
    *(_RAW_PROFILE + name for name in (b"exif", b"app1", b"xmp")),
)


def get_jpeg_orientation(header: Header) -> int:
    if not (bodies := header.bodies(EXIF)):
        return 1
    return _resolve_orientation(
        (body for body in bodies if body.startswith(_EXIF_PREFIX)),
        (body for body in bodies if body.startswith(_XMP_PREFIX)),
    )


def get_png_orientation(chunks: Iterable[tuple[bytes, memoryview]]) -> int:
    """`chunks` has the type and the body of each chunk, before or after the image data."""
    exif_blocks, default = [], 1
    texts: dict[bytes, bytes] = {}
    for kind, body in chunks:
        if kind == b"eXIf":
            exif_blocks.append(bytes(body))
        elif kind == b"orNT" and len(body) == 1 and 1 <= body[0] <= 8:  # From ImageMagick.
            default = body[0]
        elif kind in (b"tEXt", b"zTXt", b"iTXt"):
            keyword, _, content = bytes(body).partition(b"\0")
            if (keyword := keyword.lower()) in _PNG_KEYWORDS and keyword not in texts:
                texts[keyword] = _decode_png_text(kind, keyword, content)
    if not (exif_blocks or texts):
        return default
    # An APP1 profile holds either kind, and each parser ignores the other's data.
    return _resolve_orientation([*exif_blocks[:1], *texts.values()], texts.values(), default)


def get_pillow_orientation(image: Image.Image) -> int:
    """The orientation that remains to be applied to `image`, which must not be loaded yet."""
    if image.format == "TIFF" and ExifTags.Base.Orientation in image.getexif():
        return 1  # Pillow applies it to a TIFF's size and pixels.
    exif, xmp = image.info.get("exif"), image.info.get("xmp")
    xmp = xmp.encode() if isinstance(xmp, str) else xmp
    return _resolve_orientation([exif] if exif else [], [xmp] if isinstance(xmp, bytes) else [])


def read_exif_tag(block: bytes, tag: int) -> object:
    """The value of `tag` in an EXIF block or a TIFF file; None if it is absent or unreadable."""
    exif = Image.Exif()
    with (
        warnings.catch_warnings(action="ignore"),
        suppress(ValueError, OSError, SyntaxError, EOFError, OverflowError, struct.error),
    ):
        exif.load(block)
        return exif.get(tag)
    return None


def _resolve_orientation(
    exif_blocks: Iterable[bytes], xmp_packets: Iterable[bytes], default: int = 1
) -> int:
    for block in exif_blocks:
        if (value := read_exif_tag(block, ExifTags.Base.Orientation)) is not None:
            return next((orientation for orientation in range(1, 9) if orientation == value), 1)
    for packet in xmp_packets:
        if match := _XMP_ORIENTATION.search(packet):
            return int(match[1])
    return default


def _decode_png_text(kind: bytes, keyword: bytes, content: bytes) -> bytes:
    """The payload of a text chunk, or no bytes if it is corrupt."""
    is_compressed = kind == b"zTXt" or (kind == b"iTXt" and content[:1] == b"\1")
    if kind == b"iTXt":
        content = content[2:].split(b"\0", 2)[-1]  # After the language and translated keyword.
    elif kind == b"zTXt":
        content = content[1:]
    try:
        if is_compressed:
            content = zlib.decompressobj().decompress(content, MAX_TEXT_BYTES)
        if keyword.startswith(_RAW_PROFILE):  # A name, a length, then hexadecimal digits.
            content = bytes.fromhex(content.split(None, 2)[-1].decode())
    except (zlib.error, ValueError, IndexError):
        return b""
    return content
