"""`cache`: run a transform once, and keep the results."""

import contextlib
import fcntl
import pathlib
import re
import secrets
import shutil
from collections.abc import Iterator
from typing import Any

from dali_jax_sharding._util import hashing
from dali_jax_sharding._util.progress import Progress
from dali_jax_sharding.dali.graph import Transform
from dali_jax_sharding.datasets.formats import cache_files
from dali_jax_sharding.datasets.sources import Source, readable
from dali_jax_sharding.datasets.storage import Path
from dali_jax_sharding.indexed import scan
from dali_jax_sharding.indexed.prepared import PreparedDataset


def cache(dataset: Source, transform: Transform | None, directory: Path) -> cache_files.Cache:
    """Runs a deterministic transform once, into memory-mapped files, and returns them as a dataset.

    The files go into a folder of `directory` that is named after the dataset and the transform,
    so a change to either builds a new cache. Nothing else in `directory` is touched. The folder
    appears only when it is complete, and several processes may call this at once.

    Args:
        dataset: as for `load`.
        transform: as for `load`, but with no random operator and no Python function. It runs on
            the CPU. Its outputs may be ragged.
        directory: where caches are kept. It is created if need be.
    """
    records = readable(dataset)
    prepared = PreparedDataset.of(records, transform, range(len(records)))
    graph = prepared.graph
    if graph.generators:
        raise ValueError(
            "the transform has random operators, and a cache would freeze one draw for all "
            "epochs; cache the deterministic part, and give the rest to load()"
        )
    if graph.opaque:
        raise ValueError(
            f"the transform has {graph.opaque[0]}, whose randomness or changes a cache could not "
            "notice; use DALI's operators, or do that work in the dataset"
        )
    classes = getattr(dataset, "classes", None)
    named = isinstance(classes, list | tuple) and all(isinstance(name, str) for name in classes)
    recipe = [len(records), graph.names, graph.passed, graph.signature]
    if graph.computed:
        from dali_jax_sharding.dali import tracing

        recipe.append(tracing.keyword_inputs(prepared.transform, prepared.fields))
    facts = {
        "size": len(records),
        "classes": classes if named else None,
        "fingerprint": hashing.digest(records._state_fingerprint().contents, recipe),
    }
    key = hashing.digest(records._cache_revision(prepared.needed), facts)
    folder = pathlib.Path(directory).absolute() / f"djs-cache-{key}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _one_builder(folder):
            if not folder.exists():
                _build(prepared, folder, facts)
    return cache_files.Cache(folder)


@contextlib.contextmanager
def _one_builder(folder: pathlib.Path) -> Iterator[None]:
    """Makes other builders wait, and clears away what killed ones left."""
    with folder.with_suffix(".lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError:  # a file system without locks: each builds, and the first to finish wins
            pass
        else:
            for left in folder.parent.iterdir():
                if re.fullmatch(rf"{folder.name}\.partial-[0-9a-f]{{16}}", left.name):
                    shutil.rmtree(left, ignore_errors=True)
        yield


def _build(prepared: PreparedDataset, folder: pathlib.Path, facts: dict[str, Any]) -> None:
    size = len(prepared.dataset)
    transformer = scan.transformer_for(prepared)
    layouts: dict[str, str] = {}

    def batches() -> Iterator[dict[str, Any]]:
        with Progress("Caching", size) as progress:
            for block in scan.scan(prepared):
                yield transformer.outputs(block)
                progress.advance(len(block))
        layouts.update(transformer.layouts)

    partial = folder.with_suffix(f".partial-{secrets.token_hex(8)}")
    partial.mkdir()
    try:
        cache_files.write(partial, batches(), layouts, facts)
        partial.rename(folder)
    except OSError as error:
        if not folder.exists():
            error.add_note(f"The cache was not written; is there room in {folder.parent}?")
            raise
    finally:
        transformer.close()
        shutil.rmtree(partial, ignore_errors=True)
