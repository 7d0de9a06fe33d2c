"""Each way in which a job can end, with real processes under torchrun, and what the report then says."""

import os
import re
import signal
import textwrap
from pathlib import Path

import pytest

import otel_torch
from tests.monitors.endings import JOB, Ending, verdict_of
from tests.support.otlp_server import OtlpServer
from tests.support.processes import wait_until
from tests.support.traces import read_directory

LOOP = """
import os, sys, time, torch, otel_torch

def train(steps=5):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in torch.utils.data.DataLoader(torch.ones(steps, 4)):
        model(batch).sum().backward()
        optimizer.step()

otel_torch.instrument()
"""


@pytest.fixture
def traces(tmp_path):
    return tmp_path / "traces"


def report_on(traces):
    return otel_torch.load(traces).report


def source_of(place):
    return Path(place["file"]).read_text().splitlines()[place["line"] - 1]


# An ending, the words for it, and what stands on the line that the report points to.
CRASHES = [
    (Ending("raise", wraps_errors=True), "raised an exception in step 7, after forward", "raise ValueError"),
    (Ending("oom", "torchrun", place="forward"), "ran out of memory in step 7, in forward", "torch.empty"),
    (Ending("exit", "torchrun", rank=0), "exited with code 1 in step 7, after forward", "sys.exit"),
    (Ending("quit", place="data"), "exited with code 3 in step 7, in data", "quit(3)"),
    (Ending("hard_exit", "torchrun"), "exited with code 3 in step 7, after forward", "os._exit"),
    (Ending("uneven", place="after optimizer"), "exited early with code 0 in step 7, after optimizer", None),
    (Ending("kill", peers_busy_s=60), "was killed by SIGKILL in step 7, after forward", None),
    (Ending("kill", "torchrun", step=0, place="data"), "in step 0, in data", None),
    (Ending("term", rank=2, peers_handle_sigterm=True), "was killed by SIGTERM in step 7", None),
    (Ending("abort", place="backward"), "was killed by SIGABRT in step 7, in backward", None),
    (Ending("segv", "torchrun", has_faulthandler=True), "was killed by SIGSEGV in step 7", "string_at"),
]


@pytest.mark.parametrize(("ending", "words", "line"), CRASHES, ids=[str(each[0]) for each in CRASHES])
def test_report_names_the_rank_that_failed_first_and_how(jobs, traces, ending, words, line):
    # A dump tells ranks apart by their thread ids, which forks share.
    ending.start(jobs, forked=not ending.has_faulthandler, directory=traces).wait(expect=1)

    report = report_on(traces)
    assert verdict_of(report) == ending.truth
    assert report["verdict"].startswith(f"Rank {ending.rank} ")
    assert words in report["verdict"]
    crash = report["findings"][0]
    assert crash["details"]["followed"] == [rank for rank in range(3) if rank != ending.rank]
    if line:
        assert line in source_of(next(place for place in crash["code"] if place["file"] == str(JOB)))
    assert not [note for note in report["notes"] if re.search("raised|collective", note)]


@pytest.mark.parametrize(
    ("place", "step", "words"), [("start", 0, "before its first step, at"), ("end", 12, "after step 11, at")]
)
def test_rank_that_fails_outside_the_loop_is_named(jobs, traces, place, step, words):
    Ending("raise", ranks=2, place=place, step=step).start(jobs, directory=traces).wait(expect=1)

    report = report_on(traces)
    assert verdict_of(report) == ("failed", [1], "exception")
    assert report["verdict"].startswith(f"Rank 1 raised an exception {words}")


def test_peers_last_wait_is_not_communication(jobs, traces):
    """Rank 1 sleeps until the others time out, which is a hang although nobody reported a stall."""
    ending = Ending("timeout", "torchrun")
    ending.start(jobs, directory=traces).wait(expect=1)

    run = otel_torch.load(traces)
    assert verdict_of(run.report) == ("failed", [1], "hang")
    assert "The wait timed out on rank" in run.report["verdict"]
    assert max(run.steps["step"].to_pylist()) == ending.step - 1


@pytest.mark.parametrize("ending", [Ending("upload", ranks=2), Ending("exit_0", "torchrun", 2)], ids=str)
def test_healthy_job_is_finished(jobs, traces, ending):
    ending.start(jobs, directory=traces).wait(expect=0)
    assert verdict_of(report_on(traces)) == ("finished", None, None)


@pytest.mark.parametrize("launcher", ["otel-torch", "torchrun"])
def test_restart_is_one_run_with_its_reason_and_the_repeated_steps(jobs, traces, launcher):
    Ending("kill", launcher, ranks=2, resumes_at=4).start(jobs, directory=traces).wait(expect=0)

    report = report_on(traces)
    assert (report["state"], len(list(traces.iterdir()))) == ("finished", 1)
    (restart,) = (finding for finding in report["findings"] if finding["kind"] == "restart")
    assert restart["details"]["reasons"] == [{"attempt": 0, "cause": "killed", "ranks": [1]}]
    assert restart["details"]["repeated_steps"] == 3
    assert "Attempt 1 ended because rank 1 was killed by SIGKILL in step 7" in report["verdict"]


def test_torchrun_says_the_same_as_without_us(jobs, traces):
    def output(launcher):
        ending = Ending("hard_exit", launcher, ranks=2, peers_busy_s=60)
        process = ending.start(jobs, directory=traces).wait(expect=1)
        # Times and process ids differ from run to run.
        lines = re.sub(r"\d\d+", "N", process.stderr).splitlines()
        return sorted(process.stdout), lines  # in torch 2.8, gloo's ranks all print there at once

    untraced = output("untraced")
    assert any("exitcode  : 3" in line for line in untraced[1])
    assert output("otel-torch") == output("torchrun") == untraced


def test_no_signal_handler_is_installed(jobs, traces):
    script = """
        import json, re, signal, torch, otel_torch

        def handlers():
            masks = re.findall(r"Sig(?:Cgt|Ign):(.*)", open("/proc/self/status").read())
            return [[n for n in signal.valid_signals() if int(mask, 16) >> n - 1 & 1] for mask in masks]

        def train():
            model = torch.nn.Linear(4, 1)
            model(torch.ones(4)).backward()
            torch.optim.SGD(model.parameters(), 0.01).step()

        train()
        before = handlers()
        otel_torch.instrument()
        train()
        otel_torch.flush()
        print(json.dumps([before, handlers()]))
    """
    before, after = jobs.run(script, env={"OTEL_TORCH_DIRECTORY": traces}).result
    assert signal.SIGINT in before[0] + before[1]
    assert after == before


def test_process_is_running_until_it_is_killed(jobs, traces):
    script = f"{LOOP}train()\nprint('trained', flush=True)\ntime.sleep(600)"
    process = jobs.start(script, env={"OTEL_TORCH_DIRECTORY": traces})
    wait_until(lambda: process.stdout)
    assert report_on(traces)["state"] == "running"

    os.kill(process.pid, signal.SIGKILL)
    process.wait(expect=-signal.SIGKILL)
    assert verdict_of(report_on(traces)) == ("failed", [0], "killed")


def test_ending_is_told_although_a_sigterm_handler_cuts_our_exit_handler_short(jobs, traces):
    script = """
        import signal, threading

        class Fault(Exception):
            def __str__(self):
                if not threading.main_thread().is_alive() and handlers:
                    signal.signal(signal.SIGTERM, handlers.pop())
                    signal.raise_signal(signal.SIGTERM)
                return "bad batch"

        handlers = [lambda *_: sys.exit(143)]
        train()
        raise Fault
    """
    process = jobs.run(LOOP + textwrap.dedent(script), env={"OTEL_TORCH_DIRECTORY": traces}, expect=1)
    assert "SystemExit: 143" in process.stderr
    assert verdict_of(report_on(traces)) == ("failed", [0], "exception")


def test_status_file_that_is_damaged_or_lost_gives_no_all_clear(jobs, traces):
    jobs.run(f"{LOOP}train()", env={"OTEL_TORCH_DIRECTORY": traces})
    (status,) = traces.rglob("*.status")
    assert report_on(traces)["state"] == "finished"

    status.write_bytes(status.read_bytes()[:5000])
    with pytest.warns(UserWarning, match=f"{status.name}: a damaged status file"):
        assert report_on(traces)["state"] == "unknown"
    status.unlink()
    assert report_on(traces)["state"] == "unknown"


@pytest.mark.parametrize(
    ("last_lines", "code", "state", "outcome"),
    [
        ("otel_torch.shutdown()", 0, "finished", "finished"),
        ("otel_torch.shutdown()\nraise OSError('upload failed')", 1, "failed", "exception"),
        ("try:\n    sys.exit(2)\nexcept SystemExit:\n    train()", 0, "finished", "finished"),
        ("try:\n    1 / 0\nexcept ArithmeticError:\n    sys.exit(4)", 4, "failed", "exception"),
    ],
)
def test_files_and_backend_hear_how_the_process_really_ended(jobs, traces, last_lines, code, state, outcome):
    with OtlpServer() as server:
        jobs.run(
            f"{LOOP}train()\n{last_lines}", env={**server.env, "OTEL_TORCH_DIRECTORY": traces}, expect=code
        )
        span = server.spans().one("process")
    assert report_on(traces)["state"] == state
    assert (span["torch.process.outcome"], span.error is not None) == (outcome, state == "failed")


def test_failure_after_shutdown_reaches_a_backend_by_grpc(jobs):
    with OtlpServer("grpc") as server:
        jobs.run(f"{LOOP}train()\notel_torch.shutdown()\nsys.exit(3)", env=server.env, expect=3)
        assert server.spans().one("process")["torch.process.exit_code"] == 3


def test_spawned_worker_that_is_killed_is_named(jobs, traces):
    script = """
        import os, time, torch, torch.distributed as dist

        def work(rank):
            dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
            dist.barrier()
            os.kill(os.getpid(), 9) if rank else time.sleep(600)

        torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    """
    jobs.command("otel-torch", "run", "--directory", traces, "--", "python", jobs.write(script), expect=1)
    report = report_on(traces)
    assert verdict_of(report) == ("failed", [1], "killed")
    assert "SIGKILL before its first step" in report["verdict"]


@pytest.mark.parametrize("code", [0, 1])
def test_a_stuck_job_that_its_own_watchdog_ends_is_a_hang(jobs, traces, code):
    script = f"""
import threading
from tests.support.processes import wait_until
from tests.support.traces import read_directory

def watchdog():
    wait_until(lambda: read_directory("traces").of_kind("stall"))
    os._exit({code})

def stop(*_):
    threading.Thread(target=watchdog).start()
    threading.Event().wait()

train()
torch.nn.modules.module.register_module_forward_hook(stop)
train()
"""
    jobs.run(LOOP + script, env={"OTEL_TORCH_STALL_TIMEOUT": 2}, expect=code)

    report = report_on(traces)
    assert (report["state"], report["findings"][0]["kind"]) == ("stuck", "hang")


@pytest.mark.parametrize(
    ("raised", "error"),
    [
        ("KeyError('cat.jpg')", "KeyError: 'cat.jpg' (in DataLoader worker process 0)"),
        ("AssertionError", "AssertionError: (in DataLoader worker process 0)"),
        (
            "json.JSONDecodeError('Bad', '', 0)",
            "RuntimeError: json.decoder.JSONDecodeError: Bad: line 1 column 1 (char 0) "
            "(in DataLoader worker process 0)",
        ),
    ],
)
def test_exception_in_a_loader_worker_is_told_by_its_own_message(jobs, traces, raised, error):
    script = f"""
import json

def read(rows):
    try:
        open("no such file")
    except OSError:  # this is no MemoryError
        raise {raised}  # and nor is this a MemoryError

train()
next(iter(torch.utils.data.DataLoader([1], num_workers=1, collate_fn=read)))
"""
    jobs.run(LOOP + script, env={"OTEL_TORCH_DIRECTORY": traces}, expect=1)

    report = report_on(traces)
    assert verdict_of(report) == ("failed", [0], "exception")
    crash = report["findings"][0]
    assert (crash["details"]["error"], crash["code"][0]["function"]) == (error, "read")


@pytest.mark.parametrize(("steps", "when"), [(5, "after step 4"), (0, "before its first step")])
def test_exception_in_an_evaluation_is_not_put_in_the_next_step(jobs, traces, steps, when):
    script = f"""
train({steps})
model = torch.nn.Linear(4, 1).eval()
with torch.no_grad():
    for batch in torch.utils.data.DataLoader([torch.ones(4), torch.ones(4), torch.ones(3)]):
        model(batch)
"""
    jobs.run(LOOP + script, env={"OTEL_TORCH_DIRECTORY": traces}, expect=1)

    report = report_on(traces)
    assert f"raised an exception {when}, in an evaluation's forward, at" in report["verdict"]
    assert report["findings"][0]["trace_ids"] == [read_directory(traces).one("eval").trace_id]


def test_rank_that_joins_early_is_finished_and_has_lost_no_data(jobs, traces):
    script = """
        import torch, torch.distributed as dist, otel_torch

        otel_torch.instrument()
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with model.join():
            for batch in torch.utils.data.DataLoader(torch.ones(8 + 4 * dist.get_rank(), 4)):
                model(batch).sum().backward()
                optimizer.step()
        dist.destroy_process_group()
    """
    jobs.ranks(2, script, env={"OTEL_TORCH_DIRECTORY": traces})

    report = report_on(traces)
    assert (report["state"], report["notes"]) == ("finished", [])


def test_forked_rank_is_not_given_the_fatal_signal_of_its_sibling(jobs, traces):
    script = """
        import ctypes, faulthandler, os, resource, torch, torch.distributed as dist, otel_torch

        faulthandler.enable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for rank in range(2):
            if not os.fork():
                otel_torch.instrument()
                dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
                dist.barrier()
                ctypes.string_at(0) if rank else os.kill(os.getpid(), 9)
        os.wait(), os.wait()
    """
    process = jobs.run(script, env={"OTEL_TORCH_DIRECTORY": traces, "OTEL_TORCH_RUN_ID": "forks"})

    assert "Segmentation fault" in process.stderr
    crash = report_on(traces)["findings"][0]
    assert (crash["details"]["cause"], crash["details"]["signal"]) == ("killed", None)
