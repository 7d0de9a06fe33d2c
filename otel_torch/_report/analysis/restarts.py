"""Finds what restarts cost: the time without training, and the steps that were run again."""

from __future__ import annotations

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from otel_torch._common.names import Outcome
from otel_torch._report.analysis.suspects import MOST_TRACES
from otel_torch._report.model import MS, OTHER, Finding, Run


class Restart(NamedTuple):
    attempt: int
    first_step: int  # an index into `Run.steps`
    stopped: int  # aligned: when the last step before it ended
    resumed: int
    repeated: int  # how many steps it ran again

    @property
    def idle(self) -> int:
        return self.resumed - self.stopped


class _Progress(NamedTuple):
    """How far an attempt came."""

    stopped: int  # aligned
    last_step: int
    steps: float


def find_restarts(run: Run) -> list[Restart]:
    steps, found = run.steps, []
    trained = np.unique(steps.attempt).tolist()
    # An attempt that dies in set-up, or in its first second, leaves no step.
    died_early = [p.attempt for p in run.processes if p.span.error and p.attempt < min(trained, default=0)]
    for before, after in pairwise(died_early[:1] + trained):
        stride, own = run.attempts[after].stride, steps.attempt == after
        earlier, resumed = _progress(run, before, stride), int(steps.start[own].min())
        if resumed <= earlier.stopped or run.attempts[after].lost_first_steps:
            continue
        later = np.flatnonzero(own & steps.exported)
        # Unsampled steps may come before an attempt's first number.
        leading = steps.count[own & (steps.start < steps.start[later[0]])].sum()
        first = int(steps.number[later[0]]) - leading * stride
        last = min(earlier.last_step, int(steps.number[later[-1]]))
        # Numbers that start again from 0 may only mean that the script does not restore its count.
        repeated = np.clip((last - first) // stride + 1, 0, earlier.steps) if first else 0
        found.append(Restart(after, int(later[0]), earlier.stopped, resumed, round(repeated)))
    return found


def _progress(run: Run, attempt: int, stride: int) -> _Progress:
    steps, own = run.steps, run.steps.attempt == attempt
    processes = [each.span for each in run.processes if each.attempt == attempt]
    # A kill loses the last second's spans, but not the step that each process was in.
    reached = min((span.step or 0 for span in processes), default=0) - stride
    if not own.any():
        stopped = max(span.start - run.attempts[attempt].offset(span.rank) for span in processes)
        return _Progress(stopped, reached, reached // stride + 1)
    ends = steps.last_end
    final = np.flatnonzero(own & steps.exported)[-1]
    unsampled = steps.count[own & (steps.start > steps.start[final])].sum()
    sent = int(steps.number[final] + unsampled * stride)
    done = max(sent, reached)
    # A slow step leaves before the others, so an attempt that died may lack earlier steps too.
    has_died = any(span.error for span in processes)
    count = done // stride + 1 if has_died else steps.weight[own].sum() + (done - sent) // stride
    return _Progress(int(ends[own].max()), done, count)


def restart_findings(
    run: Run, restarts: list[Restart], step_time: float, crashes: list[Finding]
) -> list[Finding]:
    """Repeated steps count at `step_time`, which leaves out what other findings charge for them."""
    if not restarts:
        return []
    idle, repeated = sum(each.idle for each in restarts), sum(each.repeated for each in restarts)
    cost = run.per_step_ms(idle + repeated * step_time)
    traces = [run.trace_id(run.rows_of_step(each.first_step)[0]) for each in restarts[:MOST_TRACES]]
    numbers = [int(run.steps.number[each.first_step]) for each in restarts]
    reasons = [_reason(run, attempt, crashes) for attempt in range(len(run.attempts) - 1)]
    begun = {each.attempt for each in restarts}
    begun |= {each.details["attempt"] + 1 for each in crashes if each.details["earlier_attempt"]}
    details = {"restarts": len(begun), "idle_ms": idle / MS, "repeated_steps": repeated}
    return [Finding("restart", [], OTHER, cost, traces, numbers, {**details, "reasons": reasons})]


def _reason(run: Run, attempt: int, crashes: list[Finding]) -> dict[str, Any]:
    """Why the attempt ended: a crash's cause, `hang`, `finished` or `unknown`."""
    if crash := next((each for each in crashes if each.details["attempt"] == attempt), None):
        return {"attempt": attempt, "cause": crash.details["cause"], "ranks": crash.ranks}
    has_hung = any(stall.attempt == attempt and stall.resumed is None for stall in run.stalls)
    has_finished = {each.outcome for each in run.processes if each.attempt == attempt} == {Outcome.FINISHED}
    cause = "hang" if has_hung else Outcome.FINISHED if has_finished else Outcome.UNKNOWN
    return {"attempt": attempt, "cause": cause, "ranks": []}
