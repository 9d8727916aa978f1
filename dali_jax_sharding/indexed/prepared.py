"""A dataset and its transform, checked against each other."""

import dataclasses
from collections.abc import Iterable
from typing import Self

from dali_jax_sharding.dali.graph import Graph, Transform
from dali_jax_sharding.datasets.contract import Fields, Readable

_PROBES = 16


@dataclasses.dataclass(frozen=True)
class PreparedDataset:
    """A dataset with its traced transform: all that is needed to make a block of outputs."""

    dataset: Readable
    fields: Fields
    """All of the dataset's fields, which the transform may choose from."""
    needed: Fields
    """The fields that the transform uses. No other is read."""
    transform: Transform
    graph: Graph

    @classmethod
    def of(
        cls,
        dataset: Readable,
        transform: Transform | None,
        candidates: Iterable[int],
        gpu: int | None = None,
        rows: int = _PROBES,
    ) -> Self:
        """Traces the transform. Up to `rows` of `candidates` may be read to find the fields."""
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function or None, got {transform!r:.80}")
        fields = dataset._sample_fields(candidates, min(rows, _PROBES))
        if not fields:
            raise ValueError("the dataset's samples have no fields")
        if transform is None:
            graph = Graph(tuple(fields), {name: name for name in fields}, {})
        else:
            from dali_jax_sharding.dali import tracing

            _, graph = tracing.trace(transform, fields, batch_size=1, num_threads=1, device_id=gpu)
        # A field that goes both into DALI and into the batch is kept, so it is not transient.
        needed = {name: dataclasses.replace(fields[name], transient=True) for name in graph.fed}
        needed.update({name: fields[name] for name in graph.passed.values()})
        for name, field in needed.items():
            if field.dtype is None:
                raise TypeError(
                    f"field {name!r} is not numeric, so it cannot be an output or an operator's "
                    "input; pass a transform that leaves it out, or convert it in the dataset"
                )
        return cls(dataset, fields, needed, transform or dict, graph)
