"""Host time per call of a jitted step with 300 leaves, and the memory of loading weights."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import dali_jax_sharding as djs
from benchmarks import harness, weights
from benchmarks.harness import Result, Setting, Target

LEAVES = 300


class _Model(nnx.Module):
    def __init__(self) -> None:
        rngs = nnx.Rngs(0)
        for i in range(LEAVES // 2):  # so many random initialisers would take minutes to compile
            layer = nnx.Linear(4, 4, kernel_init=nnx.initializers.ones, rngs=rngs)
            setattr(self, f"layer{i}", layer)


def _plain_state() -> dict[str, Any]:
    return {f"layer{i}": {"w": jnp.ones((4, 4)), "b": jnp.ones(4)} for i in range(LEAVES // 2)}


def _plain_step(state: Any, batch: jax.Array) -> tuple[Any, jax.Array]:
    return jax.tree.map(lambda leaf: leaf + 1, state), batch + 1


def _nnx_step(model: _Model, batch: jax.Array) -> jax.Array:
    nnx.update(model, jax.tree.map(lambda leaf: leaf + 1, nnx.state(model)))
    return batch + 1


def _distilling_step(student: Any, teacher: Any, batch: jax.Array) -> tuple[Any, jax.Array]:
    return jax.tree.map(jnp.add, student, teacher), batch + 1


def _timer(
    step: Callable[..., Any], state: Any, rest: list[Any], calls: int
) -> Callable[[], float]:
    def measure() -> float:
        nonlocal state
        times = []
        for _ in range(calls):
            start = time.perf_counter()
            result = step(state, *rest)
            times.append(time.perf_counter() - start)
            jax.block_until_ready(result)  # the devices' own time is not the host's
            state = result[0] if isinstance(result, tuple) else state
        return 1e6 * sorted(times)[calls // 2]

    return measure


def run(setting: Setting) -> Iterator[Result]:
    sharding = harness.rows_on(4)
    batch = jax.device_put(jnp.ones((64, 8)), sharding)
    teacher = djs.init_state(_plain_state, mesh=sharding.mesh)
    for name, peer, jit, init, step, frozen, limit in (
        ("pytree", "jax.jit", jax.jit, _plain_state, _plain_step, [], 1.3),
        ("with a teacher", "jax.jit", jax.jit, _plain_state, _distilling_step, [teacher], 1.3),
        ("NNX", "nnx.jit", nnx.jit, _Model, _nnx_step, [], 1),
    ):
        update = [True] + [False] * len(frozen)
        ours = djs.jit_step(step, states=len(update), update=update)
        steps = {"jit_step": ours, peer: jit(step, donate_argnums=0)}
        calls = 3 if setting.toy else 100
        measures = {
            who: _timer(jitted, djs.init_state(init, mesh=sharding.mesh), [*frozen, batch], calls)
            for who, jitted in steps.items()
        }
        yield (
            work := harness.interleave(
                f"Step with 300 leaves: {name}", "µs", measures, setting.rounds
            )
        )
        yield Target(
            f"jit_step's time against {peer}: {name}", work.ratios("jit_step", peer), at_most=limit
        )

    rounds = 1 if setting.toy else min(setting.rounds, 3)
    for source, peaks in weights.peaks(8 if setting.toy else 128, rounds).items():
        yield (work := harness.Work(f"Peak memory, weights from {source}", "MiB", peaks))
        ratios = work.ratios("init_state", "device_put")
        yield Target(f"init_state's memory against device_put: {source}", ratios, at_most=1.3)
