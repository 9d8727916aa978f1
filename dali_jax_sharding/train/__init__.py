"""Model state on the same mesh as the batches. Nothing here knows of the loader.

The public functions are in `init.py`, `shardings.py`, `rules.py`, `describe.py`, `constraints.py`,
`loops.py`, `pmap.py` and `step/`. The rest are their helpers:

    frameworks.py   all that is known of Flax, Optax and Equinox
    trees.py        the names of leaves, as rules and errors spell them
    skeleton.py     a tree to a flat list of arrays, and back
    nnx_state.py    mutable NNX objects to plain trees, and back
    specs.py        arithmetic on `PartitionSpec`s
    moments.py      which parameter a leaf of an optimizer's state belongs to
    origins.py      which of `init_state`'s inputs each leaf of the state is made from
    transfer.py     copies an array to a sharding, with no device holding it whole
"""
