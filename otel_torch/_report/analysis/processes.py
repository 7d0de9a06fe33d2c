"""Reads from process spans how each rank ended, or where it was when last heard from."""

from __future__ import annotations

import signal
from itertools import groupby
from operator import attrgetter

from otel_torch._common import names
from otel_torch._common.error_texts import is_timeout
from otel_torch._common.names import Kind, Outcome
from otel_torch._report.model import Process
from otel_torch._report.spans import Array, Spans


def find_processes(spans: Spans, attempt_of_label: Array) -> list[Process]:
    """One for each rank and attempt that has any, in that order."""
    found = [
        Process(
            span,
            int(attempt_of_label[spans.attempt.codes[span.row]]),
            span.text(names.PROCESS_OUTCOME),
            span.number(names.PROCESS_EXIT_CODE),
            stopped if isinstance(stopped := span.attributes.get(names.PROCESS_STOPPED), bool) else None,
        )
        for span in spans.get(spans.rows_of(Kind.PROCESS))
    ]
    chosen = {(process.attempt, process.span.rank): process for process in sorted(found, key=_authority)}
    return [chosen[key] for key in sorted(chosen)]


def by_attempt(processes: list[Process]) -> dict[int, list[Process]]:
    return {attempt: list(own) for attempt, own in groupby(processes, attrgetter("attempt"))}


def timed_out(process: Process) -> bool:
    """Whether it gave up waiting in a collective. NCCL's watchdog aborts the process, and raises nothing."""
    was_waiting = process.span.attributes.get(names.STALL_COLLECTIVE_PENDING) is True
    return is_timeout(process.span.error) or (was_waiting and process.exit_code == -signal.SIGABRT)


def _authority(process: Process) -> tuple[bool, bool, bool, bool, int]:
    """A process and its launcher may both have sent its status, and the launcher knows more."""
    is_over = process.outcome not in (Outcome.RUNNING, Outcome.FROZEN)
    was_seen = process.was_stopped is not None
    return is_over, was_seen, process.exit_code is not None, process.span.error is not None, process.span.end
