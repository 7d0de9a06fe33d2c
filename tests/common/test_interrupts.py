"""Ctrl-C, and the exception of any other signal handler, reaches the application wherever it strikes."""

import signal
from pathlib import Path

import pytest

import otel_torch
from tests.support.otlp_server import OtlpServer
from tests.support.traces import read_directory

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


@pytest.mark.parametrize("handler", ["sys.exit(143)", "look(0.1)"])
def test_a_signal_in_any_call_of_a_flush_leaves_no_lock_held(jobs, handler):
    script = f"""
        import itertools, json, signal, sys
        import otel_torch
        from tests.common.strikes import Strike

        def look(timeout=5):
            otel_torch.stats(), otel_torch.summary(), otel_torch.flush(timeout)

        signal.signal(signal.SIGTERM, lambda *_: {handler})
        otel_torch.configure(print_summary=False)
        for call in itertools.count():
            with otel_torch.span("work"):
                pass
            (strike := Strike(call, "look")).arm()
            try:
                look()
            except SystemExit:
                pass
            sys.setprofile(None)
            if not strike.has_struck:
                break
        assert otel_torch.summary().as_dict()["work/calls"] == call + 1 and not otel_torch.stats()["faults"]
        print(json.dumps(call + 1))
    """
    with OtlpServer() as server:
        env = {**AS_FOR_USERS, **server.env, "OTEL_TORCH_DIRECTORY": "traces"}
        rounds = jobs.start(script, env=env).wait(0, timeout=90).result
        assert len(server.spans()) == len(read_directory(jobs.directory / "traces")) == rounds > 50


@pytest.mark.parametrize(("ending", "state"), [("sys.exit()", "finished"), ("raise ValueError", "failed")])
def test_a_signal_in_any_call_of_our_exit_handler_loses_no_step(jobs, ending, state):
    script = f"""
        import atexit, itertools, os, signal, sys
        import otel_torch
        from tests.common.strikes import Strike
        from tests.support.training import Learner, loader

        def on_term(*_):
            os.mkdir(f"struck{{call}}")
            sys.exit(143)

        signal.signal(signal.SIGTERM, on_term)
        learner, batch = Learner(), next(iter(loader(1)))
        for call in itertools.count(step=7):
            if not os.fork():
                # The rest of Python's exit takes long. Handlers run last in, first out.
                atexit.register(os._exit, 0)
                otel_torch.configure(directory=f"traces/{{call}}", print_summary=False)
                otel_torch.instrument(skip=["gc"])
                for _ in range(3):
                    learner.learn(batch)
                Strike(call, "_at_exit").arm()
                {ending}
            os.wait()
            if not os.path.exists(f"struck{{call}}"):
                break
    """
    assert "otel-torch:" not in jobs.run(script, env=AS_FOR_USERS).stderr

    *runs, undisturbed = sorted((jobs.directory / "traces").iterdir(), key=lambda run: int(run.name))
    trees = read_directory(undisturbed).trees()
    assert len(runs) > 20 and len(trees) == 3
    assert {run.name: found for run in runs if (found := read_directory(run).trees()) != trees} == {}
    assert {otel_torch.load(run).report["state"] for run in runs} == {state}
