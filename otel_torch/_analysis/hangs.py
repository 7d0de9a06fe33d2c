"""Findings about stalls that have not ended: who is stuck, where, and who only waits for it."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from otel_torch import _names
from otel_torch._analysis.findings import MOST_TRACES
from otel_torch._analysis.model import OTHER, Attempt, Finding, Run, Stall
from otel_torch._analysis.spans import Span
from otel_torch._analysis.stalls import is_waiting, stuck_phase
from otel_torch._analysis.wording import capital, duration, listed, place
from otel_torch._names import Kind

HANG = "hang"

_FRAME = re.compile(r'File "(.+?)", line (\d+), in (\S+)')
_LIBRARY = re.compile(r"[/\\](site-packages|dist-packages|otel_torch|lib[/\\]python[\d.]+)[/\\]|^<")


class _Call(NamedTuple):
    group: str
    sequence: int | None
    op: str

    def __str__(self) -> str:
        number = "" if self.sequence is None else f" #{self.sequence}"
        return f"{self.op or 'a collective'}{number}" + (f" of group {self.group}" if self.group else "")


def whereabouts(stall: Stall) -> str:
    """The phase, and the innermost frame of the user's own code."""
    frames = _FRAME.findall(stall.span.text(_names.STACKTRACE))
    frames = [frame for frame in frames if not _LIBRARY.search(frame[0])] or frames
    at = " at {}:{} in {}".format(*frames[-1]) if frames else ""
    return place(stuck_phase(stall)).partition(" (")[0] + (f",{at}" if at else "")


def find_hangs(run: Run) -> Iterator[Finding]:
    for attempt in run.attempts:
        if stalls := {stall.piece.rank: stall for stall in attempt.stalls if stall.resumed is None}:
            for finding in _explain(run, attempt, stalls):
                if attempt is not run.attempts[-1]:
                    finding.message += " That was in an earlier attempt."
                yield finding


def _explain(run: Run, attempt: Attempt, stalls: dict[int, Stall]) -> Iterator[Finding]:
    waiting = {rank: stall for rank, stall in stalls.items() if is_waiting(stall)}
    stuck: dict[str, list[Stall]] = defaultdict(list)
    for rank, stall in stalls.items():
        if rank not in waiting:
            stuck[stuck_phase(stall)].append(stall)
    for alike in stuck.values():
        ranks = [stall.piece.rank for stall in alike]
        opening = f"{capital(listed('rank', ranks))} {'is' if len(ranks) == 1 else 'are'} stuck"
        yield _finding(ranks, f"{opening} {whereabouts(alike[0])}", alike[0], waiting)
    if stuck:
        return
    if absent := _absent(attempt, waiting):
        yield _absentees(run, attempt, absent, waiting)
    else:
        yield _disagreement(attempt, waiting)


def _call(stall: Stall) -> _Call:
    span = stall.span
    sequence = span.number(_names.STALL_COLLECTIVE_SEQUENCE)
    return _Call(span.text(_names.STALL_COLLECTIVE_GROUP), sequence, span.text(_names.STALL_COLLECTIVE_OP))


def _finding(ranks: list[int], opening: str, shown: Stall, waiting: dict[int, Stall]) -> Finding:
    others = {rank: stall for rank, stall in waiting.items() if rank not in ranks}
    step = shown.span.step
    message = f"{opening}{'' if step is None else f', in step {step}'}"
    message += f"; no progress for {duration(shown.span.end - shown.span.start)} when last heard from."
    if others and ranks:
        ((call, _),) = Counter(map(_call, others.values())).most_common(1)
        verb, whom = "waits" if len(others) == 1 else "wait", "it" if len(ranks) == 1 else "them"
        message += f" {capital(listed('rank', others))} {verb} for {whom} in {call}."
    details: dict[str, Any] = {
        "waiting_ranks": sorted(others),
        "open_spans": shown.span.texts(_names.STALL_OPEN_SPANS),
        "stack": shown.span.text(_names.STACKTRACE),
    }
    traces = list(dict.fromkeys(stall.piece.trace_id for stall in (shown, *others.values())))[:MOST_TRACES]
    steps = [] if step is None else [step]
    return Finding(HANG, sorted(ranks), stuck_phase(shown), None, message, traces, steps, details)


def _absent(attempt: Attempt, waiting: dict[int, Stall]) -> list[int]:
    """Ranks that are waited for and reported no stall."""
    groups = {_call(stall).group for stall in waiting.values()}
    members = {
        piece.rank
        for piece in attempt.pieces
        for span in piece.spans.values()
        if span.kind == Kind.COLLECTIVE and span.text(_names.COLLECTIVE_GROUP) in groups
    }
    silent = set(range(attempt.world_size)) - waiting.keys()
    return sorted(silent & members or silent)


def _absentees(run: Run, attempt: Attempt, absent: list[int], waiting: dict[int, Stall]) -> Finding:
    first = min(waiting.values(), key=lambda stall: stall.span.start)
    ((call, _),) = Counter(map(_call, waiting.values())).most_common(1)
    who = capital(listed("rank", absent))
    last = _last_work(attempt, absent[0])
    if last is None:
        opening = f"{who} never arrived at {call}, and sent no spans at all"
    else:
        quiet = (first.span.end - attempt.offset(first.piece.rank)) - (last.end - attempt.offset(absent[0]))
        lasted = first.span.end - first.span.start
        if last.step is None and quiet < lasted / 2:
            message = (
                f"{who} was still at work outside any step ({last.name}), as in a long evaluation, when "
                f"{listed('rank', waiting)} had waited {duration(lasted)} in {call}."
            )
            cost, details = run.per_step_ms(lasted), {"cause": "evaluation"}
            return Finding("pause", absent, Kind.EVAL, cost, message, [first.piece.trace_id], [], details)
        where = "" if last.step is None else f" of step {last.step}"
        opening = (
            f"{who} never arrived at {call} and reported no stall: it skipped the call, exited or was "
            f"killed. Its last span was {last.name}{where}"
        )
    verb = "waits" if len(waiting) == 1 else "wait"
    finding = _finding(
        [], f"{opening}. {capital(listed('rank', waiting))} {verb} {whereabouts(first)}", first, waiting
    )
    finding.ranks, finding.phase = absent, OTHER
    return finding


def _last_work(attempt: Attempt, rank: int) -> Span | None:
    spans = [span for piece in attempt.pieces if piece.rank == rank for span in piece.spans.values()]
    inner = [span for span in spans if span.kind not in (Kind.RANK, Kind.STEP, Kind.EVAL, Kind.OTHER)]
    return max(inner or spans, key=lambda span: span.end, default=None)


def _disagreement(attempt: Attempt, waiting: dict[int, Stall]) -> Finding:
    """Every rank is in a collective. If they are not in the same one, somebody skipped a call."""
    camps: dict[tuple[_Call, int | None, str], list[Stall]] = defaultdict(list)
    for stall in waiting.values():
        camps[_call(stall), stall.span.step, stuck_phase(stall)].append(stall)
    if len(camps) == 1:
        ((call, _, _), (shown, *_)), *_ = camps.items()
        opening = f"Every rank entered {call} and it does not complete, so suspect the network or a device"
        return _finding([], f"{opening}. They wait {whereabouts(shown)}", shown, waiting)
    odd = min(
        camps.values(), key=lambda camp: (len(camp), _is_as_usual(attempt, camp[0]), -_lead(attempt, camp[0]))
    )
    ranks = [stall.piece.rank for stall in odd]
    opening = (
        f"{capital(listed('rank', ranks))} is out of step with the rest, as if it had skipped a collective: "
        f"it is in {_call(odd[0])} {whereabouts(odd[0])}"
    )
    return _finding(ranks, opening, odd[0], waiting)


def _is_as_usual(attempt: Attempt, stall: Stall) -> bool:
    """Whether the rank's last whole step made the same call at this place in its order."""
    call, rank = _call(stall), stall.piece.rank
    share = next((step.shares[rank] for step in reversed(attempt.steps) if rank in step.shares), None)
    before = {
        span.number(_names.COLLECTIVE_SEQUENCE) or 0: span.name
        for span in (share.piece.spans.values() if share else ())
        if span.kind == Kind.COLLECTIVE and span.text(_names.COLLECTIVE_GROUP) == call.group
    }
    if not before or call.sequence is None:
        return False
    return before.get(min(before) + (call.sequence - min(before)) % len(before)) == call.op


def _lead(attempt: Attempt, stall: Stall) -> int:
    """A rank that skips a call gets further through the program than those that make it."""
    phases = [span for span in stall.piece.spans.values() if span.kind == Kind.PHASE]
    step = stall.span.step
    if step is None:
        step = max((s.number + 1 for s in attempt.steps if stall.piece.rank in s.shares), default=0)
    return step * 1000 + 2 * len(phases) + (stuck_phase(stall) != OTHER)
