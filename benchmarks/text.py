"""Packing and mixing, against Grain."""

import time
from collections.abc import Iterator
from typing import Any

import grain
import numpy as np
import pyarrow as pa

import dali_jax_sharding as djs
from benchmarks import harness
from benchmarks.harness import OURS, Loader, Result, Setting, Target, endless
from dali_jax_sharding.datasets.packing_plan import plan_packing

BATCH, LENGTH, WEIGHTS = 64, 2048, [0.6, 0.3, 0.1]
ONE_FILE, UNMIXED = f"{OURS} (one file)", f"{OURS} (unmixed)"


def _ours(dataset: Any, batch_size: int = BATCH) -> Loader:
    placed = {"batch_size": batch_size, "sharding": harness.rows_on(4), "mask": None}
    return lambda: endless(djs.load(dataset, shuffle=True, repeat=True, **placed))


def _inline(dataset: grain.MapDataset) -> grain.IterDataset:
    """Grain's threads only slow down data that is in memory."""
    return dataset.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))


def _documents(count: int) -> pa.LargeListArray:
    lengths = np.random.default_rng(0).lognormal(5.5, 1, count).astype(int).clip(1, LENGTH)
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    return pa.LargeListArray.from_arrays(offsets, np.ones(offsets[-1], np.int32))


def _packing(setting: Setting) -> Iterator[Result]:
    documents = _documents(2000 if setting.toy else 100_000)
    packed = djs.pack(pa.table({"tokens": documents}), LENGTH)
    arrays = np.split(documents.values.to_numpy(), documents.offsets.to_numpy()[1:-1])
    source = grain.MapDataset.source([{"tokens": one} for one in arrays]).shuffle(0).repeat()

    def first_fit(bins: int) -> Loader:
        rows = grain.experimental.FirstFitPackIterDataset(
            _inline(source), length_struct={"tokens": LENGTH}, num_packing_bins=bins
        )
        return lambda: harness.placed(rows.batch(BATCH), harness.rows_on(4))

    peers = {f"Grain ({bins} bins)": first_fit(bins) for bins in (64, 512)}
    work = harness.race("Packed rows of 2,048", {OURS: _ours(packed), **peers}, BATCH, setting)
    yield from (
        work,
        Target("Packing: against Grain's first fit", work.ratios(OURS, work.best()), 10),
    )

    def filled(loader: Loader) -> float:
        batches = loader()
        return 100 * np.mean([np.mean(np.asarray(next(batches)["tokens"])) for _ in range(16)])

    ours = 100 * len(documents.values) / (len(packed) * LENGTH)
    yield Target("Packing: per cent full", [ours], 99.8)
    yield Target("Packing: points fuller than Grain", [ours - max(map(filled, peers.values()))], 0)

    lengths = np.random.default_rng(0).lognormal(5.5, 1, 10**4 if setting.toy else 10**7)
    start = time.perf_counter()
    plan_packing(lengths.astype(int), LENGTH)
    yield Target("Seconds to plan ten million documents", [time.perf_counter() - start], at_most=30)


class _Rows:
    """What `Tokens` gives, as a Grain source of views."""

    def __init__(self, path: str) -> None:
        tokens = np.asarray(np.memmap(path, np.uint16, "r"))
        self._windows = np.lib.stride_tricks.sliding_window_view(tokens, LENGTH + 1)[::LENGTH]

    def __len__(self) -> int:
        return len(self._windows)

    def __getitem__(self, index: Any) -> np.ndarray:
        return self._windows[index]


def _mixing(setting: Setting) -> Iterator[Result]:
    rng, paths = np.random.default_rng(0), [str(setting.scratch / f"{i}.bin") for i in range(3)]
    for path in paths:
        rng.integers(50_000, size=LENGTH * (256 if setting.toy else 8192), dtype="u2").tofile(path)
    files = [djs.Tokens(path, LENGTH, dtype="uint16") for path in paths]

    def in_grain() -> Iterator[Any]:
        parts = [grain.MapDataset.source(_Rows(path)).shuffle(0).repeat() for path in paths]
        windows = _inline(grain.MapDataset.mix(parts, WEIGHTS).batch(256, batch_fn=np.stack))
        batches = (
            {"tokens": w[:, :-1].astype("i4"), "targets": w[:, 1:].astype("i4")} for w in windows
        )
        return harness.placed(batches, harness.rows_on(4))

    loaders = {
        OURS: _ours(djs.mix(files, WEIGHTS), 256),
        ONE_FILE: _ours(files[0], 256),
        "Grain": in_grain,
    }
    work = harness.race("A mixture of three token files", loaders, 256, setting)
    yield work
    yield Target("Mixture: against one file", work.ratios(OURS, ONE_FILE), 0.7)
    yield Target("Mixture: against Grain's mix", work.ratios(OURS, "Grain"), 5)

    size = 5000 if setting.toy else 200_000
    rows = djs.as_dataset(
        {"x": np.ones((size, 256), np.float32), "label": rng.integers(1000, size=size)}
    )
    loaders = {OURS: _ours(djs.mix(rows.groups("label")), 256), UNMIXED: _ours(rows, 256)}
    work = harness.race("1,000 balanced classes", loaders, 256, setting)
    yield Target("1,000 balanced classes: against unmixed", work.ratios(OURS, UNMIXED), 0.5)


def run(setting: Setting) -> Iterator[Result]:
    yield from _packing(setting)
    yield from _mixing(setting)
