"""The contract with DALI: its private API, and behaviour that it does not document."""

import numpy as np
import pytest
from nvidia.dali import fn

from dali_jax_sharding.feeds import internals
from dali_jax_sharding.placement.buffers import ALIGNMENT
from tests.helpers import pipeline


@pytest.mark.parametrize("built", [False, True])
def test_operators_are_listed_with_their_arguments_and_wiring(built, reader):
    made = pipeline(lambda: fn.noise.gaussian(reader("file", 4)(name="r"), stddev=2, seed=1), 2)
    if built:
        made.build()
    read, noise = internals.operators(made)
    assert (read.kind, read.name, read.random, read.stateful) == ("readers__File", "r", False, True)
    assert (noise.label, noise.random, noise.inputs) == ("fn.noise.gaussian", True, ((0, 1),))
    assert noise.arguments == {"stddev": 2, "seed": 1}


@pytest.mark.parametrize(
    ("source", "options", "expected"),
    [
        (lambda step: 0, {}, (True, False, False)),
        (lambda: 0, {"no_copy": True}, (False, False, True)),
        ([0], {"cycle": "quiet"}, (False, True, False)),
        ([0], {"cycle": "raise"}, (False, False, False)),
        (lambda info: 0, {"batch": False, "parallel": True}, (True, False, True)),
    ],
)
def test_sources(source, options, expected):
    made = pipeline(lambda: fn.external_source(source, **options), 1)
    assert internals.sources(made) == [internals.Source(*expected)]


def test_a_checkpoint_is_of_the_next_batch_and_counts_the_batches(reader):
    def make(**options):
        made = pipeline(reader("file", 9), 2, **options)
        internals.enable_checkpointing(made)
        made.build()
        return made

    first = make()
    assert internals.is_checkpointing(first) and not internals.has_run(first)
    first.run(), first.run()
    second = make(checkpoint=first.checkpoint())
    assert internals.has_run(first) and internals.progress(second) == (0, 2)
    assert second.run()[0].as_array().ravel().tolist() == [4, 5]
    assert internals.output_gpu(second) is None


def test_output_buffers_are_aligned_and_outlive_their_pipeline(reader):
    made = pipeline(reader("numpy", 9), 3)
    held = [np.asarray(made.run()[0].as_tensor()) for _ in range(6)]
    internals.shut_down(made)
    assert np.ravel(held).tolist() == list(range(9)) * 2
    assert {array.ctypes.data % ALIGNMENT for array in held} == {0}
