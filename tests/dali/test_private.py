"""The contract with DALI: its private API, and behaviour that it does not document."""

import numpy as np
import pytest
from nvidia.dali import fn

from dali_jax_sharding.dali import private
from dali_jax_sharding.placement.buffers import ALIGNMENT
from tests.helpers import pipeline


@pytest.mark.parametrize("built", [False, True])
def test_operators_are_listed_with_their_arguments_and_wiring(built, reader):
    made = pipeline(lambda: fn.noise.gaussian(reader("file", 4)(name="r"), stddev=2, seed=1), 2)
    if built:
        made.build()
    read, noise = private.operators(made)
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
    assert private.sources(made) == [private.Source(*expected)]


def test_a_checkpoint_is_of_the_next_batch_and_counts_the_batches(reader):
    def make(**options):
        made = pipeline(reader("file", 9), 2, **options)
        private.enable_checkpointing(made)
        made.build()
        return made

    first = make()
    assert private.is_checkpointing(first) and not private.has_run(first)
    first.run(), first.run()
    second = make(checkpoint=first.checkpoint())
    assert private.has_run(first) and private.progress(second) == (0, 2)
    assert second.run()[0].as_array().ravel().tolist() == [4, 5]
    assert private.output_gpu(second) is None


def test_output_buffers_are_aligned_and_outlive_their_pipeline(reader):
    made = pipeline(reader("numpy", 9), 3)
    held = [np.asarray(made.run()[0].as_tensor()) for _ in range(6)]
    private.shut_down(made)
    assert np.ravel(held).tolist() == list(range(9)) * 2
    assert {array.ctypes.data % ALIGNMENT for array in held} == {0}
