"""The figures behind `stats()`."""

import dataclasses
import time


@dataclasses.dataclass
class Meter:
    """Counts deliveries, from the first call of `next()` to the end of the latest."""

    batches: int = 0
    samples: int = 0
    waited: float = 0.0
    first: float = 0.0
    last: float = 0.0

    def record(self, asked_at: float, samples: int) -> None:
        self.last = time.perf_counter()
        if not self.batches:
            self.first = asked_at
        self.batches += 1
        self.samples += samples
        self.waited += self.last - asked_at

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
