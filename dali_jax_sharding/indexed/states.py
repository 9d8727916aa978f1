"""What a state of `load` holds, and when it fits."""

from dali_jax_sharding.feed import state
from dali_jax_sharding.feed.contract import Position, State
from dali_jax_sharding.indexed.plan import LoadPlan

_PLACE = ("epoch", "samples_delivered")


def _stream_identity(plan: LoadPlan) -> State:
    """Lists what decides the row at each position. The batch size does not."""
    graph = plan.prepared.graph
    return {
        "made_by": "load",
        "dataset_size": plan.batching.dataset_size,
        "dataset_contents": plan.fingerprint.contents,
        **plan.batching.order.identity(),
        "seed": plan.seed,
        "outputs": sorted(graph.names),
        "operators": list(graph.operators),
    }


def between_processes(plan: LoadPlan, start: Position[int]) -> State:
    """Lists what the processes of one job must agree on, which is more than a state must."""
    return {
        **_stream_identity(plan),
        "batch_size": plan.batching.batch_size,
        "drop_last": plan.batching.drop_last,
        "on_error": "skip" if plan.skip else "raise",
        "types": {name: [str(f.dtype), f.ndim] for name, f in plan.prepared.needed.items()},
        "samples_delivered": start.mark,
    }


def save(plan: LoadPlan, position: Position[int]) -> State:
    place = {"epoch": position.epoch, "samples_delivered": position.mark}
    return state.seal({**_stream_identity(plan), **place})


def saved_place(plan: LoadPlan, saved: State) -> tuple[int, int]:
    """Returns the epoch and the offset of a state, if it fits."""
    state.require_match(saved, _stream_identity(plan), _PLACE)
    if not plan.masked:
        plan.batching.refuse_padding(saved["samples_delivered"])
    return saved["epoch"], saved["samples_delivered"]
