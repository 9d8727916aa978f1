"""A column of paths, read as the bytes of the files that it names."""

import hashlib
import os
import string
from collections.abc import Iterator, Sequence

import numpy as np

from dali_jax_sharding._util.progress import Progress
from dali_jax_sharding.datasets import values
from dali_jax_sharding.datasets.columns import ColumnRead
from dali_jax_sharding.datasets.contract import Field, ReadContext
from dali_jax_sharding.datasets.formats.file_names import FileFinder, for_this_system
from dali_jax_sharding.datasets.formats.table.part import Origins
from dali_jax_sharding.datasets.sources.arrow_columns import ArrowColumn
from dali_jax_sharding.datasets.storage import FileStatus, read_sample_file

_ROWS_AT_ONCE = 4096


class FileColumn:
    """Files are looked up when they are read, so a table of millions opens without that."""

    def __init__(
        self,
        name: str,
        stored: ArrowColumn,
        template: str,
        origins: Origins,
        finders: Sequence[FileFinder],
    ) -> None:
        """`finders` has one for each of the table's files, since each may have its own root."""
        held = stored.field
        whole = held.dtype is not None and held.dtype.kind in "iu" and held.ndim == 0
        if not (held.text or whole):
            raise TypeError(
                f"files lists {name!r}, which is {held} and holds no paths or integer ids; leave "
                "it out of files"
            )
        self.field = Field(np.dtype(np.uint8), held.path, 1)
        self._name, self._stored, self._template = name, stored, template
        self._origins, self._finders = origins, finders
        self._formats_numbers = any(part[2] for part in string.Formatter().parse(template))

    def _written(self, value: object) -> str:
        """Puts a value into the pattern."""
        if not isinstance(value, str | int):
            raise TypeError(
                f"files lists {self._name!r}, which holds {value!r:.80} where one path should be; "
                "read several files a row with map"
            )
        # With a format such as {:06}, the text "12" would be padded on the right.
        if self._formats_numbers and isinstance(value, str) and value.isdecimal():
            value = int(value)
        try:
            return self._template.format(value)
        except ValueError as error:
            raise ValueError(
                f"the pattern {self._template!r} in files does not take {value!r:.80} ({error})"
            ) from None

    def _finder(self, index: int) -> FileFinder:
        return self._finders[self._origins.file_of(index) if len(self._finders) > 1 else 0]

    def path(self, index: int) -> str | None:
        """Gives one row's path for a message. It does not touch the disk, which may be stuck."""
        try:
            value = self._stored.python_values(np.array([index]))[0]
            return os.path.join(self._finder(index).root, self._written(value))
        except (TypeError, ValueError):
            return None

    def read(self, indices: np.ndarray, wanted: Field, context: ReadContext) -> ColumnRead:
        listed, stored = indices.tolist(), self._stored.python_values(indices)

        def read_row(row: int) -> np.ndarray | None:
            if stored[row] in (None, ""):
                if wanted.as_given:
                    return None
                raise values.null_error(self._name)
            finder, written = self._finder(listed[row]), self._written(stored[row])
            try:
                return read_sample_file(os.path.join(finder.root, for_this_system(written)))
            except FileNotFoundError:
                return read_sample_file(os.path.join(finder.root, finder.find(written)[0]))

        def name_of(index: int) -> str:
            return self.path(index) or self._origins.name(index)

        return context.watch.each(read_row, listed, name_of, user_code=False)

    def statuses(self, indices: np.ndarray) -> Iterator[FileStatus | None]:
        """Describes the file of each row. A null or a missing file gives None."""
        for index, value in zip(indices.tolist(), self._stored.python_values(indices), strict=True):
            yield None if value is None else self._finder(index).find(self._written(value))[1]

    def revision(self) -> str:
        """Hashes the size and the time of every file."""
        hasher, size = hashlib.blake2b(digest_size=16), int(self._origins.starts[-1])
        with Progress("Checking files", size) as progress:
            for start in range(0, size, _ROWS_AT_ONCE):
                indices = np.arange(start, min(start + _ROWS_AT_ONCE, size))
                found = [status or (-1, 0) for status in self.statuses(indices)]
                hasher.update(np.array(found, "<i8").tobytes())
                progress.advance(len(indices))
        return hasher.hexdigest()
