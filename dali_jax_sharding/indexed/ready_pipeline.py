"""Runs a ready-made transform that was given to `load` or `cache` directly."""

import dataclasses
from collections.abc import Mapping

from dali_jax_sharding.dali import tracing
from dali_jax_sharding.dali.transform_pipeline import TransformPipeline
from dali_jax_sharding.datasets.contract import HostRows
from dali_jax_sharding.errors import DataError
from dali_jax_sharding.indexed.prepared import PreparedDataset
from dali_jax_sharding.placement.buffers import Rows
from dali_jax_sharding.transforms import image_field, on_host


class ReadyPipeline:
    """Stands in for a `TransformPipeline`. It checks the pixels, and lets OpenCV do what it can."""

    def __init__(
        self,
        prepared: PreparedDataset,
        resizer: on_host.Resizer | None,
        *,
        rows: int,
        threads: int,
        gpu: int | None,
    ) -> None:
        transform, fields, graph = prepared.transform, prepared.fields, prepared.graph
        (self._field,) = graph.fed
        self._encoded = fields[self._field].ndim == 1
        self._crop, self._resizer = prepared.host_crop if resizer else None, resizer
        if self._crop:
            transform = on_host.dali_part(self._crop, encoded=self._encoded)
            fields = {self._field: dataclasses.replace(fields[self._field], path=(self._field,))}
            _, graph = tracing.trace(transform, fields, batch_size=1, num_threads=1, device_id=None)
        self._pipeline = TransformPipeline(
            transform, fields, graph, rows=rows, threads=threads, gpu=gpu
        )
        self._source: HostRows = []
        self.layouts = {image_field.OUTPUT: "HWC"}

    def submit(
        self, fields: Mapping[str, HostRows], rows: int, seed: int, epoch: int, position: int
    ) -> None:
        self._source = fields[self._field]
        if not self._encoded and (problem := image_field.bad_pixels(self._field, self._source)):
            raise DataError(problem)
        self._pipeline.submit(fields, rows, seed, epoch, position)

    def collect(self) -> dict[str, Rows]:
        outputs = self._pipeline.collect()
        if self._crop and self._resizer:
            return {
                image_field.OUTPUT: self._resizer.finish(self._source, outputs, self._crop.size)
            }
        return outputs

    def close(self) -> None:
        self._pipeline.close()
