"""Makes items ahead of their use, on one background thread or on demand."""

import atexit
import collections
import contextlib
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_SIGNAL_POLL_SECONDS = 0.05  # a signal that another thread receives does not end a wait
_CLOSE_SECONDS = 2.0

_live: "weakref.WeakSet[Prefetcher[Any]]" = weakref.WeakSet()


class Prefetcher(Generic[T]):
    """A queue of up to `depth` items from `produce`, which ends at the first exception.

    Looking (`head`) and taking (`pop`) are separate, so an interrupted wait loses nothing.
    `release` is called once, after the last `produce` and never during one. `context` is entered
    around producing.
    """

    def __init__(
        self,
        produce: Callable[[], T],
        release: Callable[[], None],
        context: Callable[[], contextlib.AbstractContextManager[None]],
        depth: int,
    ) -> None:
        self._produce, self._release, self._context = produce, release, context
        self._depth = depth
        self._ready: collections.deque[T | BaseException] = collections.deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._closed = False
        _live.add(self)
        # Exit hooks run last first, and this one must run before DALI's destroys the pipelines.
        atexit.unregister(_close_all)
        atexit.register(_close_all)

    def head(self) -> T | BaseException | None:
        """Waits for the next item, or the exception in its place. None means closed."""
        if self._depth == 0 and not self._ready and not self._closed:
            with _interrupt_deferred(), self._context():
                self._ready.append(self._attempt())
                if isinstance(self._ready[0], KeyboardInterrupt):
                    raise self._ready[0]
        with self._changed:
            if self._depth and self._thread is None and not self._closed:
                self._thread = threading.Thread(target=self._run, name="djs-prefetch", daemon=True)
                self._thread.start()
            while not self._ready and not self._closed:
                self._changed.wait(_SIGNAL_POLL_SECONDS)
            return None if self._closed else self._ready[0]

    def pop(self) -> None:
        """Removes the item that `head` returned."""
        with self._changed:
            if self._ready:
                self._ready.popleft()
            self._changed.notify()

    def close(self, timeout: float | None = _CLOSE_SECONDS) -> None:
        """Stops producing. A thread stuck in a source past `timeout` cleans up when it returns."""
        with self._changed:
            was_closed, self._closed = self._closed, True
            self._ready.clear()
            self._changed.notify_all()
        if self._thread is None:
            if not was_closed:
                self._release()
        elif self._thread is not threading.current_thread():  # garbage collection runs anywhere
            self._thread.join(timeout)

    def outwait_dali(self) -> None:
        """Waits for a closed thread before the interpreter ends, which DALI would not survive.

        Only a thread that stays in the user's own code, as in a stuck source, is left behind.
        """
        deadline = time.monotonic() + _CLOSE_SECONDS
        while self._thread and self._thread.is_alive() and time.monotonic() < deadline:
            self._thread.join(_SIGNAL_POLL_SECONDS)
            frame = sys._current_frames().get(self._thread.ident or 0)
            if frame and frame.f_globals.get("__name__", "").startswith("nvidia.dali"):
                deadline = time.monotonic() + _CLOSE_SECONDS

    def _attempt(self) -> T | BaseException:
        try:
            return self._produce()
        except BaseException as error:
            return error

    def _run(self) -> None:
        try:
            with self._context():
                while self._wait_for_room() and self._offer(self._attempt()):
                    pass
        finally:
            self._release()

    def _wait_for_room(self) -> bool:
        with self._changed:
            while len(self._ready) >= self._depth and not self._closed:
                self._changed.wait()
            return not self._closed

    def _offer(self, item: T | BaseException) -> bool:
        with self._changed:
            if not self._closed:
                self._ready.append(item)
                self._changed.notify()
        return not isinstance(item, BaseException)


def _close_all() -> None:
    for prefetcher in list(_live):
        prefetcher.close(timeout=0)
    for prefetcher in list(_live):
        prefetcher.outwait_dali()


@contextlib.contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Holds back one Ctrl-C, which would lose the batch being made. A second one goes through."""
    if (
        threading.current_thread() is not threading.main_thread()
        or signal.getsignal(signal.SIGINT) is not signal.default_int_handler
    ):
        yield
        return
    interrupted = False

    def note(number: int, frame: Any) -> None:
        nonlocal interrupted
        interrupted = True
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if interrupted:
        raise KeyboardInterrupt
