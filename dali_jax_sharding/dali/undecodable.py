"""Says what is wrong with an encoded sample, where DALI's decoders do not."""

import re
import struct
from collections.abc import Mapping, Sequence

import numpy as np

from dali_jax_sharding.dali.private import Operator

_CONVERT = "which DALI cannot decode; convert it to JPEG or PNG"
_CONVERT_SOUND = "which DALI cannot decode; convert it to FLAC or WAV"
_REPLACE = "; replace or remove the file"
_CONTENTS = {
    rb"\Z": f"no bytes{_REPLACE}",
    rb"GIF8[79]a": f"a GIF image, {_CONVERT}",
    rb"....ftyp.{0,24}avi[fs]": f"an AVIF image, {_CONVERT}",
    rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)": f"a HEIC image, {_CONVERT}",
    rb"\xff\x0a|\0\0\0\x0cJXL ": f"a JPEG XL image, {_CONVERT}",
    rb"ID3[\2-\4]\0|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]": f"an MP3 sound, {_CONVERT_SOUND}",
    rb"....ftypM4A": f"an M4A sound, {_CONVERT_SOUND}",
    rb"8BPS": f"a Photoshop image, {_CONVERT}",
    rb"\s*(<\?xml[^>]*>\s*)?(?i:<svg|<!doctype svg)": f"an SVG drawing, {_CONVERT}",
    rb"(\xef\xbb\xbf)?\s*(<[?!][^>]*>\s*)*(?i:<!doctype html|<html|<head|<body)": (
        f"an HTML page, as a failed download leaves{_REPLACE}"
    ),
    rb"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
    rb"\0\x05\x16\x07": f"macOS metadata{_REPLACE}",
    rb"%PDF-": f"a PDF document{_REPLACE}",
    rb"PK\x03\x04": f"a ZIP archive{_REPLACE}",
    rb"\x1f\x8b\x08": "gzip data; decompress it first",
    rb"(?!P[1-6]\s)[\s!-~]+\Z": f"plain text{_REPLACE}",  # P1 to P6 begin PNM images
}
"""What a file is, by a pattern for its first bytes. The first pattern that matches counts."""

_HEAD = 256
_UNKNOWN_WAV_SIZE = 0x7FFF0000
_OGG_HEADER, _LARGEST_OGG_PAGE = 27, 65_307
_SAME_BYTES = ("Copy", "Reinterpret", "Reshape", "Squeeze")


def decoded_fields(
    listed: Sequence[Operator], fed: Mapping[str, str]
) -> list[tuple[Operator, str]]:
    """Pairs each decoder with the field that it reads, where it reads one directly."""
    field_of = {source: field for field, source in fed.items()}
    pairs = []
    for decoder in listed:
        if decoder.decodes_images or decoder.decodes_audio:
            source = listed[decoder.inputs[0][0]]
            while source.kind in _SAME_BYTES or source.nesting > 0:
                source = listed[source.inputs[0][0]]
            if source.name in field_of:
                pairs.append((decoder, field_of[source.name]))
    return pairs


def contents(value: np.ndarray) -> str | None:
    """Describes a value that no decoder takes, with the fix. Gives None for any other."""
    if sum(extent > 1 for extent in value.shape) > 1 or value.dtype.itemsize > 1:
        return (
            f"values that are already decoded ({value.dtype}{list(value.shape)}); leave the "
            "decoder out, or keep the bytes of a Hugging Face column with "
            "cast_column(name, datasets.Image(decode=False))"
        )
    head = value.reshape(-1)[:_HEAD].tobytes()
    return next((what for start, what in _CONTENTS.items() if re.match(start, head, re.S)), None)


def missing_from_sound(value: np.ndarray) -> int:
    """Counts the bytes that a WAV or Ogg file's headers promise and the file lacks.

    The decoder takes such a cut file for a shorter sound.
    """
    if value.dtype != np.uint8 or value.ndim != 1 or not value.flags.c_contiguous:
        return 0
    data = value.data
    if data[:4] == b"OggS":
        return _missing_from_ogg(bytes(data[-_LARGEST_OGG_PAGE:]))
    return _missing_from_wav(data) if data[:4] == b"RIFF" and data[8:12] == b"WAVE" else 0


def _missing_from_ogg(tail: bytes) -> int:
    """Looks at the last page. Its header ends in a count of segments, and their sizes follow."""
    if (start := tail.rfind(b"OggS\0")) < 0:
        return 0
    sizes = start + _OGG_HEADER
    count = tail[sizes - 1] if sizes <= len(tail) else 0  # the header itself may be cut
    return max(0, sizes + count + sum(tail[sizes : sizes + count]) - len(tail))


def _missing_from_wav(data: memoryview) -> int:
    """A program that wrote to a pipe put a size near 2**31 or 2**32, which is no promise."""
    start = 12
    while start + 8 <= len(data):
        kind, size = struct.unpack_from("<4sI", data, start)
        if kind == b"data":
            return 0 if size >= _UNKNOWN_WAV_SIZE else max(0, start + 8 + size - len(data))
        start += 8 + size + size % 2
    return 0
