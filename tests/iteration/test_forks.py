"""A child that is forked from a process with iterators."""

from tests.helpers import run_python

SCRIPT = """
    import gc, multiprocessing, os, signal, sys
    import jax, numpy as np, dali_jax_sharding as djs
    from nvidia.dali import fn

    def source():
        return {"x": fn.external_source(lambda step: np.int32([step]))}

    def every_kind():
        rows = {"x": np.arange(100)}
        for prefetch in (0, 2):
            options = {"batch_size": 1, "prefetch": prefetch}
            yield djs.load(rows, **options)
            yield djs.load(rows, lambda sample: {"x": sample["x"] + 0}, **options)
            yield djs.data_iterator(source, prefetch=prefetch)(batch_size=1)

    iterators, closed = list(every_kind()), list(every_kind())
    for iterator in iterators + closed:
        jax.jit(jax.numpy.sum)(next(iterator)["x"]).block_until_ready()
    for iterator in closed:
        iterator.close()

    def only_exit():
        pass

    def use():
        for iterator in iterators + closed:
            state = iterator.get_state()
            calls = [iterator.next, iterator.peek, iterator.peek_async, iterator.reset]
            for call in [*calls, lambda: iter(iterator), lambda: iterator.set_state(state)]:
                try:
                    call()
                except RuntimeError as error:
                    assert "forked" in str(error) and "spawn" in str(error)
                else:
                    sys.exit(1)

    def close_and_drop():
        for iterator in iterators[::2]:
            iterator.close()
        iterators.clear()
        gc.collect()

    def child(work):
        signal.alarm(30)  # a child that hangs must not outlive the test
        work()
        sys.exit(7)

    def fork(work):
        sys.stdout.flush()
        if (pid := os.fork()) == 0:
            child(work)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    for work in (only_exit, use, close_and_drop):
        process = multiprocessing.get_context("fork").Process(target=child, args=[work])
        process.start()
        process.join()
        print(work.__name__, process.exitcode, fork(work))
    print([int(next(iterator)["x"][0]) for iterator in iterators])
    del iterator
    close_and_drop()
    print("after all are gone", fork(only_exit))
"""


def test_a_forked_child_gets_an_error_or_exits_cleanly():
    result = run_python(SCRIPT)
    assert result.stdout.splitlines() == [
        "only_exit 7 7",
        "use 7 7",
        "close_and_drop 7 7",
        "[1, 1, 1, 1, 1, 1]",
        "after all are gone 7",
    ], result.stderr
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
