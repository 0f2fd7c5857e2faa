"""Recognizes media files that a suffix list does not cover."""

import re
from collections.abc import Callable
from pathlib import Path

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".avif"),
)
UNSUPPORTED_IMAGE_SUFFIXES = (
    *(".heic", ".heif", ".hif", ".jxl", ".jxr", ".jp2", ".j2k", ".jpf", ".jpx", ".qoi", ".bpg"),
    *(".psd", ".xcf", ".tga", ".pcx", ".dds", ".exr", ".hdr", ".pfm", ".pam", ".sgi", ".ras"),
    *(".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".orf", ".rw2", ".raf", ".pef"),
    *(".srw", ".raw", ".dcm", ".dicom", ".nii", ".nii.gz", ".fits", ".svs", ".svg", ".ico"),
)
# Annotations often accompany every sample, so these are not opened.
_SIDECAR_SUFFIXES = (".txt", ".json", ".xml", ".xmp", ".csv", ".cls", ".npy", ".mat", ".tar")
_AUDIO_SUFFIXES = (".m4a", ".m4b", ".mka", ".weba", ".wma")  # These have a video's signature.
_IMAGE_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG\r\n|GIF8[79]a|RIFF....WEBP|II[*+]\0|MM\0[*+]|BM....\0\0\0\0"
    rb"|P[1-6]\s+[#\d]|....ftypavi[fs]",
    re.DOTALL,
)
_UNSUPPORTED_IMAGE_SIGNATURE = re.compile(
    rb"....ftyp(hei|hev|mif1|msf1)|\0\0\0\x0c(jP  |JXL )|\xff\x0a|\xff\x4f\xff\x51|8BPS|.{128}DICM",
    re.DOTALL,
)
# ISO BMFF, AVI, Matroska, FLV, ASF, Ogg Theora, MPEG-PS, MXF, Y4M, then MPEG-TS and M2TS.
_VIDEO_SIGNATURE = re.compile(
    rb"....(ftyp(?!M4[AB] )|moov|mdat|wide)|RIFF....AVI |\x1a\x45\xdf\xa3|FLV\1|\x30\x26\xb2\x75"
    rb"|OggS.{24}\x80theora|\0\0\1[\xba\xb3]|\x06\x0e\x2b\x34|YUV4MPEG2"
    rb"|(G.{187}){3}G|(....G.{187}){3}",
    re.DOTALL,
)
_SIGNATURE_BYTES = 1024


def detect_media_kind(file: Path) -> str | None:
    """One of "image", "unsupported image" and "video"; None for any other file."""

    def read_head(size: int) -> bytes:
        if not file.is_file():
            return b""
        with file.open("rb") as stream:
            return stream.read(size)

    return classify_media(file.name, read_head)


def classify_media(name: str, read_head: Callable[[int], bytes]) -> str | None:
    """Like `detect_media_kind`, for content that is not a file of its own."""
    name = name.lower()
    if name.endswith(IMAGE_SUFFIXES):
        return "image"
    if name.endswith(UNSUPPORTED_IMAGE_SUFFIXES):  # Camera raw files have TIFF's signature.
        return "unsupported image"
    if name.endswith(_SIDECAR_SUFFIXES + _AUDIO_SUFFIXES):
        return None
    head = read_head(_SIGNATURE_BYTES)
    if _IMAGE_SIGNATURE.match(head):
        return "image"
    if _UNSUPPORTED_IMAGE_SIGNATURE.match(head):
        return "unsupported image"
    return "video" if _VIDEO_SIGNATURE.match(head) else None
