"""Model state on the same mesh as the batches. Nothing here knows of the loader.

The public functions are in `init.py`, `shardings.py`, `constraints.py`, `loops.py`, `pmap.py` and
`step/`. They share four helpers:

    frameworks.py   all that is known of Flax, Optax and Equinox
    trees.py        the names of leaves, as rules and errors spell them
    skeleton.py     a tree to a flat list of arrays, and back
    nnx_state.py    mutable NNX objects to plain trees, and back
"""
