"""The only library code that imports DALI. Callers import it once a pipeline is needed."""
