"""Simulated jobs, watched while their files grow."""

import gzip
import shutil
from dataclasses import replace

import numpy as np
import pytest

from otel_torch._report.live import window
from tests.report.live.playback import Playback, Watching
from tests.report.synthetic import Delay, Job

JOB = Job(ranks=3, steps=40, step_ms=1000)
SLOW = replace(JOB, delays=[Delay("data", 400, [1])])


@pytest.fixture
def small_window(monkeypatch):
    monkeypatch.setattr(window, "MOST_SPANS", 600)


def spans_held(watching):
    return len(watching.watcher.report.run.spans)


def test_new_straggler_is_announced_soon_and_once_and_again_when_it_clears(tmp_path, small_window):
    playback = Playback(replace(JOB, steps=130, delays=[Delay("data", 400, [1], range(20, 100))]), tmp_path)
    watching = Watching(tmp_path).play(playback)

    assert [(event, ranks) for event, _, ranks in watching.events] == [("found", [1]), ("cleared", [1])]
    for (time, *_), step in zip(watching.told, (20, 100), strict=True):
        assert 0 < time - playback.start_of(step) < 20
    assert spans_held(watching) < 800


def test_second_straggler_and_a_fault_that_returns_are_announced_too(tmp_path):
    delays = [
        Delay("data", 400, [1], {*range(10, 25), *range(55, 90)}),
        Delay("data", 400, [2], range(75, 90)),
    ]
    watching = Watching(tmp_path).play(Playback(replace(JOB, ranks=6, steps=90, delays=delays), tmp_path))
    assert [(event, max(ranks)) for event, _, ranks in watching.events] == [
        ("found", 1),
        ("cleared", 1),
        ("found", 1),
        ("found", 2),
    ]


def test_slowdown_stays_open_after_the_healthy_steps_have_left_the_window(tmp_path, small_window):
    job = replace(JOB, steps=400, delays=[Delay("forward", 500, range(3), range(12, 400))])
    watching = Watching(tmp_path).play(Playback(job, tmp_path), every=10)
    assert (watching.events, watching.watcher.report.findings) == ([("found", "slowdown", [])], [])


def test_slowdown_too_gradual_for_the_latest_steps_is_seen_from_the_earlier_ones(tmp_path, small_window):
    job = replace(JOB, steps=400, delays=[Delay("forward", lambda step: step, range(3))])
    watching = Watching(tmp_path).play(Playback(job, tmp_path), every=10)
    assert watching.events == [("found", "slowdown", [])]


def test_checkpoints_are_one_alert_and_one_long_delay_is_another(tmp_path):
    pauses, delays = [Delay("checkpoint", 3000, [0], range(5, 100, 25))], [Delay("data", 30_000, [2], [60])]
    job = replace(JOB, steps=100, pauses=pauses, delays=delays)
    watching = Watching(tmp_path).play(Playback(job, tmp_path), every=4)
    assert watching.events == [
        ("found", "pause", [0]),
        ("found", "slow_steps", [2]),
        ("cleared", "slow_steps", [2]),
    ]


def test_healthy_job_is_waited_for_gets_no_alert_and_ends_the_watch(tmp_path):
    playback, watching = (
        Playback(replace(JOB, spikes=0.01, start_s=10), tmp_path / "traces"),
        Watching(tmp_path / "traces"),
    )
    watching.play(playback, until=8)
    assert watching.watcher.report is None
    watching.play(playback)
    assert (watching.watcher.report.state, watching.watcher.has_ended) == ("running", False)
    playback.end()
    watching.wait(6)
    assert (watching.watcher.report.state, watching.watcher.has_ended, watching.told) == (
        "finished",
        True,
        [],
    )


def test_files_that_rotate_vanish_and_end_in_half_a_line_are_read_once(tmp_path, monkeypatch):
    playback, watching, added = Playback(SLOW, tmp_path), Watching(tmp_path), []
    add = window.Window.add
    monkeypatch.setattr(window.Window, "add", lambda self, new: (added.append(len(new)), add(self, new)))
    watching.play(playback, until=10)

    playback.write_until(16)
    playback.path(0).rename(playback.folder / "rank0.steps-0-9.jsonl")
    (playback.folder / "rank1.jsonl.gz").write_bytes(gzip.compress(playback.path(1).read_bytes()))
    playback.path(1).unlink()
    whole = playback.path(2).read_bytes()
    playback.path(2).write_bytes(whole[:-50])
    watching.look(6)
    playback.path(2).write_bytes(whole + b"\r\n")
    watching.play(playback, until=30)
    shutil.rmtree(playback.folder)
    watching.play(playback)

    assert sum(added) == spans_held(watching) == sum(map(len, SLOW.spans().values()))
    assert (watching.events, watching.problems) == ([("found", "straggler", [1])], [])


@pytest.mark.parametrize("ending", [b"", b"\r\n\r\n"])
def test_saved_file_is_read_whole_however_it_ends(tmp_path, ending):
    for path in JOB.write(tmp_path).rglob("*.jsonl"):
        path.write_bytes(path.read_bytes().rstrip() + ending)
    watching = Watching(tmp_path)
    watching.look()
    assert (spans_held(watching), watching.problems) == (sum(map(len, JOB.spans().values())), [])


def test_damaged_line_is_named_and_the_rest_is_read(tmp_path):
    playback = Playback(SLOW, tmp_path)
    watching = Watching(tmp_path).play(playback, until=4)
    with playback.path(0).open("ab") as file:
        file.write(b"\xff not JSON\n")
    watching.play(playback, every=10)
    assert watching.events == [("found", "straggler", [1])]
    assert [(each.source, "not JSON" in each.cause) for each in watching.problems] == [
        (playback.path(0), True)
    ]


def test_backlog_is_cut_to_the_same_steps_on_every_rank(tmp_path, small_window, monkeypatch):
    monkeypatch.setattr("otel_torch._report.live.watcher.MOST_SPANS", 600)
    monkeypatch.setattr("otel_torch._report.readers.builder._BATCH_SPANS", 300)
    replace(SLOW, steps=300).write(tmp_path)
    watching = Watching(tmp_path)
    watching.look()
    run = watching.watcher.report.run
    assert (watching.events, len(run.steps) < 40, run.steps.number[-1]) == (
        [("found", "straggler", [1])],
        True,
        299,
    )
    assert set(np.bincount(run.rank_steps.step)) == {3}


def test_crash_is_announced_and_clears_with_the_restart(tmp_path):
    first = Playback(replace(JOB, steps=10), tmp_path)
    watching = Watching(tmp_path).play(first)
    first.end("exit", [2])
    watching.wait(10)
    assert (watching.events, watching.watcher.has_ended) == ([("found", "crash", [2])], False)

    watching.play(Playback(replace(JOB, attempt="second", first_step=10, start_s=25), tmp_path))
    assert watching.events[1] == ("cleared", "crash", [2])
    assert [kind for event, kind, _ in watching.events[2:] if event == "found"] == ["restart"]


def test_job_that_falls_silent_is_not_called_running(tmp_path):
    playback = Playback(JOB, tmp_path)
    watching = Watching(tmp_path).play(playback, until=20)
    watching.look(100)
    assert watching.told == []
    watching.look(100)
    watching.look(4)
    assert (watching.events, watching.watcher.report.state) == ([("found", "silence", [])], "unknown")
    playback.write_until(40)
    watching.look()
    assert (watching.events[1:], watching.watcher.report.state) == ([("cleared", "silence", [])], "running")


@pytest.mark.parametrize("another_starts", [False, True])
def test_run_that_was_over_is_told_only_if_no_other_starts(tmp_path, another_starts):
    old = Playback(replace(SLOW, run_id="old", start_s=-1000), tmp_path)
    old.write_until(0)
    old.end()
    watching = Watching(tmp_path)
    watching.wait(6)
    if another_starts:
        watching.play(Playback(replace(JOB, run_id="new", steps=20, start_s=6), tmp_path))
    watching.wait(20)
    assert (watching.watcher.run_id, watching.watcher.has_ended, watching.events) == (
        ("new", False, []) if another_starts else ("old", True, [("found", "straggler", [1])])
    )


def test_it_stays_with_its_run_and_with_follow_goes_on_to_the_next(tmp_path):
    first, second = Playback(JOB, tmp_path), Playback(replace(SLOW, run_id="next", start_s=20), tmp_path)
    watching = Watching(tmp_path, follow=True).play(first, until=20)
    second.write_until(200)
    watching.play(first)
    assert (watching.watcher.run_id, watching.told) == (JOB.run_id, [])
    first.end()
    watching.wait(30)
    assert (watching.watcher.run_id, watching.events) == ("next", [("found", "straggler", [1])])


def test_slow_leak_is_announced_from_readings_whose_steps_have_left_the_window(tmp_path, small_window):
    def values(rank, step):
        size = 10**9 + (rank == 1) * step * 10**6
        return {"torch.memory.host_bytes": size} if step % 25 == 0 else {}

    watching = Watching(tmp_path).play(Playback(replace(JOB, steps=400, values=values), tmp_path), every=10)
    assert watching.events == [("found", "memory_growth", [1])]


def test_memory_that_grows_during_warm_up_is_no_alert(tmp_path):
    job = replace(JOB, steps=100, values=lambda _, step: {"torch.memory.host_bytes": min(step, 60) * 10**8})
    assert Watching(tmp_path).play(Playback(job, tmp_path), every=10).events == []


@pytest.mark.parametrize(("bad", "events"), [(range(20, 150), ["found"]), ([20], ["found", "cleared"])])
def test_loss_that_is_not_finite_clears_only_if_it_recovers(tmp_path, small_window, bad, events):
    job = replace(JOB, steps=150, values=lambda _, step: {"torch.loss": "nan" if step in bad else 1.0})
    watching = Watching(tmp_path).play(Playback(job, tmp_path), every=10)
    assert [each[:2] for each in watching.events] == [(event, "not_finite") for event in events]
