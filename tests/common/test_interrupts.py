"""Ctrl-C, and the exception of any other signal handler, reaches the application wherever it strikes."""

import signal
from pathlib import Path

import pytest

# The guard must tell an interrupt from a fault by itself, as it does outside our tests.
AS_FOR_USERS = {"_OTEL_TORCH_RAISE_FAULTS": ""}


@pytest.mark.parametrize("steps", ["detected", "marked"])
def test_thousands_of_interrupts_in_our_code_all_arrive_and_tracing_goes_on(jobs, steps):
    job = jobs.run(Path(__file__).with_name("interrupted.py"), 2000, steps, env=AS_FOR_USERS)
    assert job.result == {"lost": [], "steps": 3, "faults": {}}
    assert "Exception ignored" not in job.stderr


@pytest.mark.parametrize(("name", "code"), [("SIGINT", -signal.SIGINT), ("SIGTERM", 143)])
def test_a_signal_during_a_garbage_collection_ends_the_job(jobs, name, code):
    script = f"""
        import _thread, functools, gc, signal, sys, weakref
        import otel_torch

        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
        otel_torch.instrument()

        class Cycle:
            def __init__(self):
                self.cycle = self

        # Freeing it raises the signal from C, so that the first Python to run afterwards is our callback.
        send = functools.partial(next, map(_thread.interrupt_main, [signal.{name}]))
        watch = weakref.ref(Cycle(), send)
        gc.collect(0)
        print("training went on")
    """
    job = jobs.run(script, env=AS_FOR_USERS, expect=code)
    assert (job.stdout, "Exception ignored" in job.stderr) == ("", False)


def test_a_handler_that_has_uninstalled_itself_is_still_the_applications(jobs):
    script = """
        import os, signal
        import otel_torch

        def on_term(number, frame):
            signal.signal(number, signal.SIG_DFL)
            raise RuntimeError("preempted")

        class Value(int):
            def __int__(self):
                os.kill(os.getpid(), signal.SIGTERM)

        signal.signal(signal.SIGTERM, on_term)
        otel_torch.configure()
        otel_torch.span("converts its attributes", {"value": Value()})
    """
    assert "RuntimeError: preempted" in jobs.run(script, env=AS_FOR_USERS, expect=1).stderr


def test_threads_start_while_our_callbacks_run(jobs):
    """From Python 3.12 a thread has a state before it has an id, and must not be taken for an interrupt's."""
    script = """
        import gc, threading
        import otel_torch

        otel_torch.instrument()
        gc.set_threshold(1)
        for _ in range(300):
            thread = threading.Thread(target=int)
            thread.start()
            thread.join()
    """
    assert jobs.run(script, env=AS_FOR_USERS).stderr == ""
