"""Runs the `transform` of `load` on one block at a time."""

from collections.abc import Mapping

import numpy as np
from nvidia.dali import Pipeline

from dali_jax_sharding.dali import private, tensors, tracing
from dali_jax_sharding.dali.graph import Graph, Transform
from dali_jax_sharding.datasets.contract import Field, HostRows
from dali_jax_sharding.errors import DataError
from dali_jax_sharding.placement.buffers import Rows


class TransformPipeline:
    """One pipeline with at most one block in it, so that a failure touches no other block."""

    def __init__(
        self,
        transform: Transform,
        fields: Mapping[str, Field],
        graph: Graph,
        *,
        rows: int,
        threads: int,
        gpu: int | None,
    ) -> None:
        self._transform, self._fields, self._graph = transform, fields, graph
        self._options = {"batch_size": rows, "num_threads": threads, "device_id": gpu}
        self._pipeline: Pipeline | None = None
        self._lent: list[HostRows] = []
        self.layouts: dict[str, str] = {}
        """DALI's layout of each output, such as "HWC", once a block has been collected."""
        self._ready()

    def _ready(self) -> Pipeline:
        """Returns the pipeline, and first builds it if this is the start or a block has failed."""
        if self._pipeline is None:
            pipeline, traced = tracing.trace(
                self._transform, self._fields, prefetch_queue_depth=1, **self._options
            )
            if traced != self._graph:
                raise ValueError(
                    "the transform cannot be keyed by position: it builds another graph each "
                    "time it is called; draw random numbers with nvidia.dali.fn.random, and do not "
                    "change the variables that it captures"
                )
            try:
                pipeline.build()
            except RuntimeError as error:
                raise ValueError(f"cannot build the transform: {error}") from error
            private.take_over(pipeline)
            self._pipeline = pipeline
        return self._pipeline

    def submit(
        self, fields: Mapping[str, HostRows], rows: int, seed: int, epoch: int, position: int
    ) -> None:
        """Starts on `rows` samples whose first is at `position`, and returns at once."""
        pipeline = self._ready()
        self._lent = [fields[field] for field in self._graph.fed]
        try:
            for field, source in self._graph.fed.items():
                pipeline.feed_input(source, fields[field])
            for generator in range(self._graph.generators):
                state = tracing.generator_state(seed, epoch, generator, position, rows)
                pipeline.feed_input(tracing.generator_source(generator), state)
            pipeline.schedule_run()
        except Exception as error:
            raise self._failure(error) from error

    def collect(self) -> dict[str, Rows]:
        """Waits for the submitted block."""
        pipeline = self._ready()
        try:
            batches = dict(zip(self._graph.computed, pipeline.share_outputs(), strict=True))
        except Exception as error:
            raise self._failure(error) from error
        self.layouts = self.layouts or {name: batch.layout() for name, batch in batches.items()}
        outputs = {
            name: self._own(tensors.to_rows(batch, copy=False)) for name, batch in batches.items()
        }
        pipeline.release_outputs()
        return outputs

    def _own(self, rows: Rows) -> Rows:
        """Copies an output that is still a field's memory, as after `fn.reshape`."""
        if isinstance(rows, np.ndarray | list) and self._is_lent(rows):
            return [row.copy() for row in rows]
        return rows

    def _is_lent(self, rows: HostRows) -> bool:
        # DALI passes on the memory of a whole batch or of none of it, so it is enough to look at
        # one row. That row must not be empty, since an empty array shares memory with nothing.
        i = next((i for i in range(len(rows)) if rows[i].size), 0)
        return any(np.may_share_memory(_row(rows, i), _row(field, i)) for field in self._lent)

    def _failure(self, error: Exception) -> DataError:
        self.close()  # DALI calls a failed pipeline invalid; the next block gets a new one
        return DataError(private.reason(error))

    def close(self) -> None:
        if self._pipeline is not None:
            private.shut_down(self._pipeline)
            self._pipeline = None


def _row(rows: HostRows, i: int) -> np.ndarray:
    return rows[i] if isinstance(rows, list) else rows[i : i + 1]  # a view, also of scalars
