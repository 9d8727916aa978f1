"""Runs a function of a workers module in real processes, joined over loopback."""

import contextlib
import dataclasses
import json
import socket
import subprocess
import sys
import tempfile
import time

from tests.helpers import environment


@dataclasses.dataclass
class Outcome:
    code: int
    output: str

    @property
    def value(self):
        assert self.code == 0, self.output
        return json.loads(self.output.rpartition("RESULT ")[2].splitlines()[0])


def launch(name, processes, devices, *args, seconds=120, module="tests.distributed.workers"):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", module, name, json.dumps(args)]
    deadline = time.monotonic() + seconds
    with contextlib.ExitStack() as stack:
        children = []
        for rank in range(processes):
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            child = subprocess.Popen(
                [*command, str(port), str(processes), str(rank)],
                env=environment(JAX_NUM_CPU_DEVICES=str(devices)),
                stdout=log,
                stderr=log,
            )
            stack.callback(child.wait)
            stack.callback(child.kill)
            children.append((child, log))
        outcomes = []
        for child, log in children:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(max(0, deadline - time.monotonic()))
            log.seek(0)
            outcomes.append(Outcome(child.returncode, log.read()))
    assert None not in [outcome.code for outcome in outcomes], f"the job hung: {outcomes}"
    return outcomes


def results(*args):
    return [outcome.value for outcome in launch(*args)]
