"""Decides whether the job is running, finished, stuck or failed. It goes by the last attempt."""

from __future__ import annotations

from typing import Final

from otel_torch._common.names import Outcome
from otel_torch._report.analysis.crashes import CRASH
from otel_torch._report.analysis.processes import timed_out
from otel_torch._report.model import OTHER, Finding, Run

RUNNING: Final = "running"
FINISHED: Final = "finished"
STUCK: Final = "stuck"
FAILED: Final = "failed"
UNKNOWN: Final = "unknown"
STATES: Final = (RUNNING, FINISHED, STUCK, FAILED, UNKNOWN)


def find_state(run: Run, findings: list[Finding]) -> str:
    processes = [each for each in run.processes if each.attempt == len(run.attempts) - 1]
    outcomes = {each.outcome for each in processes}
    current = [finding for finding in findings if not finding.details.get("earlier_attempt")]
    if any(finding.kind == CRASH for finding in current) or any(map(timed_out, processes)):
        return FAILED
    hangs = [finding for finding in current if finding.kind == "hang"]
    # With no word of the process, a rank outside every span that nobody waits for may have finished since.
    if Outcome.FROZEN in outcomes or any(processes or _is_sure(hang) for hang in hangs):
        return STUCK
    if outcomes & {Outcome.EXCEPTION, Outcome.EXIT, Outcome.KILLED}:
        return FAILED
    if Outcome.RUNNING in outcomes:
        return RUNNING
    all_told = {each.span.rank for each in processes} >= run.attempts[-1].machines.keys()
    return FINISHED if outcomes == {Outcome.FINISHED} and all_told else UNKNOWN


def _is_sure(hang: Finding) -> bool:
    return hang.phase != OTHER or any(map(hang.details.get, ("waiting_ranks", "own_call", "open_spans")))
