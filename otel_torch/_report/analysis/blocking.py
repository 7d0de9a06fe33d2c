"""Works out when a rank did nothing but wait for a collective. A span only says when the call was in flight.

All times here are positions on a timeline's axis. `marks` are the moments at which the rank is known to have
been active: a span began or ended, or a collective was launched.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from otel_torch._report.arrays import group_ids, group_max, innermost
from otel_torch._report.model import JITTER
from otel_torch._report.spans import Array


@dataclass
class Phases:
    start: Array
    end: Array
    is_forward: Array
    is_backward: Array

    def at(self, times: Array) -> Array:
        return innermost(self.start, self.end, times)


@dataclass
class Launches:
    """Columns with a row for each collective's span."""

    call_row: Array  # in `Run.calls`
    owner: Array  # which rank step
    start: Array
    end: Array
    outlasts_step: Array
    transfer: Array
    timed: Array
    name: Array
    group: Array
    is_all_reduce: Array
    is_send: Array
    has_peer: Array
    on_own_stream: Array  # the stream that computes; neither this nor the next without device times
    on_side_stream: Array
    slack: Array  # how soon after its end compute must go on, to have been waiting for it


class Waits(NamedTuple):
    """A wait of no length only says that the rank could not have gone on without the call."""

    launch: Array
    start: Array
    end: Array
    depends: Array  # whether the rank goes on because of the call
    until_done: Array  # whether that takes the transfer too, or only the other ranks' arrival


def trim(calls: Launches, phases: Phases) -> None:
    """Takes off the slivers by which a call seems to overlap what came before and after it."""
    slack = np.minimum(JITTER, (calls.end - calls.start) / 4)
    closings = np.append(-np.inf, np.sort(phases.end))
    calls.start = np.maximum(
        calls.start, closings[np.searchsorted(closings, calls.start + slack, "right") - 1]
    )
    openings = np.append(np.sort(np.append(phases.start, calls.start)), np.inf)
    calls.end = np.minimum(calls.end, openings[np.searchsorted(openings, calls.end - slack)])


def find_waits(calls: Launches, phases: Phases, marks: Array) -> tuple[Waits, Array, Array]:
    """Also gives the calls that ran beside compute on the device, and those whose wait cannot be seen."""
    phase = phases.at(calls.start)
    beside = calls.on_side_stream & ~calls.has_peer & (phase >= 0)
    # Tensor parallelism reduces in both directions, and waits at once.
    group = group_ids(calls.owner, calls.group)
    reduces_in_forward = group_max(group, calls.is_all_reduce & np.append(phases.is_forward, False)[phase])[
        group
    ]
    buckets = calls.is_all_reduce & np.append(phases.is_backward, False)[phase]
    buckets &= ~(beside | calls.on_own_stream | reduces_in_forward)
    rest = ~beside & ~buckets
    found = (
        *_quiet_stretches(calls, np.flatnonzero(rest & calls.timed), phase, phases, marks),
        *_after_last_bucket(calls, np.flatnonzero(buckets), phase, phases, marks),
        *_leads_given_up(calls, np.flatnonzero(beside), phases, marks),
    )
    return Waits(*map(np.concatenate, zip(*found, strict=True))), beside, rest & ~calls.timed


def _quiet_stretches(calls: Launches, some: Array, phase: Array, phases: Phases, marks: Array) -> list[Waits]:
    """A call that blocks has one quiet stretch. One that does not is waited for in its last, if at all."""
    start, end = calls.start[some], calls.end[some]
    first_end, last_start = np.minimum(end, _next(marks, start)), np.maximum(start, _previous(marks, end))
    ends_in = phases.at(last_start)
    # It merely finished during later work.
    hidden = (
        (ends_in >= 0) & (ends_in != phase[some]) & (calls.has_peer[some] | ~_resumes(calls, some, marks))
    )
    hidden |= calls.outlasts_step[some]
    at_once = hidden | (first_end - start > end - last_start)
    waited = _waits(some, np.where(at_once, start, last_start), np.where(at_once, first_end, end), ~at_once)
    needed = at_once & ~calls.outlasts_step[some] & ~calls.is_send[some]
    return [waited, _needed_next(calls, some[needed], marks)]


def _after_last_bucket(
    calls: Launches, some: Array, phase: Array, phases: Phases, marks: Array
) -> list[Waits]:
    """Gradient buckets travel while backward computes. It waits only once it has launched the last."""
    backward_end = phases.end[phase[some]]
    launched = group_max(phase[some], calls.start[some])[phase[some]]
    done = np.where(calls.timed[some], calls.end[some], backward_end)
    late = done > backward_end
    quiet = np.maximum(backward_end, _previous(marks, done))
    return [
        _waits(some, launched, np.clip(done, launched, backward_end), ~late),
        _waits(some[late], quiet[late], done[late], ~calls.outlasts_step[some[late]]),
    ]


def _leads_given_up(calls: Launches, some: Array, phases: Phases, marks: Array) -> list[Waits]:
    """Like calls on a stream of their own, where nothing shows whether compute went on meanwhile.

    A call outlasts its transfer by the rank's lead over the last to arrive. A rank can keep a lead through
    many calls without ever blocking, so only the lead that it loses counts as waiting.
    """
    if not len(some):
        return []
    series = group_ids(calls.owner[some], calls.group[some], calls.name[some])
    order = np.lexsort((calls.start[some], series))
    some, series = some[order], series[order]
    start, end, transfer = calls.start[some], calls.end[some], calls.transfer[some]
    met = np.where(transfer > 0, np.maximum(end - transfer, start), start)
    lead, is_last = met - start, np.append(series[1:] != series[:-1], True)
    lost = lead - np.where(is_last, 0, np.append(lead[1:], 0))
    # The last call held compute up only if something began or ended with it. If not, a later call shows
    # the lead.
    exposed = is_last & ~calls.outlasts_step[some] & (_resumes(calls, some, marks) | (phases.at(end) < 0))
    hidden = is_last & ~exposed
    has_successor = start < group_max(calls.owner, calls.start)[calls.owner[some]]
    gave_up = (lost > 0) & ~(hidden & (has_successor | calls.outlasts_step[some]))
    return [
        _waits(some[gave_up], (met - lost)[gave_up], met[gave_up], True, until_done=False),
        _waits(some[exposed], met[exposed], end[exposed], True),
        _needed_next(calls, some[hidden & ~calls.outlasts_step[some]], marks),
    ]


def _needed_next(calls: Launches, some: Array, marks: Array) -> Waits:
    """A call that nobody was seen to wait for is taken to be needed by whatever came next."""
    following = marks[np.searchsorted(marks, calls.end[some])]
    return _waits(some, following, following, True)


def _resumes(calls: Launches, some: Array, marks: Array) -> Array:
    return np.asarray(marks[np.searchsorted(marks, calls.end[some])] <= calls.end[some] + calls.slack[some])


def _next(marks: Array, times: Array) -> Array:
    return np.asarray(marks[np.minimum(np.searchsorted(marks, times, "right"), len(marks) - 1)])


def _previous(marks: Array, times: Array) -> Array:
    return np.asarray(marks[np.maximum(np.searchsorted(marks, times) - 1, 0)])


def _waits(some: Array, start: Array, end: Array, depends: Array | bool, until_done: bool = True) -> Waits:
    return Waits(some, start, end, np.broadcast_to(depends, len(some)), np.full(len(some), until_done))
