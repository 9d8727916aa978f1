"""Datasets whose samples carry their own ids, in every format that the tests read."""

import io
import struct
import tarfile
import wave

import numpy as np
from PIL import Image


def encode(pixels, kind="PNG", **options):
    buffer = io.BytesIO()
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def flat(value, size=8):
    return encode(np.full((size, size, 3), value, np.uint8))


def noise(seed, shape=(24, 32, 3)):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def image_path(root, i, n=37):
    return root / f"class{3 * i // n}" / f"{i:03}.png"


def image_folder(root, n):
    for i in range(n):
        write(image_path(root, i, n), flat(i))
    return root


def photo_folder(root, n):
    """JPEGs of different sizes, on which a crop shows."""
    for i in range(n):
        jpeg = encode(noise(i, (24 + i % 5, 32 - i % 7, 3)), "JPEG")
        write(root / f"class{3 * i // n}" / f"{i:03}.jpg", jpeg)
    return root


def wav(path, samples):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(np.asarray(samples, "<i2").tobytes())
    return path


def _file(root, n):
    from nvidia.dali import fn

    files = [str(write(root / f"{i}.bin", b"x")) for i in range(n)]
    return lambda **options: fn.readers.file(files=files, labels=list(range(n)), **options)[1]


def _numpy(root, n):
    from nvidia.dali import fn

    for i in range(n):
        np.save(root / f"{i:04}.npy", np.int32([i]))
    return lambda **options: fn.readers.numpy(file_root=str(root), **options)


def _webdataset(root, n):
    from nvidia.dali import fn, types

    with tarfile.open(root / "data.tar", "w", format=tarfile.GNU_FORMAT) as tar:
        for i in range(n):
            member = tarfile.TarInfo(f"{i:04}.id")
            member.size = 4
            tar.addfile(member, io.BytesIO(struct.pack("<i", i)))
    index = [f"v1.2 {n}", *(f"id {1024 * i + 512} 4 {i:04}.id" for i in range(n))]
    (root / "data.idx").write_text("\n".join(index) + "\n")
    paths = {"paths": str(root / "data.tar"), "index_paths": str(root / "data.idx")}
    return lambda **options: fn.readers.webdataset(
        ext=["id"], dtypes=[types.INT32], **paths, **options
    )


def _tfrecord(root, n):
    from nvidia.dali import fn, tfrecord

    def field(number, payload):  # one length-delimited protobuf field
        return bytes([number << 3 | 2, len(payload)]) + payload

    records, index = b"", []
    for i in range(n):  # ids below 128 are one byte
        example = field(1, field(1, field(1, b"id") + field(2, field(3, field(1, bytes([i]))))))
        record = struct.pack("<QI", len(example), 0) + example + bytes(4)  # DALI skips the CRCs
        index.append(f"{len(records)} {len(record)}\n")
        records += record
    write(root / "data.tfrecord", records)
    (root / "data.idx").write_text("".join(index))
    paths = {"path": str(root / "data.tfrecord"), "index_path": str(root / "data.idx")}
    features = {"id": tfrecord.FixedLenFeature([1], tfrecord.int64, -1)}
    return lambda **options: fn.readers.tfrecord(features=features, **paths, **options)["id"]


READERS = {"file": _file, "numpy": _numpy, "webdataset": _webdataset, "tfrecord": _tfrecord}
