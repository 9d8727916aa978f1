"""An Arrow table as a dataset. Needs the `arrow` extra."""

from collections.abc import Mapping

import pyarrow as pa

from dali_jax_sharding.datasets import digests, rows
from dali_jax_sharding.datasets.columns import ColumnDataset
from dali_jax_sharding.datasets.contract import Fields, Fingerprint
from dali_jax_sharding.datasets.sources.arrow_columns import ArrowColumn, columns_of


class ArrowDataset(ColumnDataset):
    """Its types are those that the table declares. A struct is a nested dict."""

    def __init__(self, table: pa.Table | pa.RecordBatch) -> None:
        self._stored = columns_of(pa.table(table))
        super().__init__(self._stored, len(table))

    def _state_fingerprint(self) -> Fingerprint:
        return Fingerprint(hash_stored(self._stored, len(self)), recipe=("Arrow",))

    def _cache_revision(self, fields: Fields) -> str:
        return digests.hash_all(self, fields)


def hash_stored(columns: Mapping[str, ArrowColumn], size: int) -> str:
    """Hashes evenly spaced rows as they are stored, alike on every host."""
    checked = rows.spread(size)
    return digests.hash_portably({name: c.python_values(checked) for name, c in columns.items()})
