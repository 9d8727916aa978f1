"""Ways to make a ragged output dense."""

import dataclasses
import importlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dali_jax_sharding._util import arguments, compat
from dali_jax_sharding.errors import DataError
from dali_jax_sharding.placement import buffers
from dali_jax_sharding.placement.buffers import DeviceRows, Rows
from dali_jax_sharding.placement.geometry import Shape


@dataclasses.dataclass(frozen=True)
class PadTo:
    """See `pad_to`."""

    lengths: tuple[int, ...]
    value: float
    lengths_as: str | None

    def __call__(self, name: str, blocks: Sequence[Rows]) -> dict[str, list[Rows]]:
        shapes = [buffers.sample_shapes(rows) for rows in blocks]
        distinct = {shape for block in shapes for shape in block}
        if () in distinct or len({shape[1:] for shape in distinct}) > 1:
            raise DataError(
                f"pad_to pads axis 0, so the samples of {name!r} need that axis and must agree "
                f"on the others; their shapes include {sorted(distinct)[:4]}"
            )
        longest, *tail = max(distinct)
        if longest > self.lengths[-1]:
            raise DataError(
                f"a sample of {name!r} has length {longest}, but the longest in pad_to is "
                f"{self.lengths[-1]}; list a longer one, or cut the samples"
            )
        sample = (next(length for length in self.lengths if length >= longest), *tail)
        fill = self._fill(name, buffers.dtype_of(blocks[0]))
        outputs: dict[str, list[Rows]] = {name: [_pad(rows, sample, fill) for rows in blocks]}
        if self.lengths_as:
            outputs[self.lengths_as] = [
                np.array([shape[0] for shape in block], np.int32) for block in shapes
            ]
        return outputs

    def _fill(self, name: str, dtype: np.dtype) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            fill = np.asarray(self.value).astype(dtype)
        if dtype.kind in "biu" and fill.item() != self.value:
            raise DataError(
                f"pad_to(value={self.value}) does not fit {name!r}, which is {dtype}; "
                "choose another value, or cast the output"
            )
        return fill


def _pad(rows: Rows, sample: Shape, fill: np.ndarray) -> Rows:
    shape = (len(rows), *sample)
    if isinstance(rows, np.ndarray | list):
        padded = buffers.aligned_empty(shape, fill.dtype)
        for target, row in zip(padded, rows, strict=True):
            target[: len(row)] = row
            target[len(row) :] = fill
        return padded
    with compat.enable_x64(True):
        if not isinstance(rows, DeviceRows):
            widths = [(0, want - have) for want, have in zip(shape, rows.shape, strict=True)]
            return jnp.pad(rows, widths, constant_values=fill)
        # Padding each row with JAX would compile once per length, so DALI copies the rows into
        # a new array before anything else can see it.
        device = buffers.from_dlpack(rows.export_row(0)).device
        fresh: jax.Array = jnp.full(shape, fill, device=device).block_until_ready()
    for i, row_shape in enumerate(rows.shapes):
        if row_shape[0]:
            rows.copy_row(i, fresh.unsafe_buffer_pointer() + i * (fresh.nbytes // len(rows)))
    return fresh


def pad_to(lengths: int | Iterable[int], value: float = 0, lengths_as: str | None = None) -> PadTo:
    """Pads axis 0 of each sample to the smallest listed length that fits the global batch.

    A jitted step compiles once for each length that occurs. A sample longer than all of them is
    a `DataError`. Across processes only one length is allowed.

    Args:
        lengths: one length, or several.
        value: what to pad with.
        lengths_as: the name of an added int32 output with each sample's own length.
    """
    listed = list(lengths) if isinstance(lengths, Iterable) else [lengths]
    if not listed:
        raise ValueError("pad_to needs at least one length")
    if not isinstance(value, int | float | np.number):
        raise TypeError(f"pad_to's value must be a number, got {value!r}")
    if lengths_as is not None and not (isinstance(lengths_as, str) and lengths_as):
        raise TypeError(f"lengths_as must be the name of an output, got {lengths_as!r}")
    checked = {arguments.integer("a length", length, least=1) for length in listed}
    return PadTo(tuple(sorted(checked)), value, lengths_as)


@dataclasses.dataclass(frozen=True)
class ResizeTo:
    """See `resize_to`."""

    height: int
    width: int

    def __call__(self, name: str, blocks: Sequence[Rows]) -> dict[str, list[Rows]]:
        images: list[np.ndarray] = []
        for rows in blocks:
            if not isinstance(rows, np.ndarray | list):
                raise DataError(
                    f"resize_to works on the host, but {name!r} is on a GPU; use fn.resize there"
                )
            images.extend(rows)
        channels = images[0].shape[2:]
        for image in images:
            if image.ndim not in (2, 3) or image.shape[2:] != channels or not image.size:
                raise DataError(
                    f"resize_to needs (height, width) or (height, width, channels) images with "
                    f"equal channels, but {name!r} has {images[0].shape} and {image.shape}"
                )
        if images[0].dtype.name not in ("uint8", "uint16", "int16", "float32", "float64"):
            raise DataError(
                f"resize_to cannot resize {name!r}, which is {images[0].dtype}; cast it to uint8 "
                "or float32"
            )
        sample = (self.height, self.width, *channels)
        resized = [buffers.aligned_empty((len(rows), *sample), images[0].dtype) for rows in blocks]
        jobs = list(zip(images, (target for block in resized for target in block), strict=True))
        # Resizing takes about a fifth of the time of decoding, which has the other cores.
        workers = min(len(jobs), arguments.usable_cores() // 4)
        if workers > 1:
            with ThreadPoolExecutor(workers, "djs-resize") as pool:
                list(pool.map(_resize, (jobs[i::workers] for i in range(workers))))
        else:
            _resize(jobs)
        return {name: list(resized)}


def _resize(jobs: Sequence[tuple[np.ndarray, np.ndarray]]) -> None:
    cv2 = _opencv()
    for image, target in jobs:
        height, width = target.shape[:2]
        # Bilinear sampling skips pixels when it shrinks by two or more, so average pairs first.
        while image.shape[0] >= 2 * height or image.shape[1] >= 2 * width:
            fy = 0.5 if image.shape[0] >= 2 * height else 1.0
            fx = 0.5 if image.shape[1] >= 2 * width else 1.0
            image = cv2.resize(image, None, fx=fx, fy=fy, interpolation=cv2.INTER_AREA)
        cv2.resize(image, (width, height), dst=target, interpolation=cv2.INTER_LINEAR)


def _opencv() -> Any:
    try:
        return importlib.import_module("cv2")
    except ImportError as error:
        raise ImportError(
            "resize_to needs OpenCV: install the 'resize' extra, or opencv-python-headless"
        ) from error


def resize_to(height: int, width: int) -> ResizeTo:
    """Resizes host images with OpenCV, straight into the batch, while DALI decodes the next.

    On a host with no GPU decoder this is much faster than `fn.resize`. It is bilinear, after
    averaging wherever an axis shrinks by two or more. It needs the `resize` extra.
    """
    _opencv()
    return ResizeTo(
        arguments.integer("height", height, least=1), arguments.integer("width", width, least=1)
    )


Collate = PadTo | ResizeTo
