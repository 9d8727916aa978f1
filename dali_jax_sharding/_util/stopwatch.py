"""Adds up the time spent in some parts of the code."""

import time


class Stopwatch:
    """Runs inside its `with` blocks. It belongs to one thread."""

    def __init__(self) -> None:
        self._seconds = self._started = 0.0

    def __enter__(self) -> None:
        self._started = time.perf_counter()

    def __exit__(self, *exception: object) -> None:
        self._seconds += time.perf_counter() - self._started

    def take(self) -> float:
        """Returns the seconds since the last `take`."""
        seconds, self._seconds = self._seconds, 0.0
        return seconds
