"""One process meets bad data. The job goes on, or ends at once with that error."""

import re

import pytest

from tests.distributed.launch import launch


def run(name):
    return launch(name, 2, 1, seconds=80, module="tests.distributed.failure_workers")


def test_errors_that_the_program_gets_past_end_nothing():
    for outcome in run("survivable"):
        message, total = outcome.value
        assert "ended after 1 of the epoch's 4 steps" in message  # strict, across processes
        assert total == 2 * (0 + 1 + 2 + 3)


@pytest.mark.parametrize(
    "name", ["finally_takes_a_batch", "caught_and_then_exits", "local_error_ends_the_process"]
)
def test_a_failure_ends_the_other_process_too(name):
    waiting, failed = run(name)
    assert (waiting.code, failed.code) == (1, 1), (waiting.output, failed.output)
    assert re.search("DataError on process 1: epoch 0, step 2.*disk on fire", waiting.output)
