"""A process in which no Python thread can run leaves its stack, and taking it never harms a healthy one."""

import signal
import time

import pytest

import otel_torch
from otel_torch._monitors.stack_dumper import IS_SUPPORTED
from tests.support.processes import wait_until

pytestmark = pytest.mark.skipif(not IS_SUPPORTED, reason="needs glibc")


def test_job_that_holds_the_gil_for_a_while_goes_on_untouched(jobs):
    script = """
        import ctypes, os, pathlib, re
        import otel_torch
        from tests.support.processes import wait_until
        from tests.support.training import Learner

        def handlers():
            return re.findall("SigCgt.*", pathlib.Path("/proc/self/status").read_text())

        learner = Learner()
        learner.train(1)
        otel_torch.configure(directory="traces", stall_timeout=2, print_summary=False)
        otel_torch.instrument()
        learner.train(2)
        status, = wait_until(lambda: list(pathlib.Path("traces").rglob("*.status")))
        before, size = handlers(), status.stat().st_size
        # Calls through `PyDLL` keep the GIL, and this one ends when the stacks have been written.
        waiting = f"until grep -q '<module>' {status}; do sleep 0.1; done"
        while ctypes.PyDLL(None).system(f"timeout 10 sh -c \\"{waiting}\\"".encode()):
            pass
        learner.train(2)
        wait_until(lambda: status.stat().st_size == size)
        assert handlers() == before
        try:
            print(os.waitpid(-1, os.WNOHANG))
        except ChildProcessError:
            print("no child")
    """
    assert jobs.run(script).stdout == "no child\n"


def test_stacks_that_change_while_they_are_dumped_never_crash_the_process(jobs):
    script = """
        import contextlib, pathlib, threading, time
        from otel_torch._monitors.stack_dumper import StackDumper

        def descend(depth):
            yield from descend(depth - 1) if depth else ()

        def churn():
            while True:
                thread = threading.Thread(target=eval, args=("list(descend(90))", globals()))
                thread.start()
                thread.join()

        threading.Thread(target=churn, daemon=True).start()
        stacks = pathlib.Path("stacks")
        stacks.touch()
        for _ in range(60):
            size = stacks.stat().st_size
            with contextlib.closing(StackDumper(stacks, "heading", 0.001)):
                while stacks.stat().st_size == size:
                    time.sleep(0.001)
    """
    jobs.run(script, fresh=True)
    assert (jobs.directory / "stacks").read_text(errors="replace").count("heading") == 60


def test_job_that_is_stopped_and_resumed_prints_no_stacks(jobs):
    script = """
        import os, signal, threading, otel_torch
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        from tests.support.processes import wait_until
        from tests.support.training import Learner

        def dumpers():
            return {thread for thread in threading.enumerate() if thread.name.endswith("stack-dumper")}

        otel_torch.configure(exporter=InMemorySpanExporter(), stall_timeout=4, print_summary=False)
        otel_torch.instrument()
        Learner().train(2)
        wait_until(dumpers)
        print("stopping", flush=True)
        os.kill(os.getpid(), signal.SIGSTOP)
        Learner().train(2)
    """
    job = jobs.start(script)
    wait_until(lambda: job.stdout)
    time.sleep(5)
    wait_until(lambda: job.kill(signal.SIGCONT) or job.exited())
    assert "no Python thread" not in job.wait().stderr


def test_files_that_take_over_our_descriptors_are_left_alone(jobs):
    script = """
        import os, threading, otel_torch
        from tests.support.processes import wait_until
        from tests.support.training import Learner

        def dumpers():
            return {thread for thread in threading.enumerate() if thread.name.endswith("stack-dumper")}

        def descriptors():
            return {int(entry.name): os.path.realpath(entry) for entry in os.scandir("/proc/self/fd")}

        otel_torch.configure(directory="traces", print_summary=False)
        otel_torch.instrument()
        Learner().train(2)
        first = wait_until(dumpers)
        # This is what `os.closerange` and a few calls of `open` come to.
        checkpoint = os.open("checkpoint", os.O_WRONLY | os.O_CREAT)
        os.write(checkpoint, bytes(100_000))
        taken = [n for n, path in descriptors().items() if "timerfd" in path or path.endswith(".status")]
        for number in taken:
            os.dup2(checkpoint, number)
        wait_until(lambda: dumpers() - first, 60)
        print(list({os.fstat(number).st_size for number in taken}))
    """
    assert jobs.run(script).result == [100_000]


def test_no_thread_waits_in_c_where_threads_are_coroutines(jobs):
    script = """
        import json, threading, otel_torch
        from tests.support.training import Learner

        threading.get_ident = lambda real=threading.get_ident: real()  # as gevent and eventlet do
        otel_torch.configure(directory="traces", print_summary=False)
        otel_torch.instrument()
        Learner().train(2)
        print(json.dumps([thread.name for thread in threading.enumerate()]))
    """
    threads = jobs.run(script).result
    assert "otel-torch-watchdog" in threads
    assert "otel-torch-freezes" not in threads


def test_frozen_process_that_is_killed_has_left_its_stack(jobs):
    script = """
        import ctypes, otel_torch
        from tests.support.training import Learner

        def hold_the_gil():
            ctypes.PyDLL(None).sleep(1000)

        otel_torch.configure(directory="traces", stall_timeout=2)
        otel_torch.instrument()
        Learner().train(1)
        hold_the_gil()
    """
    jobs.start(script)
    wait_until(lambda: any(b"hold_the_gil" in path.read_bytes() for path in jobs.directory.rglob("*.status")))
    jobs.close()
    verdict = otel_torch.load(jobs.directory / "traces").report["verdict"]
    assert "in hold_the_gil" in verdict
    assert "frozen" in verdict
