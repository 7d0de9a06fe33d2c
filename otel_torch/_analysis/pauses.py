"""Findings about time away from training: evaluation, checkpoints and the like, and restarts."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from otel_torch import _names
from otel_torch._analysis.breakdown import SETUP
from otel_torch._analysis.findings import MOST_TRACES, cost_sentence, is_costly
from otel_torch._analysis.hangs import whereabouts
from otel_torch._analysis.model import OTHER, Attempt, Finding, Pause, Run, Share, Stall, Step
from otel_torch._analysis.numbers import covered
from otel_torch._analysis.stalls import STALL, explanation, is_waiting, stuck_phase
from otel_torch._analysis.wording import capital, counted, duration, listed, when
from otel_torch._names import Cause, Kind

PAUSE = "pause"

_EVALUATION = Pause("evaluation", Kind.EVAL)
_NOUNS = {
    Cause.GC: "garbage collection",
    Cause.COMPILE: "compilation",
    Cause.CHECKPOINT: "a checkpoint",
    Cause.LOADER_START: "a loader starting its workers",
    SETUP: "set-up",
}


class _Spell(NamedTuple):
    time: int
    pause: Pause
    share: Share
    weight: float


def find_pauses(run: Run) -> Iterator[Finding]:
    by_cause: dict[str, dict[Step, list[_Spell]]] = defaultdict(lambda: defaultdict(list))
    for attempt in run.attempts:
        for step, spell in _spells(attempt):
            by_cause[spell.pause.cause][step].append(spell)
    by_cause.pop(STALL, None)
    findings = [
        finding for cause, spells in by_cause.items() for finding in _pause_finding(run, cause, spells)
    ]
    yield from findings
    for attempt in run.attempts:
        yield from _ended_stalls(run, attempt, {finding.details["cause"] for finding in findings})


def _spells(attempt: Attempt) -> Iterator[tuple[Step, _Spell]]:
    """Each with the step that it lies in, or follows. What precedes the first step is start-up."""
    steps = attempt.steps
    for step in steps:
        for share in step.shares.values():
            if share.pauses and not step.warm_up:
                yield from ((step, _Spell(t, pause, share, step.weight)) for pause, t in share.pauses.items())
    for share in attempt.passes:
        start = share.span.start - attempt.offset(share.piece.rank)
        if index := bisect_right(steps, start, key=lambda step: step.start):
            times = dict(share.pauses)
            if share.span.text(_names.PASS) == Kind.EVAL:
                times[_EVALUATION] = sum(share.work.values())
            yield from ((steps[index - 1], _Spell(time, pause, share, 1)) for pause, time in times.items())


def _pause_finding(run: Run, cause: str, by_step: dict[Step, list[_Spell]]) -> Iterator[Finding]:
    lost = longest = 0.0
    ranks: set[int] = set()
    names: Counter[Pause] = Counter()
    uneven = 0
    for step, spells in by_step.items():
        times: Counter[int] = Counter()
        for spell in spells:
            times[spell.share.piece.rank] += spell.time
            names[spell.pause] += spell.time
        most = max(times.values())
        paused = {rank for rank, time in times.items() if time >= most / 2}
        lost += most * max(spell.weight for spell in spells)
        longest = max(longest, most)
        ranks |= paused
        uneven += len(paused) < len(step.attempt.machines)
    waited_for = uneven > len(by_step) / 2
    cost = run.per_step_ms(lost)
    # Evaluating on every rank is the job's own work, and holds nobody up.
    if not is_costly(run, cost) or (cause == _EVALUATION.cause and not waited_for):
        return
    ((pause, _),) = names.most_common(1)
    noun = _NOUNS.get(cause, cause) + (f" ({pause.detail})" if pause.detail else "")
    steps = sorted({step.number for step in by_step})
    if waited_for:
        opening = f"The other ranks wait for {noun} on {listed('rank', ranks)}"
    else:
        opening = f"{'Every rank' if len(run.ranks) > 1 else 'The job'} pauses for {noun}"
    timing = when(steps).replace("in ", "after ", 1) if cause == _EVALUATION.cause else when(steps)
    message = f"{opening}, for up to {duration(longest)}, {timing}. {cost_sentence(run, cost)}"
    worst = sorted((spell for spells in by_step.values() for spell in spells), key=lambda s: -s.time)
    traces = list(dict.fromkeys(spell.share.piece.trace_id for spell in worst))[:MOST_TRACES]
    yield Finding(PAUSE, sorted(ranks), pause.name, cost, message, traces, steps, {"cause": cause})


def _ended_stalls(run: Run, attempt: Attempt, told: set[str]) -> Iterator[Finding]:
    """Told whatever they cost, and in warm-up too: each has put a warning in the job's log."""
    ended = [stall for stall in attempt.stalls if stall.resumed is not None]
    by_place: dict[Pause, list[Stall]] = defaultdict(list)
    for stall in ended:
        if not is_waiting(stall):
            pause = explanation(attempt, stall) or Pause(STALL, stuck_phase(stall))
            by_place[Pause(pause.cause, pause.name)].append(stall)
    for pause, stalls in by_place.items():
        if pause.cause not in told:
            did = "stalled" if pause.cause == STALL else f"stalled on {_NOUNS.get(pause.cause, pause.cause)}"
            yield _stall_finding(run, attempt, stalls, did, pause)
    if ended and not by_place and not told:
        pause = Pause(STALL, stuck_phase(ended[0]))
        yield replace(_stall_finding(run, attempt, ended, "waited in a collective", pause), ranks=[])


def _stall_finding(run: Run, attempt: Attempt, stalls: list[Stall], did: str, pause: Pause) -> Finding:
    ranks = sorted({stall.piece.rank for stall in stalls})
    aligned = ((stall, attempt.offset(stall.piece.rank)) for stall in stalls)
    times = [(stall.span.start - offset, (stall.resumed or 0) - offset) for stall, offset in aligned]
    cost = run.per_step_ms(covered(times))
    steps = sorted({stall.span.step for stall in stalls if stall.span.step is not None})
    message = (
        f"{capital(listed('rank', ranks))} {did} for {duration(max(end - start for start, end in times))} "
        f"{whereabouts(stalls[0])}{f', {when(steps)}' if steps else ''}, and then went on. "
        f"{cost_sentence(run, cost)}"
    )
    traces = list(dict.fromkeys(stall.piece.trace_id for stall in stalls))[:MOST_TRACES]
    details = {"cause": pause.cause, "stack": stalls[0].span.text(_names.STACKTRACE)}
    return Finding(PAUSE, ranks, pause.name, cost, message, traces, steps, details)


class Restart(NamedTuple):
    attempt: Attempt
    idle: int  # from the end of the last step before it to the start of its first
    repeated: int  # steps that it ran again
    lost: float


def restarts(run: Run) -> list[Restart]:
    found = []
    for before, after in pairwise(attempt for attempt in run.attempts if attempt.steps):
        last, first = before.steps[-1], after.steps[0]
        if (idle := first.start - last.end) > 0:
            # Numbers that start again from 0 may only mean that the script does not restore its count.
            again = min(last.number, after.steps[-1].number) + 1 - first.number if first.number else 0
            found.append(Restart(after, idle, max(0, again), idle + max(0, again) * run.step_time))
    return found


def find_restarts(run: Run) -> Iterator[Finding]:
    if found := restarts(run):
        cost = run.per_step_ms(sum(restart.lost for restart in found))
        repeated = sum(restart.repeated for restart in found)
        again = f", and ran {counted(repeated, 'step')} again" if repeated else ""
        message = (
            f"The job restarted {'once' if len(found) == 1 else f'{len(found)} times'}: it did not train for "
            f"{duration(sum(restart.idle for restart in found))}{again}. {cost_sentence(run, cost)}"
        )
        firsts = [restart.attempt.steps[0] for restart in found]
        traces = [step.trace_id() for step in firsts[:MOST_TRACES]]
        yield Finding("restart", [], OTHER, cost, message, traces, [step.number for step in firsts])
