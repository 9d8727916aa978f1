"""Orders: which sample of a dataset stands at each position of an epoch."""
