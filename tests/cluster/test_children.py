"""The workers of a pool keep their spans, however they are started and however they end."""

import signal
import sys

import pytest

from tests.support.otlp_server import OtlpServer
from tests.support.traces import read_directory

POOLS = """
    import concurrent.futures, json, multiprocessing, multiprocessing.pool, signal, sys
    import otel_torch

    method, configured = sys.argv[1:]
    if configured == "at import":
        otel_torch.configure()

    def work(name):
        with otel_torch.span(name):
            assert name != "raised"
        return signal.getsignal(signal.SIGTERM) == signal.SIG_DFL

    if __name__ == "__main__":
        if configured == "in main":
            otel_torch.configure()
        context, answers = multiprocessing.get_context(method), []
        with context.Pool(2) as pool:
            answers += pool.map(work, ["with"] * 4)
        try:
            with context.Pool(1) as pool:
                pool.apply(work, ["raised"])
        except AssertionError:
            pass
        pool = context.Pool(1, maxtasksperchild=1)
        answers += pool.map(work, ["joined"] * 2)
        pool.close(), pool.join()
        with concurrent.futures.ProcessPoolExecutor(1, context) as executor:
            answers += executor.map(work, ["executor"] * 2)
        with multiprocessing.pool.ThreadPool(1) as pool:
            answers += pool.map(work, ["thread"])
        pool = context.Pool(1)
        answers += pool.map(work, ["left open"])
        print(json.dumps(all(answers)))
"""
SPANS = sorted(["with"] * 4 + ["raised", "thread", "left open"] + ["joined", "executor"] * 2)
QUIET = {"OTEL_TORCH_PRINT_SUMMARY": "false"}


@pytest.mark.parametrize(
    ("method", "configured"),
    [("fork", "in main"), ("spawn", "in main"), ("spawn", "at import"), ("forkserver", "at import")],
)
def test_every_worker_saves_its_spans_with_no_signal_handler(jobs, tmp_path, method, configured):
    job = jobs.run(POOLS, method, configured, env={**QUIET, "OTEL_TORCH_DIRECTORY": "out"}, fresh=True)
    assert (job.result, job.stderr) == (True, "")
    spans = read_directory(tmp_path / "out")
    assert sorted(spans.trees()) == SPANS
    assert len({span.resource["torch.run.id"] for span in spans}) == 1


def test_workers_of_an_unmodified_script_deliver_to_the_backend(jobs):
    with OtlpServer() as server:
        command = ("otel-torch", "run", "--", sys.executable, jobs.write(POOLS), "fork", "never")
        jobs.command(*command, env=QUIET | server.env)
    assert sorted(server.spans().trees()) == SPANS


def test_a_worker_that_cannot_answer_is_still_terminated(jobs):
    script = """
        import ctypes, multiprocessing, os, otel_torch
        from tests.support.processes import wait_until

        def work():
            with otel_torch.span("work"):
                holding_the_gil = ctypes.PyDLL(None)
                holding_the_gil.mkdir(b"started", 0o700)
                holding_the_gil.pause()

        otel_torch.configure(directory="out")
        with multiprocessing.get_context("fork").Pool(1) as pool:
            (worker,) = multiprocessing.active_children()
            pool.apply_async(work)
            wait_until(lambda: os.path.exists("started"))
        print(worker.exitcode)
    """
    assert jobs.run(script).result == -signal.SIGTERM
