"""Corrects the stalls by how their processes ended.

A rank that finished is not stuck. And a rank may be stuck without having reported a stall: a collective can
time out long before `stall_timeout`, and a rank that has not begun to train reports none.
"""

from __future__ import annotations

from otel_torch._common import names
from otel_torch._common.error_texts import is_from_communication, is_interrupt
from otel_torch._common.names import Outcome
from otel_torch._report.analysis.processes import by_attempt, timed_out
from otel_torch._report.analysis.stalls import stuck_phase
from otel_torch._report.model import Process, Stall
from otel_torch._report.spans import Span


def with_endings(stalls: list[Stall], processes: list[Process]) -> list[Stall]:
    went_on = {(each.attempt, each.span.rank) for each in processes if _ended_by_itself(each)}
    # Slow work after the last step, such as an upload, held nobody up.
    stalls = [s for s in stalls if s.resumed is not None or (s.attempt, s.span.rank) not in went_on]
    known = went_on | {(stall.attempt, stall.span.rank) for stall in stalls if stall.resumed is None}
    for attempt, own in by_attempt(processes).items():
        quiet = [each for each in own if (attempt, each.span.rank) not in known and _was_quiet(each)]
        if not any(map(timed_out, own)):
            waits = [s.span for s in stalls if s.attempt == attempt and s.resumed is None and s.is_waiting]
            wait = min(waits, key=lambda span: span.end - span.start, default=None)
            quiet = [each for each in quiet if wait and _spans_most_of(each.span, wait)]
        stalls += map(_last_wait, quiet)
    return stalls


def _ended_by_itself(process: Process) -> bool:
    error = process.span.error
    has_ended = process.outcome in (Outcome.FINISHED, Outcome.EXIT, Outcome.EXCEPTION)
    return has_ended and not (process.was_stopped or is_from_communication(error) or is_interrupt(error))


def _was_quiet(process: Process) -> bool:
    return timed_out(process) or names.STALL_OPEN_SPANS in process.span.attributes


def _spans_most_of(quiet: Span, wait: Span) -> bool:
    """Neither a rank that has died since, nor one that went on working."""
    quarter = (wait.end - wait.start) // 4
    return quiet.start < wait.start + quarter and quiet.end > wait.end - quarter


def _last_wait(process: Process) -> Stall:
    span = process.span
    is_waiting = timed_out(process) or span.attributes.get(names.STALL_COLLECTIVE_PENDING) is True
    return Stall(span, process.attempt, stuck_phase(span), is_waiting, None, None)
