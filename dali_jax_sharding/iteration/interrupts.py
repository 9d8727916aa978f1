"""Holds Ctrl-C back during the few operations that cannot be abandoned halfway."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

INSIST_SECONDS = 1.0


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Raises the `KeyboardInterrupt` of a Ctrl-C at the end of the block, and not inside it.

    The block may be stuck, so another Ctrl-C goes through if it comes `INSIST_SECONDS` or more
    after the first. A program that has its own handler for the signal is left to handle it.
    """
    if (
        threading.current_thread() is not threading.main_thread()
        or signal.getsignal(signal.SIGINT) is not signal.default_int_handler
    ):
        yield
        return
    first: float | None = None

    def hold(number: int, frame: FrameType | None) -> None:
        nonlocal first
        if first is None:
            first = time.monotonic()
        elif time.monotonic() - first >= INSIST_SECONDS:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if first is not None:
        raise KeyboardInterrupt
