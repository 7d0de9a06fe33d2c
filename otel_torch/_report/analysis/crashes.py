"""Finds the rank that failed first in each attempt, and tells its peers' deaths from its own.

A rank that died of a communication error, or that its launcher stopped, only followed. Of the others, the
first to die is the cause.
"""

from __future__ import annotations

import signal
from collections.abc import Iterator
from typing import Any

import numpy as np

from otel_torch._common import names
from otel_torch._common.error_texts import is_ctrl_c, is_from_communication, is_interrupt, is_out_of_memory
from otel_torch._common.names import LoaderEnd, Outcome
from otel_torch._common.status_span import signal_name
from otel_torch._report.analysis.processes import by_attempt, timed_out
from otel_torch._report.analysis.short_epochs import find_short_epoch
from otel_torch._report.analysis.stacks import code_in
from otel_torch._report.analysis.suspects import MOST_TRACES
from otel_torch._report.model import MS, OTHER, PHASES, Finding, Process, Run

CRASH = "crash"
OUT_OF_MEMORY = "out_of_memory"
# A killed rank's time is that of its last heartbeat, which reaches a network file system every two seconds.
_TOGETHER = 3000 * MS
_FAILED = (Outcome.EXCEPTION, Outcome.EXIT, Outcome.KILLED)
_LEFT = (Outcome.FINISHED, Outcome.UNKNOWN)
_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP, -signal.SIGQUIT)


def find_crashes(run: Run) -> Iterator[Finding]:
    for attempt, processes in by_attempt(run.processes).items():
        if finding := _Deaths(run, attempt, processes).explain():
            finding.details |= {"attempt": attempt, "earlier_attempt": attempt < len(run.attempts) - 1}
            yield finding


class _Deaths:
    def __init__(self, run: Run, attempt: int, processes: list[Process]) -> None:
        self._run, self._attempt = run, attempt
        self._processes = sorted(processes, key=self._time)
        self._stalled = {s.span.rank for s in run.stalls if s.attempt == attempt and s.resumed is None}
        self._failed = [each for each in self._processes if each.outcome in _FAILED]
        self._victims = list(filter(_lost_a_peer, self._failed))
        self._others = [each for each in self._failed if not _lost_a_peer(each)]
        self._unseen = list(filter(_was_killed_unseen, self._others))

    def explain(self) -> Finding | None:
        """The surest evidence first."""
        if own := self._first_faults():
            return self._finding(own)
        if left := self._left_early():
            short = find_short_epoch([each.span for each in left], self._victims[0].span)
            return self._finding(left, short_epoch=short and short._asdict())
        if self._stalled:
            return None  # it hung, and that is why it was ended
        if not self._victims:
            return self._ended_together()
        if cleaning := list(filter(_was_cleaning_up, self._others)):
            return self._finding(_furthest_behind(cleaning))
        if self._unseen:
            return self._finding(_furthest_behind(self._earliest(self._unseen)))
        if interrupted := self._interrupted():
            return self._finding(interrupted)
        return self._without_a_word() or self._finding(self._victims[:1], in_communication=True)

    def _time(self, process: Process) -> int:
        return process.span.end - self._run.attempts[self._attempt].offset(process.span.rank)

    def _earliest(self, processes: list[Process]) -> list[Process]:
        return [each for each in processes if self._time(each) < self._time(processes[0]) + _TOGETHER]

    def _first_faults(self) -> list[Process]:
        """The first rank to fail by itself, and those that met the same fault with it."""
        own = list(filter(self._failed_by_itself, self._others))
        if self._victims and timed_out(victim := self._victims[0]):
            own = [each for each in own if self._time(each) < self._time(victim)]
        if not own:
            return []
        first = min(own, key=lambda each: bool(each.was_stopped) and each.outcome != Outcome.EXCEPTION)
        # A rank that fell silent well before is the cause, whatever a peer then raised.
        if self._unseen and not self._stalled and self._time(self._unseen[0]) < self._time(first) - _TOGETHER:
            return []
        return [first, *(each for each in own if each is not first and self._are_alike(first, each))]

    def _failed_by_itself(self, process: Process) -> bool:
        """Somebody who ends a stuck job is not why it failed."""
        is_stalled = process.span.rank in self._stalled
        if is_interrupt(process.span.error):
            return False
        if process.outcome != Outcome.KILLED or _has_raised(process):
            return not (process.was_stopped and is_stalled)
        if process.exit_code in (None, *_FROM_OUTSIDE):
            return process.was_stopped is False and not is_stalled
        return not process.was_stopped

    def _are_alike(self, first: Process, other: Process) -> bool:
        kind, other_kind = (each.span.text(names.EXCEPTION_TYPE) for each in (first, other))
        same_way = kind == other_kind and (bool(kind) or first.exit_code == other.exit_code)
        is_near = abs(self._time(other) - self._time(first)) < _TOGETHER
        return same_way and is_near and (first.span.step == other.span.step or not kind)

    def _left_early(self) -> list[Process]:
        """Ranks that exited with no sign of a fault while their peers still needed them."""
        if not self._victims:
            return []
        before = self._time(self._victims[0]) + (0 if timed_out(self._victims[0]) else _TOGETHER)
        left = [each for each in self._processes if each.outcome in _LEFT and self._time(each) < before]
        return _furthest_behind([each for each in left if not each.was_stopped] or left)

    def _interrupted(self) -> list[Process]:
        """Ranks that Ctrl-C ended, or that their launcher stopped though none on their machine had failed."""
        machine = self._run.attempts[self._attempt].machines.get
        had_cause = {machine(each.span.rank) for each in self._failed if not each.was_stopped}
        return [
            each
            for each in self._others
            if machine(each.span.rank) not in had_cause or is_ctrl_c(each.span.error)
        ]

    def _ended_together(self) -> Finding | None:
        """No rank lost a peer. Either a signal came to all, or the launcher was quicker than any of them."""
        if not self._unseen:
            return self._finding(self._others) if self._others else None
        behind = _furthest_behind(first := self._earliest(self._unseen))
        return self._finding(first, furthest_behind=_ranks(behind) if len(behind) < len(first) else [])

    def _without_a_word(self) -> Finding | None:
        """A rank that is killed sends nothing to a backend. Its peers' step stands for its own."""
        told = {each.span.rank for each in self._processes}
        if not (missing := sorted(set(range(self._run.attempts[self._attempt].world_size)) - told)):
            return None
        finding = self._finding(self._victims[:1])
        details = {**finding.details, **dict.fromkeys(("error", "exit_code", "signal", "after_phase"))}
        details |= {"cause": Outcome.KILLED, "stack": "", "stopped": False, "place_known": False}
        details["followed"] = _ranks(self._failed)
        return Finding(CRASH, missing, OTHER, None, finding.trace_ids, finding.steps, details)

    def _finding(self, first: list[Process], **more: Any) -> Finding:
        process, span, ranks = first[0], first[0].span, _ranks(first)
        details = {
            **_how(process, has_victims=bool(self._victims)),
            "after_phase": span.text(names.PROCESS_AFTER_PHASE) or None,
            "place_known": True,
            "followed": sorted(set(_ranks(self._failed)).difference(ranks)),
            **more,
        }
        phase, steps = span.text(names.PROCESS_PHASE) or OTHER, [] if span.step is None else [span.step]
        # The fetch that found the loader empty began no further step, unless the peers had one to run.
        has_left_loop = span.text(names.STALL_LOADER_END) == LoaderEnd.EXHAUSTED and phase == OTHER
        evaluation = self._failed_evaluation(process)
        details["in_evaluation"] = evaluation is not None
        is_between_steps = details["in_evaluation"] or (has_left_loop and not more.get("short_epoch"))
        details["after_step"] = is_between_steps and bool(span.step)
        if details["after_step"]:
            steps, details["after_phase"] = [steps[0] - self._run.attempts[self._attempt].stride], None
        elif evaluation is not None:
            steps = []
        traces = self._traces(process) if evaluation is None else [evaluation]
        return Finding(CRASH, ranks, phase, None, traces, steps, details, code_in(details["stack"]))

    def _failed_evaluation(self, process: Process) -> str | None:
        """Its trace, if that is where the rank died. The status counts an evaluation to the next step."""
        if not _has_raised(process):
            return None
        run, spans = self._run, self._run.spans
        rows = spans.rows_of(names.Kind.RANK)
        rows = rows[(spans.rank[rows] == process.span.rank) & (run.attempt_of(rows) == self._attempt)]
        if not len(rows):
            return None
        (last,) = spans.get(rows[[spans.start[rows].argmax()]])
        return last.trace_id if last.error is not None and last.text(names.PASS) == names.Kind.EVAL else None

    def _traces(self, process: Process) -> list[str]:
        """Those of the step in which it failed, with its own first."""
        run, spans, span = self._run, self._run.spans, process.span
        rows = np.flatnonzero(spans.has_step & (spans.step == span.step))
        rows = rows[
            (run.attempt_of(rows) == self._attempt) & ~spans.kind.take(rows).among(names.Kind.PROCESS)
        ]
        rows = rows[np.argsort(spans.rank[rows] != span.rank, kind="stable")]
        return [spans.trace.values[code] for code in dict.fromkeys(spans.trace.codes[rows].tolist())][
            :MOST_TRACES
        ]


def _lost_a_peer(process: Process) -> bool:
    errors = process.span.error, process.span.text(names.PROCESS_HANDLING)
    return any(map(is_from_communication, errors)) or timed_out(process)


def _has_raised(process: Process) -> bool:
    """One that died of a signal by itself had caught its last exception, unless a library then aborted."""
    is_caught = process.outcome == Outcome.KILLED and process.was_stopped is False
    return names.EXCEPTION_TYPE in process.span.attributes and (
        not is_caught or process.exit_code == -signal.SIGABRT
    )


def _was_killed_unseen(process: Process) -> bool:
    """Nobody says whether its launcher stopped it."""
    is_unexplained = process.exit_code in (None, *_FROM_OUTSIDE) and not _has_raised(process)
    return process.outcome == Outcome.KILLED and process.was_stopped is None and is_unexplained


def _was_cleaning_up(process: Process) -> bool:
    """Weak evidence, since programs also handle exceptions and go on."""
    return names.PROCESS_HANDLING in process.span.attributes and process.was_stopped is not False


def _how(process: Process, has_victims: bool) -> dict[str, Any]:
    span, code = process.span, process.exit_code
    error, stack = span.error if _has_raised(process) else None, span.text(names.STACKTRACE)
    if error is None and has_victims and _was_cleaning_up(process):
        error, stack = span.text(names.PROCESS_HANDLING), span.text(names.PROCESS_HANDLING_STACK)
    if process.outcome == Outcome.EXIT or process.outcome in _LEFT:
        # A stack that was saved during a quiet spell is of no use if the rank then ended by itself.
        cause, stack = Outcome.EXIT, stack if error else ""
    else:
        cause = OUT_OF_MEMORY if is_out_of_memory(error) else Outcome.EXCEPTION if error else Outcome.KILLED
    exit_code = 0 if process.outcome == Outcome.FINISHED else code
    return {
        "cause": cause,
        "error": error,
        "exit_code": exit_code if exit_code is not None and exit_code >= 0 else None,
        "signal": signal_name(code) if cause == Outcome.KILLED else None,
        "stopped": bool(process.was_stopped) and cause == Outcome.KILLED,
        "was_frozen": span.attributes.get(names.PROCESS_WAS_FROZEN) is True,
        "untraced": span.attributes.get(names.PROCESS_UNTRACED) is True,
        "stack": stack,
    }


def _ranks(processes: list[Process]) -> list[int]:
    return sorted(each.span.rank for each in processes)


def _furthest_behind(processes: list[Process]) -> list[Process]:
    """A dead rank's peers go on until they need it."""

    def progress(process: Process) -> tuple[int, int, bool]:
        inside, after = (process.span.text(key) for key in (names.PROCESS_PHASE, names.PROCESS_AFTER_PHASE))
        phase = inside or after
        return process.span.step or 0, PHASES.index(phase) if phase in PHASES else -1, not inside

    least = min(map(progress, processes), default=None)
    return [each for each in processes if progress(each) == least]
