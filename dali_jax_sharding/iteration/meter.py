"""The figures behind `stats()`."""

import time
from typing import NamedTuple


class Meter(NamedTuple):
    """Counts deliveries, from the first call of `next()` to the end of the latest."""

    batches: int = 0
    samples: int = 0
    waited: float = 0.0
    first: float = 0.0
    last: float = 0.0

    def plus(self, asked_at: float, samples: int) -> "Meter":
        """Adds a batch that was asked for at a time of `perf_counter`, and is delivered now."""
        now = time.perf_counter()
        first = self.first if self.batches else asked_at
        waited = self.waited + (now - asked_at)
        return Meter(self.batches + 1, self.samples + samples, waited, first, now)

    def figures(self) -> dict[str, float]:
        seconds = self.last - self.first
        return {
            "batches": self.batches,
            "samples": self.samples,
            "seconds": seconds,
            "samples_per_second": self.samples / seconds if seconds else 0.0,
            "wait_seconds": self.waited,
            "wait_fraction": self.waited / seconds if seconds else 0.0,
        }
