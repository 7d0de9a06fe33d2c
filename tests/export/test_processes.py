"""Delivery from whole jobs: children, signals, exits and the application's global provider."""

import signal
import time

import pytest

from tests.export.batches import counts
from tests.support.otlp_server import HANG, Answer
from tests.support.processes import wait_until
from tests.support.traces import read_directory

LOADER = """
    import json, os, sys, torch, otel_torch

    class Items(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            with otel_torch.span("item", {"pid": os.getpid()}):
                return index

    if __name__ == "__main__":
        otel_torch.configure(print_summary=False)
        method = sys.argv[1]
        workers = 2 if method == "fork" else 1  # each spawned one imports torch
        loader = torch.utils.data.DataLoader(Items(), num_workers=workers, multiprocessing_context=method)
        for epoch in range(int(sys.argv[2])):
            with otel_torch.span("epoch"):
                assert len(list(loader)) == 4
            if "away" not in sys.argv:
                otel_torch.flush(60)
        print(json.dumps({"grpc": "grpc" in sys.modules}), flush=True)
        while "away" in sys.argv and not os.path.exists("back"):
            otel_torch.flush(0.1)
"""
RANK_3 = {"RANK": 3, "WORLD_SIZE": 4}


def test_forked_workers_deliver_under_their_rank_on_connections_and_files_of_their_own(
    jobs, server, tmp_path
):
    job = jobs.run(LOADER, "fork", 6, env={**server.env, **RANK_3, "OTEL_TORCH_DIRECTORY": tmp_path / "out"})
    assert job.result == {"grpc": server.protocol == "grpc"}
    assert job.stderr == ""
    saved = read_directory(tmp_path / "out")
    assert (len(saved.named("epoch")), len(saved.named("item"))) == (6, 24)
    assert {span["torch.rank"] for span in saved} == {3}
    assert all(span["pid"] == span.resource["process.pid"] for span in saved.named("item"))
    assert len(list(tmp_path.glob("out/*/*.jsonl"))) == len({span.resource["process.pid"] for span in saved})

    # On a loaded machine a worker may leave before its acknowledgement comes, and its rank then repeats it.
    assert {span.span_id.hex() for r in server.requests for span in r.spans} == {s.span_id for s in saved}
    assert list(tmp_path.rglob("*.spool*")) == []
    items = {span.span_id for span in saved.named("item")}
    first = next(
        request for request in server.requests if any(span.name == "epoch" for span in request.spans)
    )
    if server.protocol != "grpc":  # over gRPC, the rank sends for its workers
        peers = {r.peer for r in server.requests if any(span.span_id.hex() in items for span in r.spans)}
        assert len(peers - {first.peer}) >= 6


def test_spawned_workers_deliver_once_and_only_one_process_says_where(jobs, tmp_path):
    job = jobs.run(LOADER, "spawn", 1, env=RANK_3)
    items = read_directory(tmp_path / "traces").named("item")
    assert [span["torch.rank"] for span in items] == [3] * 4
    assert job.stderr.count("traces go to") == 1


def test_what_workers_spool_in_an_outage_is_sent_by_their_rank(jobs, server, tmp_path):
    server.stop()
    job = jobs.start(LOADER, "fork", 3, "away", env=server.env)
    wait_until(lambda: (job.stdout and "cannot deliver" in job.stderr) or job.exited())
    server.start()
    (tmp_path / "back").touch()
    job.wait()
    assert len(server.spans().named("item")) == 12
    assert job.stderr.count("cannot deliver") == 1
    assert "otel-torch send" not in job.stderr


def test_a_forked_child_never_uses_the_connection_of_its_parents_stock_exporter(jobs, http_server):
    jobs.run(
        """
        import multiprocessing, sys, otel_torch
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

        def work(name):
            with otel_torch.span(name):
                pass
            assert otel_torch.flush(60)

        otel_torch.configure(exporter=OTLPSpanExporter(sys.argv[1]))
        work("before")
        child = multiprocessing.get_context("fork").Process(target=work, args=["child"])
        child.start()
        child.join()
        work("after")
        """,
        http_server.endpoint,
    )
    before, child, after = (request.peer for request in http_server.requests)
    assert before == after != child


def test_ranks_say_once_between_them_where_traces_go(jobs, tmp_path):
    script = """
        import otel_torch
        otel_torch.configure(run_id="run", print_summary=False)
        with otel_torch.step():
            pass
    """
    said = "".join(rank.stderr for rank in jobs.ranks(3, script))
    (folder,) = (tmp_path / "traces").iterdir()
    assert said.count("traces go to") == 1
    assert f"otel-torch report {folder}" in said


STEPS_THEN_EXIT = """
    import sys, time, otel_torch
    otel_torch.configure(print_summary=False)
    for _ in range(20):
        with otel_torch.step():
            pass
    print(time.monotonic())
    sys.exit(7)
"""


@pytest.mark.parametrize(
    "failure", [HANG, Answer(503, retry_after=60), Answer(401)], ids=["hang", "503", "401"]
)
def test_a_failing_backend_changes_neither_the_exit_code_nor_the_deadline(jobs, server, failure):
    server.default = failure
    job = jobs.run(STEPS_THEN_EXIT, env={**server.env, "OTEL_EXPORTER_OTLP_TIMEOUT": 100}, expect=7)
    assert time.monotonic() - job.result < 30  # the deadline is 5 s; the backend asks for 60 or more
    assert job.stderr.count("otel-torch send") == (failure.status != 401)
    assert "Traceback" not in job.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_job_leaves_its_steps_in_files_and_spool_with_no_flush(jobs, http_server, tmp_path, number):
    http_server.default = HANG
    job = jobs.start(
        """
        import time, otel_torch
        otel_torch.configure(directory="out", run_id="run")
        for _ in range(10):
            with otel_torch.step():
                pass
        while otel_torch.stats()["destinations"]["otlp"]["spooled"] < 20:
            time.sleep(0.02)
        print("spooled", flush=True)
        while True:
            with otel_torch.step():
                time.sleep(0.001)
        """,
        env=http_server.env,
    )
    wait_until(lambda: job.exited() or (job.stdout and len(read_directory(tmp_path / "out")) > 20))
    job.kill(number)
    job.wait(expect=-number)
    assert set(read_directory(tmp_path / "out").trees()) == {"step(rank 0)"}
    http_server.recover()
    jobs.command("otel-torch", "send", tmp_path / "out/run/spool", env=http_server.env)
    assert {span["torch.step"] for span in http_server.spans()} >= set(range(10))


def test_a_full_disk_is_counted_and_leaves_files_that_read(jobs, tmp_path):
    job = jobs.run("""
        import json, resource, otel_torch
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        otel_torch.configure(directory="out", print_summary=False)
        for _ in range(30):
            with otel_torch.step():
                pass
            otel_torch.flush(60)
        print(json.dumps(otel_torch.stats()))
    """)
    found = counts(job.result, "files")
    assert found["disk_error"] > 0
    assert found["delivered"] == len(read_directory(tmp_path / "out"))
    assert all(path.read_bytes().endswith(b"}\n") for path in tmp_path.rglob("*.jsonl"))
    assert job.stderr.count("cannot write traces") == 1


@pytest.mark.parametrize("when", ["before", "after", "after our first spans"])
def test_the_global_provider_is_the_default_whenever_it_is_set(jobs, http_server, tmp_path, when):
    job = jobs.run(
        """
        import json, sys, otel_torch
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace import TracerProvider, export

        def set_provider():
            provider = TracerProvider()
            provider.add_span_processor(export.BatchSpanProcessor(OTLPSpanExporter(sys.argv[2])))
            trace.set_tracer_provider(provider)

        if sys.argv[1] == "before":
            set_provider()
        otel_torch.configure()
        if sys.argv[1] == "after our first spans":
            with otel_torch.span("early"):
                pass
            assert otel_torch.flush(60)
        if sys.argv[1] != "before":
            set_provider()
        theirs = trace.get_tracer("app")
        with theirs.start_as_current_span("request"), otel_torch.span("ours"):
            theirs.start_span("inner").end()
        assert otel_torch.flush(60)
        print(json.dumps(otel_torch.stats()))
        with otel_torch.step():
            pass
        """,
        when,
        http_server.endpoint,
    )
    assert sorted(http_server.spans().trees()) == ["process", "request(ours(inner))", "step(rank 0)"]
    early = read_directory(tmp_path).trees()
    assert early == (["early"] if when == "after our first spans" else [])
    assert counts(job.result, "provider") == {"delivered": 1 + len(early)}
    assert list(job.result["destinations"]) == ["provider"]


def test_where_no_thread_can_start_shutdown_still_saves_the_spans(jobs, http_server, tmp_path):
    job = jobs.run(
        """
        import json, threading
        from otel_torch._export.fanout import ExportFanout
        from otel_torch._config.settings import settings_from
        from tests.export.batches import steps, within

        def refuse(thread):
            raise RuntimeError("can't create new thread at interpreter shutdown")

        threading.Thread.start = refuse  # as Python 3.12 does in an exit handler
        delivery = ExportFanout(settings_from({"directory": "out"}))
        delivery.submit(steps(2))
        delivery.shutdown(within())
        print(json.dumps(delivery.stats()))
        """,
        env=http_server.env,
    )
    assert (counts(job.result, "files"), counts(job.result, "otlp")) == ({"delivered": 10}, {"spooled": 10})


def test_shutdown_leaves_no_thread_of_ours(jobs, server, tmp_path):
    script = """
        import threading, otel_torch

        for _ in range(30):
            otel_torch.configure(print_summary=False)
            with otel_torch.span("work"):
                pass
            assert otel_torch.shutdown(60)
            left = [thread.name for thread in threading.enumerate() if thread.name.startswith("otel-torch")]
            assert not left, left
    """
    assert jobs.run(script, env={**server.env, "OTEL_TORCH_DIRECTORY": tmp_path / "out"}).stderr == ""
