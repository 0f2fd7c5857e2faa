"""Encoded images, behind one interface that decodes as little as a rectangle needs."""

import io
import struct
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import simplejpeg
from PIL import Image

from .bit_depth import convert_to_8_bits, describe_unsupported_depth
from .crops import Size
from .jpeg.header import CHROMA_REACH, Header, read_header
from .jpeg.splice import TiledJpeg
from .orientation import get_jpeg_orientation, get_pillow_orientation, get_png_orientation
from .png import Png, iter_chunks, read_png
from .ppm import from_ppm

MAX_PIXELS = 175_000_000
# Named, because Pillow hands some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")


class Region(NamedTuple):
    """Pixels or JPEG bytes, and where their top left corner is in the stored picture."""

    data: np.ndarray
    top: int
    left: int


class Scratch:
    """A decoding buffer that is reused, since fresh pages cost a quarter of the rate."""

    def __init__(self, size: int = 48 << 20) -> None:
        """Larger pictures get memory of their own, so that one of them does not pin it for good."""
        self._buffer = np.empty(size, np.uint8)

    def pixels(self, height: int, width: int) -> np.ndarray:
        count = height * width * 3
        buffer = self._buffer[:count] if count <= len(self._buffer) else np.empty(count, np.uint8)
        return buffer.reshape(height, width, 3)


_OWN_MEMORY = Scratch(0)


class Picture(ABC):
    """An image as it is stored. Its methods raise ValueError where the data is damaged."""

    reused = False
    """Set where several crops follow, so that one decoding of it all is quicker than one each."""

    def __init__(self, height: int, width: int, orientation: int = 1) -> None:
        _check_size(height, width)
        self.height, self.width, self.orientation = height, width, orientation

    @property
    def upright_size(self) -> Size:
        return (self.width, self.height) if self.orientation > 4 else (self.height, self.width)

    @abstractmethod
    def decode(self, top: int, left: int, bottom: int, right: int, scratch: Scratch) -> Region:
        """RGB pixels that cover the rectangle, valid until `scratch` is next used."""

    def check(self) -> None:  # noqa: B027
        """Fail if a JPEG is damaged, unless opening or packing it would have."""

    @cached_property
    def decoded(self) -> "DecodedPicture":
        """All of it, in memory that lasts as long as this picture."""
        pixels = self.decode(0, 0, self.height, self.width, _OWN_MEMORY).data
        return DecodedPicture(pixels, self.orientation)


class DecodedPicture(Picture):
    def __init__(self, pixels: np.ndarray, orientation: int = 1) -> None:
        super().__init__(pixels.shape[0], pixels.shape[1], orientation)
        self.pixels = np.ascontiguousarray(pixels)

    def decode(self, top: int, left: int, bottom: int, right: int, scratch: Scratch) -> Region:
        return Region(self.pixels, 0, 0)


class JpegPicture(Picture):
    @abstractmethod
    def cut(
        self, top: int, left: int, bottom: int, right: int, margins: int = 1
    ) -> tuple[np.ndarray, int, int, int, int]:
        """A JPEG that covers the rectangle, and the rectangle that it does cover."""

    def decode(
        self, top: int, left: int, bottom: int, right: int, scratch: Scratch, reduction: int = 1
    ) -> Region:
        """With a `reduction` of 2, 4 or 8, coordinates are those of the smaller picture."""
        box = (top * reduction, left * reduction, bottom * reduction, right * reduction)
        jpeg, top, left, bottom, right = self.cut(*box, margins=reduction)
        height, width = -((top - bottom) // reduction), -((left - right) // reduction)
        pixels = scratch.pixels(height, width)
        least = {"min_height": height, "min_width": width} if reduction > 1 else {}
        decoded = _decode_jpeg(jpeg, buffer=pixels, **least)
        if decoded is not None and decoded.shape != pixels.shape:
            raise ValueError("it decodes to another size than it declares")
        return Region(pixels, top // reduction, left // reduction)


class PlainJpeg(JpegPicture):
    """A user's file, whose decoding can stop below the rectangle."""

    def __init__(self, data: bytes, header: Header) -> None:
        super().__init__(header.height, header.width, get_jpeg_orientation(header))
        self.data, self.header = data, header

    def check(self) -> None:
        # The smallest scale reads every code and does little else.
        _decode_jpeg(self.data, colorspace="GRAY", min_height=1, min_width=1)

    def cut(
        self, top: int, left: int, bottom: int, right: int, margins: int = 1
    ) -> tuple[np.ndarray, int, int, int, int]:
        jpeg = np.frombuffer(self.data, np.uint8)
        bottom += CHROMA_REACH * margins
        if bottom >= self.height or not self.header.sequential:
            return jpeg, 0, 0, self.height, self.width
        jpeg = jpeg.copy()
        struct.pack_into(">H", jpeg.data, self.header.size_offset, bottom)
        return jpeg, 0, 0, bottom, self.width


class TiledPicture(JpegPicture):
    def __init__(self, jpeg: TiledJpeg, orientation: int) -> None:
        super().__init__(jpeg.tiling.height, jpeg.tiling.width, orientation)
        self.jpeg = jpeg

    def cut(
        self, top: int, left: int, bottom: int, right: int, margins: int = 1
    ) -> tuple[np.ndarray, int, int, int, int]:
        return self.jpeg.splice(top, left, bottom, right, margins)


class PngPicture(Picture):
    def __init__(self, png: Png) -> None:
        orientation = get_png_orientation(png.metadata) if png.metadata else 1
        super().__init__(png.height, png.width, orientation)
        self._png = png

    def decode(self, top: int, left: int, bottom: int, right: int, scratch: Scratch) -> Region:
        self._png.decode(pixels := scratch.pixels(bottom, right))
        return Region(pixels, 0, 0)


def open_picture(data: bytes) -> Picture:
    """Open an image file's bytes. The format is told from the content, never from a name."""
    if header := read_header(data):
        return PlainJpeg(data, header)
    if png := read_png(data):
        return PngPicture(png)
    pixels = from_ppm(data)
    return decode_with_pillow(data) if pixels is None else DecodedPicture(pixels)


@contextmanager
def opened_image(data: bytes) -> Iterator[Image.Image]:
    """An image file with only its header read. Pillow's errors become ValueError."""
    if not data:
        raise ValueError("the file is empty")
    with _pillow_errors(data):
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        _check_size(image.height, image.width)
        yield image


def get_orientation(image: Image.Image, data: bytes) -> int:
    """The orientation to apply to `image`, which is opened from `data` and not yet loaded."""
    if image.format == "PNG":  # Pillow reads the chunks after the image data only as it decodes.
        return get_png_orientation((kind, body) for kind, body, _ in iter_chunks(data))
    return get_pillow_orientation(image)


def upright_size(data: bytes) -> Size:
    """An image file's size, without decoding it."""
    with opened_image(data) as image:
        sideways = get_orientation(image, data) > 4
        if image.format == "TIFF" and image.info.get("xmp"):
            image.load()  # Older versions of Pillow apply XMP's orientation only when loading.
        return image.size if sideways else (image.height, image.width)


def decode_with_pillow(data: bytes) -> DecodedPicture:
    """Decode to RGB. Alpha is dropped, and 16 bits are scaled to 8."""
    with opened_image(data) as image:
        # What an interrupted download leaves. Pillow would decode the zeros as pixels.
        unended = image.format == "JPEG" and data.rfind(b"\xff\xd9") < data.rfind(b"\xff\xda")
        if unended and data.endswith(bytes(64)):
            raise ValueError("it is truncated, and filled up with zeros")
        orientation = get_orientation(image, data)
        image = convert_to_8_bits(image, data)
        rgb = image if image.mode == "RGB" else image.convert("RGB")  # `convert` would copy it.
        return DecodedPicture(np.asarray(rgb), orientation)


def _check_size(height: int, width: int) -> None:
    if not 0 < height * width <= MAX_PIXELS:
        raise ValueError(f"it has {width} x {height} pixels, and the limit is {MAX_PIXELS:,}")


def _decode_jpeg(jpeg: bytes | np.ndarray, **options: Any) -> np.ndarray | None:
    """None if it skips bytes, as below a cut. It reports those once it has written every row."""
    try:
        return simplejpeg.decode_jpeg(jpeg, **options)
    except ValueError as error:
        if "extraneous bytes" not in str(error):
            raise
        return None


@contextmanager
def _pillow_errors(data: bytes) -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"):
        try:
            yield
        except Image.UnidentifiedImageError:
            cause = describe_unsupported_depth(data) or "it is not an image in a supported format"
            raise ValueError(cause) from None
        except Image.DecompressionBombError:
            raise ValueError(f"it has more than the limit of {MAX_PIXELS:,} pixels") from None
        except (OSError, SyntaxError, EOFError, RuntimeError, struct.error) as error:
            raise ValueError(str(error)) from error
