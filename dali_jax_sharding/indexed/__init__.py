"""The engine behind `load` and `cache`: it reads a dataset by index, and owns the order."""
