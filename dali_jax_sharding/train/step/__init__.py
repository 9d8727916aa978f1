"""`jit_step` and its machinery.

One call of a step passes through these files, in order:

    wrapper.py          `jit_step`, and the `JittedStep` that it returns
    dispatch.py         all the work of each call; it uses the files below
    signature.py        sorts the arguments into states, static, donated and kept ones
    previous.py         recognises the next call of a loop, which needs less work
    split_cache.py      turns NNX objects into plain trees, quickly
    checks.py           on the first call of a kind, refuses arguments that cannot work
    specialization.py   on the first call of a kind, builds the jitted function
    placing.py          finds the mesh, and puts unplaced state on it
    donation.py         copies any buffer that it would be unsafe to donate
    writes.py           reports a write to a frozen state
    results.py          finds the new state among the step's results, and puts it back

Work that is the same for many calls belongs in a `Specialization`. The rest is paid on every step,
and `benchmarks/steps.py` measures it.
"""
