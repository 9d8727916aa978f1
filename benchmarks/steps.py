"""Host time per call of a jitted step with 300 leaves."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import dali_jax_sharding as djs
from benchmarks import harness
from benchmarks.harness import Result, Setting, Target

LEAVES = 300


class _Model(nnx.Module):
    def __init__(self) -> None:
        for i in range(LEAVES // 2):
            setattr(self, f"layer{i}", nnx.Linear(4, 4, rngs=nnx.Rngs(i)))


def _plain_state() -> dict[str, Any]:
    return {f"layer{i}": {"w": jnp.ones((4, 4)), "b": jnp.ones(4)} for i in range(LEAVES // 2)}


def _plain_step(state: Any, batch: jax.Array) -> tuple[Any, jax.Array]:
    return jax.tree.map(lambda leaf: leaf + 1, state), batch + 1


def _nnx_step(model: _Model, batch: jax.Array) -> jax.Array:
    nnx.update(model, jax.tree.map(lambda leaf: leaf + 1, nnx.state(model)))
    return batch + 1


def _timer(
    step: Callable[..., Any], state: Any, batch: jax.Array, calls: int
) -> Callable[[], float]:
    def measure() -> float:
        nonlocal state
        times = []
        for _ in range(calls):
            start = time.perf_counter()
            result = step(state, batch)
            times.append(time.perf_counter() - start)
            jax.block_until_ready(result)  # the devices' own time is not the host's
            state = result[0] if isinstance(result, tuple) else state
        return 1e6 * sorted(times)[calls // 2]

    return measure


def run(setting: Setting) -> Iterator[Result]:
    sharding = harness.rows_on(4)
    batch = jax.device_put(jnp.ones((64, 8)), sharding)
    for name, peer, jit, init, step, limit in (
        ("pytree", "jax.jit", jax.jit, _plain_state, _plain_step, 1.3),
        ("NNX", "nnx.jit", nnx.jit, _Model, _nnx_step, 1),
    ):
        steps = {"jit_step": djs.jit_step(step), peer: jit(step, donate_argnums=0)}
        calls = 3 if setting.toy else 100
        measures = {
            who: _timer(jitted, djs.init_state(init, mesh=sharding.mesh), batch, calls)
            for who, jitted in steps.items()
        }
        yield (
            work := harness.interleave(
                f"Step with 300 leaves: {name}", "µs", measures, setting.rounds
            )
        )
        yield Target(
            f"jit_step's time against {peer}", work.ratios("jit_step", peer), at_most=limit
        )
