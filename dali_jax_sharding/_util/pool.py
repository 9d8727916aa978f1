"""A pool of threads that never keeps the process alive."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class Pool:
    """Daemon threads, started as they are needed.

    `ThreadPoolExecutor` joins its threads when the interpreter exits, so a job that never
    returns would keep the process alive.
    """

    def __init__(self, most_threads: int, name: str) -> None:
        self._most_threads, self._name = most_threads, name
        self._threads: list[threading.Thread] = []
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], object]] | None]
        self._jobs = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._closed = False

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((future, work))
        if len(self._threads) < self._most_threads and not self._idle.acquire(blocking=False):
            self._threads.append(threading.Thread(target=self._work, name=self._name, daemon=True))
            self._threads[-1].start()
        return future

    def _work(self) -> None:
        while (job := self._jobs.get()) and not self._closed:
            future, work = job
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
            del job, future, work  # an idle thread must not keep a block's memory
            self._idle.release()

    def close(self, seconds: float) -> None:
        """Drops the jobs that have not begun, and waits up to `seconds` for the others."""
        self._closed = True
        for _ in self._threads:
            self._jobs.put(None)
        # The prefetch thread can wait for ever, since the iterator limits its own wait for it.
        closer, deadline = threading.current_thread(), time.monotonic() + seconds
        for thread in self._threads:
            if thread is not closer:  # garbage collection can close an iterator on any thread
                thread.join(None if closer.daemon else max(0, deadline - time.monotonic()))
