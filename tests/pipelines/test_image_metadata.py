"""Orientation and bit depth, for images and for masks."""

import struct
import zlib

import numpy as np
import pytest
from drawn import encoded, photo, upright
from PIL import Image, ImageOps

from headrace.pipelines.dense.masks import decode_mask
from headrace.pipelines.pictures import open_picture, upright_size
from headrace.pipelines.render import Renderer

LABELS = np.random.default_rng(0).integers(0, 4, (6, 8), np.uint8)
XMP_FORMS = [
    '<rdf:Description tiff:Orientation="{}"/>',
    "<rdf:Description tiff:Orientation = '{}'/>",
    "<tiff:Orientation>{}</tiff:Orientation>",
]


def make_exif(orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    return exif.tobytes()


def make_xmp(orientation, form=XMP_FORMS[0]):
    return form.format(orientation).encode()


def make_chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def make_raw_profile(name, payload):
    text = f"\n{name}\n{len(payload):8}\n{payload.hex(chr(10), -36)}\n".encode()
    return f"Raw profile type {name}\0\0".encode() + zlib.compress(text)


def make_png(samples, bit_depth, color_type=0):
    bits = (samples.reshape(len(samples), -1, 1) >> np.arange(bit_depth)[::-1]) & 1
    rows = np.pad(np.packbits(bits.reshape(len(samples), -1), axis=1), ((0, 0), (1, 0)))
    header = struct.pack(">IIBB3x", samples.shape[1], len(samples), bit_depth, color_type)
    chunks = [(b"IHDR", header), (b"IDAT", zlib.compress(rows.tobytes())), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(make_chunk(*chunk) for chunk in chunks)


def make_tiff(samples, bit_depth, photometric=1, sample_format=1):
    bits = (samples[..., None] >> np.arange(bit_depth)[::-1]) & 1
    data = (samples.astype("<u2") if bit_depth == 16 else np.packbits(bits)).tobytes()
    height, width = samples.shape
    tags = {256: width, 257: height, 258: bit_depth, 259: 1, 262: photometric, 273: 8, 277: 1}
    tags |= {278: height, 279: len(data), 339: sample_format}
    entries = b"".join(struct.pack("<HHIHxx", tag, 3, 1, value) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + directory


def make_pgm(samples, maxval):
    header = b"P5 %d %d %d\n" % (samples.shape[1], len(samples), maxval)
    return header + samples.astype(">u2" if maxval > 255 else "u1").tobytes()


def apply_orientation(image, orientation):
    image = image.copy()
    image.getexif()[0x112] = orientation
    return np.asarray(ImageOps.exif_transpose(image))


def decode_upright(file):
    picture = open_picture(file)
    assert upright_size(file) == picture.upright_size
    return Renderer().resized(picture, *picture.upright_size)


PNG_CHUNKS = {
    "eXIf": lambda n: (b"eXIf", make_exif(n)[6:]),
    "exif text": lambda n: (b"tEXt", b"exif\0" + make_exif(n)),
    "exif profile": lambda n: (b"zTXt", make_raw_profile("exif", make_exif(n))),
    "APP1 profile": lambda n: (b"zTXt", make_raw_profile("APP1", make_exif(n))),
    "xmp profile": lambda n: (b"zTXt", make_raw_profile("xmp", make_xmp(n))),
    "xmp": lambda n: (b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + make_xmp(n)),
    "zlib xmp": lambda n: (b"iTXt", b"XML:com.adobe.xmp\0\1\0en\0\0" + zlib.compress(make_xmp(n))),
    "orNT": lambda n: (b"orNT", bytes([n])),
}


@pytest.mark.parametrize("chunk", PNG_CHUNKS)
@pytest.mark.parametrize("next_chunk", [b"IDAT", b"IEND"])
def test_png_orientation_in_any_chunk(chunk, next_chunk):
    mask = Image.fromarray(LABELS)
    for image in (mask, mask.convert("P")):  # The project's decoder, then Pillow's.
        plain = encoded(image, "PNG")
        offset = plain.index(next_chunk) - 4
        for orientation in range(1, 9):
            file = plain[:offset] + make_chunk(*PNG_CHUNKS[chunk](orientation)) + plain[offset:]
            expected = apply_orientation(mask, orientation)
            assert np.array_equal(decode_upright(file)[..., 0], expected)
            assert np.array_equal(decode_mask(file), expected)


@pytest.mark.parametrize(
    ("image_format", "mode"),
    [("JPEG", "RGB"), ("JPEG", "CMYK"), ("WEBP", "RGB"), ("AVIF", "RGB"), ("TIFF", "RGB")],
)
def test_exif_and_xmp_orientation(image_format, mode):
    image = photo(16, 24).convert(mode)
    stored = upright(encoded(image, image_format))
    for orientation in range(1, 9):
        exif, xmp = make_exif(orientation), make_xmp(orientation, XMP_FORMS[orientation % 3])
        options = {"tiffinfo": {700: xmp}} if image_format == "TIFF" else {"xmp": xmp}
        for metadata in ({"exif": exif}, options):
            file = encoded(image, image_format, **metadata)
            assert np.array_equal(decode_upright(file), apply_orientation(stored, orientation))


def test_exif_takes_precedence_over_xmp():
    for image_format in ("JPEG", "WEBP"):
        file = encoded(photo(16, 24), image_format, exif=make_exif(1), xmp=make_xmp(6))
        assert decode_upright(file).shape == (16, 24, 3)


def test_tiff_mask_is_rotated_once():
    mask = Image.fromarray(LABELS)
    for orientation in range(1, 9):
        file = encoded(mask, "TIFF", exif=make_exif(orientation))
        assert np.array_equal(decode_mask(file), apply_orientation(mask, orientation))


def test_corrupt_metadata_counts_as_absent():
    plain = encoded(Image.fromarray(LABELS), "PNG")
    for chunk in ((b"eXIf", b"MM"), (b"zTXt", b"Raw profile type exif\0\0junk")):
        file = plain[:-12] + make_chunk(*chunk) + plain[-12:]
        assert np.array_equal(decode_mask(file), LABELS)
        assert np.array_equal(decode_upright(file)[..., 0], LABELS)


@pytest.mark.parametrize(
    ("make_file", "parameter", "max_sample"),
    [
        *[(make_png, bits, 2**bits - 1) for bits in (2, 4, 8, 16)],
        *[(make_tiff, bits, 2**bits - 1) for bits in (2, 4, 8, 12, 16)],
        *[(make_pgm, maxval, maxval) for maxval in (3, 20, 254, 255, 1023, 4095, 65535)],
    ],
)
def test_images_are_scaled_and_masks_are_not(make_file, parameter, max_sample):
    samples = np.linspace(0, max_sample, 256).round().astype(int).reshape(16, 16)
    file = make_file(samples, parameter)
    levels = decode_upright(file)[..., 0]
    assert (levels.min(), levels.max()) == (0, 255)
    assert np.abs(levels - samples * 255 / max_sample).max() < 1
    assert np.array_equal(decode_mask(file), samples)


@pytest.mark.parametrize("bit_depth", [8, 16])
def test_white_is_zero_tiff(bit_depth):
    file = make_tiff(np.array([[0, 2**bit_depth - 1]]), bit_depth, photometric=0)
    assert decode_upright(file)[0, :, 0].tolist() == [255, 0]


def test_unsupported_depths_are_named():
    samples = LABELS.astype(int)
    jpeg = encoded(photo(16, 16)).replace(b"\xff\xc0\0\x11\x08", b"\xff\xc1\0\x11\x0c")
    for file, message in (
        (make_tiff(samples, 10), "BitsPerSample=10"),
        (make_tiff(samples, 8, sample_format=2), "signed"),
        (make_tiff(samples, 16, sample_format=2), "signed"),
        (jpeg, "12-bit JPEG"),
    ):
        with pytest.raises(ValueError, match=message):
            open_picture(file)
    with pytest.raises(ValueError, match="several channels of over 8 bits"):
        decode_mask(make_png(np.dstack([samples] * 3), 16, color_type=2))
    with pytest.raises(ValueError, match="blurs the labels"):
        decode_mask(encoded(Image.fromarray(LABELS), "TIFF", compression="jpeg"))
