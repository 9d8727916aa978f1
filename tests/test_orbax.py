import json
import signal

import numpy as np
import orbax.checkpoint as ocp
import pytest

import dali_jax_sharding as djs
from dali_jax_sharding.orbax import IteratorRestore, IteratorSave
from tests.distributed.workers import from_dataset, from_reader
from tests.helpers import assert_same_batches, epochs, reader_pipelines, rows_on, run_python

TRAIN = """
    import json, os, signal, sys
    import jax, jax.numpy as jnp, numpy as np, orbax.checkpoint as ocp
    import dali_jax_sharding as djs
    from dali_jax_sharding import orbax
    from tests.distributed import workers
    from tests.helpers import rows_on

    directory, feed, devices, kill = sys.argv[1:]
    sharding = rows_on(int(devices))
    batches = getattr(workers, feed)(sharding, seed=1)
    w = djs.init_state(lambda: {"w": jnp.ones(8)}, mesh=sharding.mesh, rules=[("w", sharding.spec)])

    @djs.jit_step
    def update(state, batch):
        features = jnp.sin(batch["id"][:, None] * jnp.arange(8))
        def loss(w):
            return djs.masked_mean((features @ w - batch["u"]) ** 2, batch["valid"])
        return {"w": state["w"] - 0.1 * jax.grad(loss)(state["w"])}

    def die_at(moment):
        if kill == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    def write_then_die(directory, state, write=orbax._write):
        write(directory, state)
        die_at("saving " + directory.parent.name.split(".")[0])

    orbax._write = write_then_die
    with ocp.CheckpointManager(directory) as manager:
        start = manager.latest_step() or 0
        if start:
            items = {"model": ocp.args.StandardRestore(w), "data": orbax.IteratorRestore(batches)}
            w = manager.restore(start, args=ocp.args.Composite(**items))["model"]
        for step in range(start + 1, 11):
            batch = next(iter(batches))
            w = update(w, batch)
            print(json.dumps([step, {k: v.tolist() for k, v in batch.items()}]), flush=True)
            die_at(f"step {step}")
            if step % 2 == 0:
                items = {"model": ocp.args.StandardSave(w), "data": orbax.IteratorSave(batches)}
                manager.save(step, args=ocp.args.Composite(**items))
    print(json.dumps(["w", w["w"].tolist()]))
"""


@pytest.mark.parametrize("make", [from_reader, from_dataset])
@pytest.mark.parametrize("background", [False, True])
def test_the_position_is_the_one_at_the_call(background, make, tmp_path):
    iterator = make(rows_on(8))
    options = ocp.CheckpointManagerOptions(enable_async_checkpointing=background)
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        next(iterator)
        model = ocp.args.StandardSave({"w": np.arange(3)})
        manager.save(1, args=ocp.args.Composite(model=model, data=IteratorSave(iterator)))
        expected = epochs(iterator, 2)
    restored, other = make(rows_on(2)), make(rows_on(1))
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.restore(1, args=ocp.args.Composite(data=IteratorRestore(restored)))
        other.set_state(manager.restore(1, args=ocp.args.Composite(data=IteratorRestore()))["data"])
    assert_same_batches(epochs(restored, 2), expected)
    assert_same_batches(epochs(other, 2), expected)


@pytest.mark.parametrize(
    ("feed", "fates"),
    [
        ("from_reader", [(8, "step 5"), (2, "")]),
        ("from_dataset", [(4, "saving 6"), (1, "")]),
    ],
)
def test_a_killed_job_continues_on_other_devices(feed, fates, tmp_path):
    def run(directory, devices, kill):
        result = run_python(TRAIN, tmp_path / directory, feed, devices, kill)
        assert result.returncode == (-signal.SIGKILL if kill else 0), result.stderr
        return dict(map(json.loads, result.stdout.splitlines()))

    whole = run("whole", 8, "")
    runs = [run("cut", *fate) for fate in fates]
    np.testing.assert_allclose(runs[-1].pop("w"), whole.pop("w"), rtol=1e-5)
    assert all(batch == whole[step] for one in runs for step, batch in one.items())
    assert {step for one in runs for step in one} == set(whole)
    assert min(runs[1]) == 5 if "saving" in fates[0][1] else min(runs[1]) > 1


def test_what_could_not_be_restored_is_not_saved(reader):
    pipelines = reader_pipelines(reader("file", 8), 1, 2, {"enable_checkpointing": True})
    with pytest.raises(ValueError, match="you built"):
        IteratorSave(djs.ShardedIterator(pipelines, ["id"]))
