"""Every use of DALI's private API, and of behaviour that DALI does not document.

Each has a test in `tests/dali/test_private.py`, so that a DALI release which changes one fails
there, and not in a user's batches.
"""

import contextlib
import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from nvidia.dali import Pipeline
from nvidia.dali.pipeline import _collect_ops
from nvidia.dali.types import PipelineAPIType

Node = Any

_ROW_STRIDE = 65537  # how far DALI's generators skip ahead from one row to the next


@dataclasses.dataclass(frozen=True)
class Operator:
    """One operator of a graph."""

    kind: str
    """The name of its schema, such as `decoders__Image`."""
    label: str
    """Its name in `fn`, for messages."""
    name: str
    arguments: Mapping[str, Any]
    """The arguments that are not other operators' outputs."""
    inputs: tuple[tuple[int, int], ...]
    """For each input: the operator's place in the list, and which of its outputs."""
    positional_inputs: int
    random: bool
    stateful: bool
    call: int
    """Equal for the operators that one call made for several sets of inputs."""
    handle: Any
    """DALI's own object. Only this file may look inside it."""

    @property
    def nesting(self) -> int:
        """1 if it leads into the branches of an `if`, -1 if it joins them again, else 0."""
        return self.kind.endswith("__Split") - self.kind.endswith("__Merge")

    @property
    def runs_python(self) -> bool:
        return "Function" in self.kind or "Numba" in self.kind


def operators(pipeline: Pipeline) -> list[Operator]:
    """Lists the operators of a pipeline, inputs before their users."""
    if not pipeline._py_graph_built and pipeline._graph_out:
        ops = _collect_ops([*_nodes(pipeline._graph_out), *pipeline._sinks])
    else:
        ops = pipeline._ops or []  # a deserialised pipeline has none
    place = {id(op): i for i, op in enumerate(ops)}
    listed = []
    for op in ops:
        schema, given = op._op.schema, op._op._init_args
        listed.append(
            Operator(
                kind=schema.Name(),
                label=op._op._operator_name().removeprefix("nvidia.dali."),
                name=op.name,
                arguments={key: given[key] for key in given if not key.startswith("_")},
                inputs=tuple((place[id(node.source)], node.index or 0) for node in op.inputs),
                positional_inputs=op.spec.NumRegularInput(),
                random=schema.HasRandomStateArg(),
                stateful=schema.IsStateful(),
                call=op.relation_id,
                handle=op,
            )
        )
    return listed


def _nodes(outputs: Sequence[Any]) -> list[Node]:
    return [node for node in outputs if hasattr(node, "source")]


def keyword_inputs(pipeline: Pipeline) -> list[str]:
    """Lists the keywords under which operators take other operators' outputs, in graph order.

    Only the serialised graph has them: protobuf field 4 of an input whose field 3 is true.
    """
    serialised = pipeline.serialize()
    return [
        serialised[match.end() : match.end() + match[1][0]].decode("latin-1")
        for match in re.finditer(rb'\x12\x03cpu\x18\x01"(.)', serialised, re.DOTALL)
    ]


def returned(pipeline: Pipeline) -> tuple[Any, ...]:
    """Gives what the pipeline's function returned, before the graph is built."""
    return tuple(pipeline._graph_out or ())


def producer(node: Node) -> tuple[str, int | None]:
    """Names the operator that a node comes from, and which of its outputs the node is."""
    return node.source.name, node.index


def random_state(key: int, first_row: int, rows: int) -> np.ndarray:
    """Builds the input of `set_random_state` for a block that begins at `first_row`.

    A state is seven 32-bit words: the 64-bit key, a 64-bit counter, a 64-bit sequence number and
    a phase. DALI reads only row 0's, and gives row i the sequence `_ROW_STRIDE * i` further on.
    So a row draws the same numbers wherever the block's boundaries are.
    """
    sequence = first_row * _ROW_STRIDE % 2**64
    words = [key % 2**32, key >> 32, 0, 0, sequence % 2**32, sequence >> 32, 0]
    return np.tile(np.array(words, np.uint32), (rows, 1))


def set_random_state(operator: Operator, state: Node) -> None:
    """Makes a random operator take its generator's state from a node at every step."""
    spec = operator.handle.spec
    spec.AddArgumentInput("_random_state", state.name, state.ndim, state.dtype, state.layout)
    operator.handle.inputs.append(state)


@dataclasses.dataclass(frozen=True)
class Source:
    """One `external_source`."""

    indexed: bool
    """It is a function of the position, so a checkpoint can resume it."""
    endless: bool
    lends_memory: bool
    """DALI may pass the source's own buffer on, and the source may then overwrite it."""


def sources(pipeline: Pipeline) -> list[Source]:
    found = []
    for operator in operators(pipeline):
        if operator.kind == "ExternalSource":
            group = getattr(operator.handle, "_group", None)
            given = getattr(group, "source_desc", None)
            found.append(
                Source(
                    indexed=bool(given and given.kind.name == "CALLABLE" and given.has_inputs),
                    endless=bool(given and given.cycle in (True, "quiet")),
                    lends_memory=bool(
                        getattr(operator.handle._op, "_no_copy", False)
                        or getattr(group, "parallel", False)
                    ),
                )
            )
    return found


def has_iter_setup(pipeline: Pipeline) -> bool:
    """Says whether a subclass feeds the pipeline, and so may end its epochs."""
    return type(pipeline).iter_setup is not Pipeline.iter_setup


def is_pipeline_def(function: object) -> bool:
    return getattr(function, "_is_pipeline_def", False)


def has_run(pipeline: Pipeline) -> bool:
    return pipeline._api_type is not None


def take_over(pipeline: Pipeline) -> None:
    """Marks a pipeline as run, and drops DALI's check against mixing its APIs.

    That check defines a class on every call, which is a quarter of the time of a small step.
    """
    pipeline._api_type = PipelineAPIType.SCHEDULED
    pipeline._check_api_type_scope = contextlib.nullcontext


def is_checkpointing(pipeline: Pipeline) -> bool:
    return bool(pipeline._enable_checkpointing)


def enable_checkpointing(pipeline: Pipeline) -> None:
    """Turns checkpointing on after the graph is known, but before it is built."""
    pipeline._enable_checkpointing = True


def progress(pipeline: Pipeline) -> tuple[int, int]:
    """Gives the times its sources have ended, and the batches returned since.

    Both are in every checkpoint, whichever iterator wrote it.
    """
    return pipeline._epoch_idx, pipeline._consumer_iter


def checkpoint_with_note(pipeline: Pipeline, note: str) -> bytes:
    """Takes a checkpoint that also holds a text, where NVIDIA's iterators keep their counters."""
    return pipeline._get_checkpoint(iterator_data=note)


def restored_note(pipeline: Pipeline) -> str:
    """Gives the text in the checkpoint that a built pipeline was restored from, if any."""
    return (pipeline._iterator_data or b"").decode()


def disown_built_pipelines() -> list[Pipeline]:
    """Takes every built pipeline off the list that DALI shuts down at exit, and returns them."""
    built = {ref: one for ref in list(Pipeline._pipes) if (one := ref()) and one._pipe}
    Pipeline._pipes.difference_update(built)
    return list(built.values())


def start_workers(pipeline: Pipeline) -> None:
    """Starts the processes of `parallel` sources, which must come before any pipeline's build."""
    if not pipeline._built:
        pipeline.start_py_workers()


def output_gpu(pipeline: Pipeline) -> int | None:
    """Gives the CUDA ordinal of a built pipeline, unless all its outputs are on the host."""
    outputs = pipeline._names_and_devices
    on_host = outputs is not None and all(device == "cpu" for _, device in outputs)
    return None if on_host else pipeline.device_id


def shut_down(pipeline: Pipeline) -> None:
    """Frees threads and buffers now, though a traceback may still refer to the pipeline."""
    pipeline._shutdown()


def means_too_many_shards(error: Exception) -> bool:
    """Recognises the build error of a reader that has more shards than samples."""
    return "num_shards_ <=" in str(error)


def means_no_checkpointing(error: Exception) -> bool:
    """Recognises the error of an operator or executor that cannot be checkpointed."""
    return "checkpoint" in str(error).lower()


def means_conditionals_needed(error: Exception) -> bool:
    """Recognises the error of an `if` on a node, in a pipeline without `enable_conditionals`."""
    return "enable_conditionals" in str(error)


def reason(error: BaseException) -> str:
    """Shortens one of DALI's long messages to the operator and what it met."""
    head, found, tail = str(error).partition("encountered:")
    if not found:
        return f"{type(error).__name__}: {error}"
    operator = head.split("`")[1].removeprefix("nvidia.dali.") if "`" in head else "an operator"
    what = tail.strip().partition("\n")[0]
    if what.startswith(("nvImageCodec failure", "Failed to decode")):
        what = f"the data is truncated, corrupt or not in a supported format ({what.rstrip(' :')})"
    return f"{operator} failed: {what}"
