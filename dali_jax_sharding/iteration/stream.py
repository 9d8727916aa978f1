"""A feed, its placement and the prefetch thread, joined into a queue of finished batches."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.profiler import TraceAnnotation

from dali_jax_sharding._util import arguments, processes
from dali_jax_sharding.errors import MisfitError
from dali_jax_sharding.feed.contract import Feed, Position, State
from dali_jax_sharding.iteration.prefetch import Prefetcher
from dali_jax_sharding.placement.assembly import Assembler, Batch, Finish
from dali_jax_sharding.placement.layout import Layout


@dataclasses.dataclass(frozen=True)
class Delivery:
    """A finished batch, with what the iterator must note when it hands the batch to the user."""

    batch: Batch
    rows: int
    """The rows in each block."""
    valid: np.ndarray | None
    skipped: dict[str, str]
    after: Position[Any]


class Stream:
    """The queue of finished batches from one feed. Going to another position makes a new stream.

    The prefetch thread keeps the stream alive. So a stream must never refer to its iterator, or
    dropping the iterator would not stop the thread.
    """

    def __init__(self, feed: Feed[Any], layout: Layout, finish: Finish, prefetch: int) -> None:
        self.feed, self.layout, self.finish, self.prefetch = feed, layout, finish, prefetch
        self.assembler = assembler = Assembler(layout, feed.blocks, feed.names, finish)

        def produce() -> Delivery:
            with TraceAnnotation("djs.fetch"):
                step = feed.read()
            with TraceAnnotation("djs.assemble"):
                batch = assembler.assemble(step.outputs, step.valid)
            rows = len(step.outputs[feed.names[0]][0])
            return Delivery(batch, rows, step.valid, dict(step.skipped), step.after)

        self.queue = Prefetcher(produce, feed.close, assembler.context, prefetch)


def agreed_stream(
    make_feed: Callable[[], Feed[Any]], layout: Layout, finish: Finish, prefetch: int
) -> Stream:
    """Opens a stream on every process of the layout, and checks that they describe the same data.

    If one process fails, or two disagree, all of them raise.
    """
    prefetch = arguments.integer("prefetch", prefetch, least=0)

    def report(stream: Stream) -> State:
        feed = stream.feed
        position = [feed.start.epoch, feed.start.step]
        shared = {**feed.identity(), "position (epoch, step)": position, "steps": feed.start.steps}
        shared.update(mask=finish.mask, collate=repr(sorted(finish.collate.items())))
        return {"shared": shared, "claims": feed.claims()}

    stream, reports = processes.exchange(
        layout.processes, lambda: Stream(make_feed(), layout, finish, prefetch), report
    )
    shared = {process: one["shared"] for process, one in reports.items()}
    processes.require_same(shared, list(shared[layout.processes[0]]))
    stream.feed.check_claims([one["claims"] for one in reports.values()])
    return stream


def check_first_batch(stream: Stream) -> None:
    """Waits for the first batch, and raises if it shows the arguments to be wrong."""

    def first() -> dict[str, str]:
        item = stream.queue.head()
        if isinstance(item, MisfitError):
            raise item
        # Any other failure is left in the queue, for `next()` to raise.
        batch = item.batch if isinstance(item, Delivery) else {}
        return {f"output {name!r}": f"{x.dtype}{list(x.shape)}" for name, x in batch.items()}

    _, reports = processes.exchange(stream.layout.processes, first, dict)
    if made := {process: one for process, one in reports.items() if one}:
        processes.require_same(made, list(next(iter(made.values()))))
