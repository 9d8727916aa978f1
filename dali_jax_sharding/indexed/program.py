"""A dataset and its transform, checked against each other."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Self

from dali_jax_sharding.dali.graph import Graph, Transform
from dali_jax_sharding.datasets.contract import Field, Records

_PROBES = 16


@dataclasses.dataclass(frozen=True)
class Program:
    records: Records
    fields: Mapping[str, Field]
    transform: Transform
    graph: Graph

    @classmethod
    def plan(
        cls,
        records: Records,
        transform: Transform | None,
        candidates: Iterable[int],
        gpu: int | None = None,
        rows: int = _PROBES,
    ) -> Self:
        """Traces the transform. Up to `rows` of `candidates` may be read to find the fields."""
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function or None, got {transform!r:.80}")
        fields = records.fields(candidates, min(rows, _PROBES))
        if not fields:
            raise ValueError("the dataset's samples have no fields")
        if transform is None:
            graph = Graph(tuple(fields), {name: name for name in fields}, {})
        else:
            from dali_jax_sharding.dali import tracing

            _, graph = tracing.trace(transform, fields, batch_size=1, num_threads=1, device_id=gpu)
        program = cls(records, fields, transform or dict, graph)
        for name, field in program.needed.items():
            if field.dtype is None:
                raise TypeError(
                    f"field {name!r} is not numeric, so it cannot be an output or an operator's "
                    "input; pass a transform that leaves it out, or convert it in the dataset"
                )
        return program

    @property
    def needed(self) -> dict[str, Field]:
        """The fields that are read."""
        fed = {
            name: dataclasses.replace(self.fields[name], transient=True) for name in self.graph.fed
        }
        return {**fed, **{name: self.fields[name] for name in self.graph.passed.values()}}
