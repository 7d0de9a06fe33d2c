"""Python 3.11 may collect garbage while it holds its lock on the list of threads to read their state."""

import threading

from otel_torch._monitors import frames
from tests.support.processes import ROOT

# The callback needs the same lock, as does any thread that ends while a collection has let go of the GIL.
COLLECTING = """
    import gc, sys, threading
    from otel_torch._monitors import frames

    for _ in range(8):
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    gc.callbacks.append(lambda *_: sys._current_frames())
    gc.set_threshold(1)
    try:
        raise KeyError
    except KeyError as error:
        found = []
        for read in (frames.handled_exception, frames.innermost_frame, frames.capture):
            gc.collect()  # with the free lists empty, each new tuple counts towards a collection
            found.append(read(threading.get_ident()))
        assert found[0] is error and all(found) and gc.isenabled()
    print("true")
"""


def test_no_collection_begins_while_other_threads_are_read(jobs):
    assert jobs.run(COLLECTING).result is True


def test_collector_is_on_again_after_a_read_that_failed(jobs):
    script = """
        import contextlib, gc, sys
        from otel_torch._monitors import frames

        def refuse(event, arguments):
            if event == "sys._current_frames":
                print("refused")
                raise PermissionError

        sys.addaudithook(refuse)
        with contextlib.suppress(PermissionError):
            frames.threads_with_frames()
        print(gc.isenabled())
    """
    assert jobs.run(script).stdout == "refused\nTrue\n"


def test_only_one_module_reads_other_threads():
    readers = [
        path.name for path in (ROOT / "otel_torch").rglob("*.py") if "sys._current_" in path.read_text()
    ]
    assert readers == ["frames.py"]


def test_a_comprehension_counts_as_the_function_that_holds_it():
    def tokenize():
        return [
            next(frames.capture(threading.get_ident()) for _ in "a")  # two levels deep
            for _ in "a"
        ]

    stack = frames.StackSummariser().summarise(tokenize()[0], is_blocked=False, uses_device=False)
    assert (stack[-1].function, stack[-1].line) == ("tokenize", tokenize.__code__.co_firstlineno + 2)
    assert stack[-2].function.startswith("test_")
