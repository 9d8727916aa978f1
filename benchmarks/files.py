"""Reading alone: files into eight pipelines that do nothing with them, as GPUs would leave it."""

import os
from collections.abc import Iterator
from typing import Any

from nvidia.dali import fn

import dali_jax_sharding as djs
from benchmarks import harness
from benchmarks.harness import OURS, Loader, Result, Setting, Target, endless

BATCH, PIPELINES, FILE_BYTES = 1024, 8, 110_000
READER = "DALI's reader"


def loaders(setting: Setting) -> dict[str, Loader]:
    root = setting.scratch / "files" / "class"
    root.mkdir(parents=True)
    for i in range(1024 if setting.toy else 4096):
        (root / f"{i}.jpg").write_bytes(os.urandom(FILE_BYTES))
    folder, sharding = djs.ImageFolder(root.parent), harness.rows_on(PIPELINES)

    def last_byte(sample: dict[str, Any]) -> dict[str, Any]:
        return {"byte": sample["data"][-1], "label": sample["label"]}

    @djs.data_iterator(reader_name="reader", sharding=sharding)
    def reader(shard_id: int, num_shards: int) -> dict[str, Any]:
        data, label = fn.readers.file(
            file_root=str(root.parent),
            shard_id=shard_id,
            num_shards=num_shards,
            shuffle_after_epoch=True,
            name="reader",
        )
        return last_byte({"data": data, "label": label})

    options = {"batch_size": BATCH, "sharding": sharding, "shuffle": True, "num_threads": PIPELINES}
    return {
        OURS: lambda: endless(djs.load(folder, last_byte, **options)),
        READER: lambda: endless(reader(batch_size=BATCH, num_threads=1)),
    }


def run(setting: Setting) -> Iterator[Result]:
    work = harness.race("110 KB files into 8 idle pipelines", loaders(setting), BATCH, setting)
    yield from (work, Target("Files: against DALI's own reader", work.ratios(OURS, READER), 0.8))
