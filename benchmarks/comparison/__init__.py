"""Reproduces the README's feature comparison: `python -m benchmarks.comparison`.

Each loader has a module with one function for each row. Such a function runs the loader on the data
of `inputs`, and a function of `verdicts`, the same for all loaders, words what came out.
"""
