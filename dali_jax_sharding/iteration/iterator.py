"""`ShardedIterator`: epochs, peeking, saving and closing."""

import concurrent.futures
import enum
import threading
import time
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Self

import jax
import numpy as np
from jax.profiler import TraceAnnotation

from dali_jax_sharding._util import processes
from dali_jax_sharding._util.compat import Device
from dali_jax_sharding.errors import DataError, MisfitError
from dali_jax_sharding.feed.contract import State
from dali_jax_sharding.feed.state import unseal
from dali_jax_sharding.iteration.meter import Meter
from dali_jax_sharding.iteration.stream import Delivery, Stream, agreed_stream, check_first_batch
from dali_jax_sharding.placement import report
from dali_jax_sharding.placement.assembly import Batch, Finish
from dali_jax_sharding.placement.collate import Collate
from dali_jax_sharding.placement.layout import Shardings, requested_layout

if TYPE_CHECKING:
    from dali_jax_sharding.dali.pipelines import Pipeline

SLOW_RESET_SECONDS = 10.0


class ShardedIterator:
    """Iterates DALI pipelines as batches of sharded `jax.Array`s. One `for` loop is one epoch.

    The first ten arguments are those of `nvidia.dali.plugin.jax.DALIGenericIterator`.
    `data_iterator` and `load` return this class too.

    Args:
        pipelines: this process's pipelines, one per block of rows. They must not have run.
        output_map: a name for each output.
        size: the samples that these pipelines give in an epoch, if there is no `reader_name`.
            With neither, an epoch ends when the sources do.
        reader_name: the reader whose length is the epoch's.
        auto_reset: whether `next()` goes on with the next epoch after one `StopIteration`.
        last_batch_padded: with `size`, whether the source pads its last batch.
        last_batch_policy: `"fill"`, `"drop"` or DALI's `LastBatchPolicy`.
        prepare_first_batch: whether to wait for the first batch here.
        sharding: gives global `(B, ...)` arrays. One sharding, or a dict with one per output.
        pmap_compatible: gives a stack even for one pipeline.
        devices: gives `(n, B / n, ...)` stacks for `jax.pmap`, one slice per device.
        mask: the name of an added boolean output that is false on padding rows.
        collate: `pad_to(...)` or `resize_to(...)` for each ragged output.
        prefetch: how many batches a background thread assembles ahead; 0 means no thread.

    Example:
        >>> import jax
        >>> from nvidia.dali import fn, pipeline_def
        >>> import dali_jax_sharding as djs
        >>> @pipeline_def(batch_size=8, num_threads=1, device_id=None)
        ... def labels(shard):
        ...     options = {"shard_id": shard, "num_shards": 2, "name": "files"}
        ...     return fn.readers.file(file_root="train", **options)[1]
        >>> mesh = jax.sharding.Mesh(jax.devices()[:2], ("data",))
        >>> rows = jax.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))
        >>> batches = djs.ShardedIterator(
        ...     [labels(0), labels(1)], ["label"], reader_name="files", sharding=rows
        ... )
        >>> [batch["label"].shape for batch in batches]  # one epoch of 80 files
        [(16, 1), (16, 1), (16, 1), (16, 1), (16, 1)]
    """

    def __init__(
        self,
        pipelines: "Pipeline | Sequence[Pipeline] | Stream",
        output_map: Sequence[str],
        size: int = -1,
        reader_name: str | None = None,
        auto_reset: bool | str | None = False,
        last_batch_padded: bool = False,
        last_batch_policy: str | enum.Enum = "fill",
        prepare_first_batch: bool = True,
        sharding: Shardings | None = None,
        pmap_compatible: bool | None = None,
        *,
        devices: Sequence[Device] | None = None,
        mask: str | None = None,
        collate: Mapping[str, Collate] | None = None,
        prefetch: int = 2,
    ) -> None:
        if auto_reset not in (True, False, None, "yes", "no"):
            raise ValueError(f"auto_reset must be True, False, 'yes' or 'no', got {auto_reset!r}")
        if isinstance(pipelines, Stream):  # `load` and `data_iterator` open their own
            stream = pipelines
        else:
            # Imported here, since `load` with no transform runs without DALI.
            from dali_jax_sharding.readers.epochs import EpochOptions
            from dali_jax_sharding.readers.pipeline_feed import feed_of_built, layout_of_built

            epochs = EpochOptions.from_arguments(
                size, reader_name, last_batch_padded, last_batch_policy, mask
            )
            layout = requested_layout(sharding, devices) or layout_of_built(
                pipelines, pmap_compatible
            )
            stream = agreed_stream(
                lambda: feed_of_built(pipelines, output_map, epochs, layout),
                layout,
                Finish(mask, collate or {}),
                prefetch,
            )
        self._auto_reset = auto_reset in (True, "yes")
        self._lock = threading.RLock()
        self._peeking: concurrent.futures.Future[Batch] | None = None
        self._meter = Meter()
        self._warned: set[str] = set()
        self._adopt(stream)
        try:
            if prepare_first_batch:
                check_first_batch(self._stream)
        except BaseException:
            self.close()
            raise

    def _adopt(self, stream: Stream) -> None:
        self._stream = stream
        self._finalizer = weakref.finalize(self, stream.queue.close)
        self._position = stream.feed.start
        self._ended_size: int | None = None  # the last epoch's size, while StopIteration is due
        self._last_rows: tuple[np.ndarray | None, int] | None = None

    def _replace_stream(self, stream: Stream) -> None:
        self._stream.queue.close(timeout=None)  # the two threads must not share a dataset
        self._finalizer.detach()
        self._adopt(stream)

    def _settled(self) -> threading.RLock:
        """Returns the lock, once an earlier `peek_async` has seen the batch it asked for."""
        if self._peeking is not None:
            concurrent.futures.wait([self._peeking])
            self._peeking = None
        self._require_open()
        return self._lock

    def _require_open(self) -> None:
        if not self._finalizer.alive:
            raise ValueError("the iterator is closed; create a new one")

    def _head(self) -> Delivery:
        item = self._stream.queue.head()
        if item is None:
            raise ValueError("the iterator was closed while it waited for a batch")
        if isinstance(item, BaseException):
            # A new exception each time: a stored one would keep its callers' frames alive.
            ours = isinstance(item, DataError)
            what = str(item) if ours else f"{type(item).__name__}: {item}"
            message = f"epoch {self.epoch}, step {self.step}: {what}"
            processes.watchdog.failure = message
            kind = MisfitError if isinstance(item, MisfitError) else DataError
            raise kind(message) from (item.__cause__ or item if ours else item)
        return item

    def _advance(self, delivery: Delivery) -> None:
        self._stream.queue.pop()
        if delivery.after.epoch != self._position.epoch:
            self._ended_size = self._position.size
        self._position = delivery.after

    def __iter__(self) -> Self:
        """Starts the next epoch if the last has ended, and otherwise continues."""
        with self._settled():
            self._ended_size = None
        return self

    def __next__(self) -> Batch:
        asked_at = time.perf_counter()
        with self._settled():
            if self._ended_size is not None:
                if self._auto_reset:
                    self._ended_size = None
                raise StopIteration
            with TraceAnnotation("djs.wait"):
                delivery = self._head()
            for sample, reason in delivery.skipped.items():
                if sample not in self._warned:
                    self._warned.add(sample)
                    warnings.warn(f"skipped {sample}: {reason}", stacklevel=2)
            valid, rows = self._last_rows = delivery.valid, delivery.rows
            local = len(self._stream.feed.blocks.local)
            self._meter.record(asked_at, local * rows if valid is None else int(valid.sum()))
            processes.watchdog.failure = None
            self._advance(delivery)
            return delivery.batch

    def next(self) -> Batch:
        """Returns the next batch, as `next(iterator)` does."""
        return self.__next__()

    def __len__(self) -> int:
        """Counts the steps of the next batch's epoch, including those already taken."""
        if self._position.steps is None:
            raise TypeError("the epoch's length is unknown; pass reader_name or size")
        return self._position.steps

    def __bool__(self) -> bool:
        return True  # otherwise `if batches:` would call `len`

    def reset(self) -> None:
        """Goes to the start of the next epoch, unless the current one is untouched.

        A reader cannot seek, so mid-epoch its remaining batches are read and thrown away.
        """
        with self._settled():
            stream = self._stream
            if self.step and (feed := stream.feed.at_epoch(self.epoch + 1)):
                self._replace_stream(Stream(feed, stream.layout, stream.finish, stream.prefetch))
            warn_at = time.monotonic() + SLOW_RESET_SECONDS
            while self.step and not stream.feed.endless:
                self._advance(self._head())
                if self._position.steps is None and time.monotonic() > warn_at:
                    warn_at = float("inf")
                    warnings.warn(
                        "reset() is still reading to the end of the epoch; if the source never "
                        "ends, pass size",
                        stacklevel=2,
                    )
            self._ended_size = None

    def peek(self) -> Batch:
        """Returns the next batch without consuming it; `StopIteration` at the end of an epoch."""
        with self._settled():
            return self._peek()

    def _peek(self) -> Batch:
        if self._ended_size is not None:
            raise StopIteration
        return dict(self._head().batch)

    def peek_async(self) -> concurrent.futures.Future[Batch]:
        """Returns a future of `peek()`."""
        future: concurrent.futures.Future[Batch] = concurrent.futures.Future()

        def run() -> None:
            try:
                with self._lock:
                    batch = self._peek()
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(batch)

        with self._settled():
            future.set_running_or_notify_cancel()
            self._peeking = future
        threading.Thread(target=run, name="djs-peek", daemon=True).start()
        return future

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._position.epoch

    @property
    def step(self) -> int:
        """The batches delivered in that epoch."""
        return self._position.step

    @property
    def size(self) -> int:
        """NVIDIA's `size`: one reader's samples in an epoch, the `size` given, or -1.

        For `load` it is the dataset's length.
        """
        return self._position.size if self._ended_size is None else self._ended_size

    @property
    def batch_size(self) -> int:
        """The rows of one pipeline."""
        return self._stream.feed.blocks.rows

    @property
    def global_batch_size(self) -> int:
        """The rows of a batch, over all processes."""
        return self._stream.feed.blocks.batch_size

    @property
    def num_shards(self) -> int:
        """The number of blocks, over all processes."""
        return self._stream.feed.blocks.count

    @property
    def output_map(self) -> list[str]:
        """The names of the pipelines' outputs."""
        return list(self._stream.feed.names)

    @property
    def is_nonpadding(self) -> jax.Array:
        """The mask of the batch last delivered."""
        if self._last_rows is None:
            raise ValueError("is_nonpadding describes the last batch; call next() first")
        with self._stream.assembler.context():
            return self._stream.assembler.mask(*self._last_rows)

    @property
    def element_spec(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The shapes, types and shardings of the next batch, for `jit(...).lower`."""
        with self._settled():
            return {
                name: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)
                for name, array in self._head().batch.items()
            }

    def get_state(self) -> State:
        """Describes the next batch to be delivered, as a small dict that JSON can hold.

        Raises:
            ValueError: if the source cannot resume.
        """
        return self._stream.feed.save(self._position)

    def set_state(self, state: State | Sequence[State]) -> None:
        """Continues from a state, or from the list of all processes' states.

        Every process of the sharding must call it.

        Raises:
            ValueError: if the state does not fit. The iterator is then unchanged.
        """
        with self._settled():
            old = self._stream
            self._replace_stream(
                agreed_stream(
                    lambda: old.feed.restored(unseal(state)), old.layout, old.finish, old.prefetch
                )
            )

    def checkpoints(self) -> list[bytes]:
        """Returns a checkpoint for each pipeline, for `Pipeline(checkpoint=...)`."""
        return self._stream.feed.checkpoints(self._position)

    def stats(self) -> dict[str, float]:
        """Measures the time from the first `next()` to the latest.

        Returns:
            `batches`, `samples` (this process's valid rows), `seconds`, `samples_per_second`,
            and the time spent inside `next()` as `wait_seconds` and `wait_fraction`.
        """
        return self._meter.figures()

    def describe(self) -> str:
        """Returns a table of this process's blocks, rows and devices, and of what is copied.

        The copies are measured, by comparing buffer addresses in the first batch.
        """
        with self._settled():
            if not self._stream.assembler.hand_offs:
                self._head()
            return f"{self!r}\n{report.table(self._stream.assembler.hand_offs)}"

    def __repr__(self) -> str:
        if not hasattr(self, "_position"):
            return "<ShardedIterator, not opened>"
        parts = [
            f"epoch {self.epoch} step {self.step}",
            f"{self.num_shards} block(s) of {self.batch_size} rows",
        ]
        if hand_offs := self._stream.assembler.hand_offs:
            parts.append(report.summary(hand_offs))
        return f"<ShardedIterator {', '.join(parts)}{'' if self._finalizer.alive else ', closed'}>"

    def close(self) -> None:
        """Stops the thread and frees the pipelines. Batches and `get_state()` stay usable."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
