"""The dataset layer: slow sources, views, Arrow, and going to a far step."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import datasets
import numpy as np

import dali_jax_sharding as djs
from benchmarks import harness
from benchmarks.harness import OURS, Loader, Result, Setting, Target, endless

BATCH, WIDTH, LATENCY = 256, 1024, 0.02


class _Slow:
    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, i: int) -> dict[str, int]:
        time.sleep(LATENCY)
        return {"id": i}


def _loader(dataset: Any, **options: Any) -> Loader:
    placed = {"batch_size": BATCH, "sharding": harness.rows_on(4), "mask": None}
    return lambda: endless(djs.load(dataset, shuffle=True, repeat=True, **placed, **options))


def _hugging_face(tokens: np.ndarray, setting: Setting) -> dict[str, Loader]:
    """Both read the same memory-mapped file, in a new order for each epoch."""
    datasets.disable_progress_bars()
    datasets.Dataset.from_dict({"tokens": tokens}).save_to_disk(setting.scratch / "tokens")
    source = datasets.load_from_disk(setting.scratch / "tokens")

    def own() -> Iterator[Any]:
        while True:
            shuffled = source.shuffle(keep_in_memory=True).with_format("numpy", dtype=np.int32)
            yield from harness.placed(shuffled.iter(BATCH, True), harness.rows_on(4))

    return {OURS: _loader(djs.as_dataset(source)), "its own iter()": own}


def _far_step(tokens: np.ndarray, step: int) -> Callable[[], float]:
    def microseconds() -> float:
        with djs.load({"tokens": tokens}, batch_size=BATCH, shuffle=True, repeat=True) as batches:
            start = time.perf_counter()
            for _ in range(20):
                batches.seek(step)
                batches.set_state(batches.get_state())
                next(batches)
            return (time.perf_counter() - start) / 20 * 1e6

    return microseconds


def run(setting: Setting) -> Iterator[Result]:
    slow = djs.as_dataset(_Slow(), types={"id": "int32"})
    work = harness.race(
        "A source with 20 ms of latency", {OURS: _loader(slow, readers=64)}, BATCH, setting
    )
    yield Target("Samples a second at 20 ms each, readers=64", work.values[OURS], 2000)

    rows = 2048 if setting.toy else 32_768
    tokens = np.random.default_rng(0).integers(50_000, size=(rows, WIDTH), dtype=np.int32)
    whole = djs.as_dataset({"tokens": tokens})
    view, unused = f"{OURS} (a slice of a split)", f"{OURS} (beside an unused list)"
    loaders = {
        OURS: _loader(whole),
        view: _loader(whole.split([0.9, 0.1])[0][1:]),
        unused: _loader(
            {"tokens": tokens, "note": ["text"] * rows}, transform=lambda s: {"tokens": s["tokens"]}
        ),
    }
    work = harness.race("Token rows through views", loaders, BATCH, setting)
    yield Target("A view against its array", work.ratios(view, OURS), 0.8)
    yield Target("An array beside an unused list", work.ratios(unused, OURS), 0.8)

    work = harness.race(
        "Token rows from Hugging Face", _hugging_face(tokens, setting), BATCH, setting
    )
    yield from (
        work,
        Target("Hugging Face: against its own iter()", work.ratios(OURS, work.best()), 3),
    )

    measures = {"step 10": _far_step(tokens, 10), "step 10**9": _far_step(tokens, 10**9)}
    work = harness.interleave("seek, set_state and a batch", "µs", measures, setting.rounds)
    yield Target(
        "Time to resume at step 10**9 against step 10",
        work.ratios(*reversed(measures)),
        at_most=1.1,
    )
