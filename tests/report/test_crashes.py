"""The state and the first rank to fail, from process spans laid out by hand."""

import signal

import pytest

from tests.report.by_hand import Trace
from tests.report.checks import found
from tests.report.synthetic import Delay, Job

LOST_PEER = "RuntimeError", "[../gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:4"
TIMEOUT = "RuntimeError", "[../gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 2000ms for recv"


def ended(outcome, at=1000, code=None, raised=None, stopped=None, step=9, phase="backward", after=None):
    """A process span's end, attributes and error."""
    values = {"outcome": outcome, "exit_code": code, "stopped": stopped}
    values |= {"after_phase": after} if after else {"phase": phase}
    values = {f"torch.process.{key}": value for key, value in values.items() if value is not None}
    values["torch.step"] = step
    if raised:
        values["exception.type"], values["exception.message"] = raised
        values["code.stacktrace"] = '  File "/job/train.py", line 7, in main\n'
    has_failed = outcome in ("exception", "exit", "killed")
    return at, values, ": ".join(raised) if raised else outcome if has_failed else None


def raised(kind, message, **more):
    return ended("exception", raised=(kind, message), **more)


FINISHED = ended("finished", after="optimizer")
STOPPED = ended("killed", 1100, -signal.SIGTERM, stopped=True)
FOLLOWED = raised(*LOST_PEER, at=990)


@pytest.fixture
def job(report, tmp_path):
    """The report on nine steps, and then an ending for each rank. None is a rank that told of none."""

    def run(*endings):
        trace = Trace(ranks=len(endings))
        for rank, ending in enumerate(endings):
            for step in range(9):
                trace.add("rank", "rank", step * 100, step * 100 + 100, rank=rank, step=step)
            if ending is not None:
                end, values, error = ending
                trace.add("process", "process", 900, end, values, rank=rank, error=error, trace=rank + 1)
        return report(trace.write(tmp_path))

    return run


@pytest.mark.parametrize(
    ("endings", "state"),
    [
        ([FINISHED, FINISHED], "finished"),
        ([FINISHED, ended("running")], "running"),
        ([FINISHED, None], "unknown"),
        ([FINISHED, ended("unknown")], "unknown"),
        ([None, None], "unknown"),
        ([ended("running"), ended("frozen")], "stuck"),
        ([ended("running"), ended("killed")], "failed"),
    ],
)
def test_state_needs_every_ranks_word(job, endings, state):
    report = job(*endings)
    assert next(iter(report.items())) == ("state", state)
    assert ("No rank is slow or stuck" in report["verdict"]) == (state in ("finished", "running"))


@pytest.mark.parametrize("peers", [(FOLLOWED, FOLLOWED), (STOPPED, FOLLOWED), (STOPPED, STOPPED)])
@pytest.mark.parametrize(
    ("ending", "cause", "words"),
    [
        (raised("ValueError", "bad"), "exception", "/job/train.py:7 in main: ValueError: bad."),
        (raised("torch.OutOfMemoryError", "CUDA out of memory"), "out_of_memory", "ran out of memory"),
        (raised("DistBackendError", "NCCL error: Cuda failure 'out of memory'"), "out_of_memory", "NCCL"),
        (ended("exit", code=3), "exit", "exited with code 3"),
        (
            ended("killed", code=-signal.SIGKILL, stopped=False),
            "killed",
            "was killed by SIGKILL in step 9, in backward",
        ),
        (ended("killed", code=-signal.SIGSEGV), "killed", "was killed by SIGSEGV"),
    ],
)
def test_rank_that_failed_by_itself_is_first_even_if_a_peer_ended_sooner(job, peers, ending, cause, words):
    report = job(peers[0], ending, peers[1])
    assert (report["state"], found(report)) == ("failed", [("crash", [1], "backward")])
    (crash,) = report["findings"]
    assert (crash["details"]["cause"], crash["details"]["followed"], crash["steps"]) == (cause, [0, 2], [9])
    assert words in report["verdict"]


def test_ranks_that_meet_one_fault_all_failed_first(job):
    report = job(raised("ValueError", "NaN"), raised("ValueError", "NaN", at=1010), FOLLOWED)
    assert found(report) == [("crash", [0, 1], "backward")]


def test_rank_that_finished_while_peers_needed_it_exited_early(job):
    report = job(FOLLOWED, ended("finished", 950, after="forward"), FOLLOWED)
    assert (report["state"], found(report)) == ("failed", [("crash", [1], "other")])
    assert "Rank 1 exited early with code 0 in step 9, after forward" in report["verdict"]


def test_rank_that_sent_nothing_while_its_peers_lost_it_was_killed(job):
    report = job(FOLLOWED, None, FOLLOWED)
    assert (report["state"], found(report)) == ("failed", [("crash", [1], "other")])
    assert report["findings"][0]["details"]["cause"] == "killed"


@pytest.mark.parametrize(
    ("signalled", "follower"),
    [(STOPPED, raised(*LOST_PEER, stopped=True)), (raised("KeyboardInterrupt", ""), FOLLOWED)],
)
def test_signal_to_the_whole_job_is_not_put_down_to_the_network(job, signalled, follower):
    report = job(signalled, signalled, follower)
    assert (report["state"], found(report)) == ("failed", [("crash", [0, 1], "backward")])


@pytest.mark.parametrize("sent", [[], [6]])
def test_attempt_that_died_before_it_sent_its_steps_is_still_a_restart(report, tmp_path, sent):
    first, second = Trace(), Trace()
    for step in sent:
        first.add("rank", "rank", 800, 900, step=step, trace=5)
    end, values, error = ended("killed", code=-signal.SIGKILL, stopped=False, step=7)
    first.add("process", "process", 900, end, values, error=error)
    for step in range(4, 12):
        second.add("rank", "rank", 2000 + step * 100, 2100 + step * 100, step=step, trace=step + 10)
    first.write(tmp_path, "first")
    second.write(tmp_path, "second")
    (restart,) = (each["details"] for each in report(tmp_path)["findings"] if each["kind"] == "restart")
    assert (restart["restarts"], restart["repeated_steps"], restart["idle_ms"]) == (1, 3, 1500)
    assert restart["reasons"] == [{"attempt": 0, "cause": "killed", "ranks": [0]}]


def test_fail_on_takes_kinds_and_states(command, tmp_path):
    Job(delays=[Delay("data", 30, [1])], finishes=True).write(tmp_path)
    asked = ["crash,hang", "failed,stuck,unknown", "crash, Straggler", "finished"]
    assert [command(tmp_path, "--fail-on", kinds).code for kinds in asked] == [0, 0, 3, 3]
    assert command(tmp_path, "--fail-on", "straggler").stdout == command(tmp_path).stdout
    misspelt = command(tmp_path, "--fail-on", "crash,stragler")
    assert misspelt.code == 2
    assert "not 'stragler'" in misspelt.stderr
