"""Gathers what is known of each rank of a job that has stopped, and builds the graph of their waits."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from otel_torch._common import names, pending_calls
from otel_torch._common.names import Kind, Outcome, Phase
from otel_torch._common.pending_calls import Group, PendingCall
from otel_torch._report.analysis.processes import timed_out
from otel_torch._report.analysis.stacks import code_in
from otel_torch._report.analysis.stalls import stuck_phase
from otel_torch._report.analysis.wait_graph import Position, WaitGraph
from otel_torch._report.model import MS, OTHER, Process, Run, Stall
from otel_torch._report.spans import Array, Span

# A span starts a little before torch records the call, and a device's clock is only mapped to the host's.
_AFTER_DUMP = 1000 * MS
# A heartbeat reaches a network file system every two seconds.
_SILENCE = 3000 * MS


@dataclass(eq=False)
class Standstill:
    run: Run
    attempt: int
    # All by rank. A rank may be in any of them, or in none.
    stalls: dict[int, Stall]
    dumps: dict[int, Span]
    processes: dict[int, Process]
    frozen: set[int]
    groups: dict[str, Group]
    graph: WaitGraph

    def span(self, rank: int) -> Span | None:
        """The one that tells best where the rank's host is."""
        if rank in self.stalls:
            return self.stalls[rank].span
        return self.processes[rank].span if rank in self.processes else self.dumps.get(rank)

    def call(self, rank: int) -> PendingCall | None:
        return self.graph.positions[rank].current if rank in self.graph.waiting else None

    def stack(self, rank: int) -> str:
        spans = (self.span(rank), self.dumps.get(rank))
        return next(filter(None, (span.text(names.STACKTRACE) for span in spans if span)), "")

    def code(self, rank: int) -> list[dict[str, Any]]:
        """The line that launched the call that it is in, and then where its host is."""
        code, call = code_in(self.stack(rank)), self.call(rank)
        if call is None or not call.file:
            return code
        launch = {"file": call.file, "line": call.line, "function": call.function}
        return [launch, *(frame for frame in code if frame != launch)]

    def step(self, rank: int) -> int | None:
        if (call := self.call(rank)) and call.step is not None:
            return call.step
        span = self.span(rank)
        return None if span is None or _is_between_epochs(span) else span.step

    def phase(self, rank: int) -> str:
        """For a rank that waits, the one in which it made the call."""
        call = self.call(rank)
        if call and call.after and self.graph.positions[rank].runs_ahead:
            return call.phase or OTHER
        if rank in self.stalls:
            return stuck_phase(self.stalls[rank].span, besides=call.op if call else "")
        return (rank in self.processes and self.processes[rank].span.text(names.PROCESS_PHASE)) or OTHER

    def finished_steps(self, rank: int) -> Array:
        """The rank spans of those that were exported, in order."""
        run, part = self.run, self.run.rank_steps
        own = (part.rank == rank) & (run.steps.attempt[part.step] == self.attempt)
        rows: Array = part.span[own & run.steps.exported[part.step]]
        step = self.step(rank)
        return rows if step is None else rows[run.spans.step[rows] < step]

    def last_step(self, rank: int) -> int | None:
        """For a rank between steps. None if sampling may have passed over a later one."""
        rows = self.finished_steps(rank)
        is_known = len(rows) and self.run.attempts[self.attempt].sample_every == 1
        return int(self.run.spans.step[rows[-1]]) if is_known else None

    def outcome(self, rank: int) -> str | None:
        return self.processes[rank].outcome if rank in self.processes else None


def find_standstill(run: Run, attempt: int) -> Standstill | None:
    """None if no rank is stalled or frozen, and no dump shows a call unfinished."""
    stalls = {s.span.rank: s for s in run.stalls if s.attempt == attempt and s.resumed is None}
    processes = {process.span.rank: process for process in run.processes if process.attempt == attempt}
    dumps = _current_dumps(run, attempt, processes)
    frozen = _frozen(processes, stalls)
    if not (stalls or dumps or frozen):
        return None
    positions, groups = _gather_positions(run, stalls, dumps, processes)
    world_size = max(run.attempts[attempt].world_size, max(positions, default=0) + 1)
    members = {name: pending_calls.unpack_ranks(group.ranks, world_size) for name, group in groups.items()}

    @functools.cache
    def seen_in(group: str) -> set[int]:
        rows = run.calls.span[run.attempt_of(run.calls.span) == attempt]
        named = run.spans.attribute(names.COLLECTIVE_GROUP, rows)
        rows = rows[named.map(lambda name: str(name) == group, not group)]
        seen = set(np.unique(run.spans.rank[rows]).tolist())
        return seen | {rank for rank, position in positions.items() if _has_used(position, group)}

    graph = WaitGraph(positions, world_size, {name: each for name, each in members.items() if each}, seen_in)
    job = Standstill(run, attempt, stalls, dumps, processes, frozen, groups, graph)
    return job if stalls or frozen or graph.waiting else None


def _gather_positions(
    run: Run, stalls: dict[int, Stall], dumps: dict[int, Span], processes: dict[int, Process]
) -> tuple[dict[int, Position], dict[str, Group]]:
    on_device = len(run.spans.rows_with(names.DEVICE_STREAM)) > 0
    positions, dumped, groups = {}, {}, dict[str, Group]()
    for rank, span in [*dumps.items(), *((rank, stall.span) for rank, stall in stalls.items())]:
        runs_ahead = span.attributes.get(names.DUMP_RUNS_AHEAD, on_device) is True
        stall = None if span.kind == Kind.DUMP else stalls[rank]
        position, own_groups = _position(span, runs_ahead, stall)
        if stall is None:
            dumped[rank] = position
        # Ours knows the steps. A dump knows more if CUDA did not answer us, or we saw none of the calls.
        if rank not in positions or (position.pending and not any(call.unsure for call in position.pending)):
            positions[rank] = position
        groups |= {name: group for name, group in own_groups.items() if group.ranks or name not in groups}
    for rank, process in processes.items():
        if rank in positions and timed_out(process) and not positions[rank].awaited:
            # It waited, though in a call that we did not see.
            positions[rank] = Position(rank, [PendingCall("")], None, runs_ahead=False)
    knows_starts = any(position.has_started for position in dumped.values())
    return _with_starts(positions, dumped) if knows_starts else positions, groups


def _with_starts(positions: dict[int, Position], dumped: dict[int, Position]) -> dict[int, Position]:
    """Our stalls do not say whether a kernel began. Assume that it did, unless the rank's dump denies it."""

    def started(own: Position) -> Position:
        if (dump := dumped.get(own.rank)) and (dump is own or not dump.has_started):
            return own
        return replace(own, pending=[call._replace(started=call is own.current) for call in own.pending])

    return {rank: started(position) for rank, position in positions.items()}


def _is_between_epochs(span: Span) -> bool:
    """A status file takes the fetch that ends an epoch for the start of a step."""
    return span.text(names.PROCESS_AFTER_PHASE) == Phase.DATA and bool(span.text(names.STALL_LOADER_END))


def _frozen(processes: dict[int, Process], stalls: dict[int, Stall]) -> set[int]:
    """Those that are frozen now, and those that were while their peers stood still."""
    latest = max((stall.span.end for stall in stalls.values()), default=0)

    def was_frozen(process: Process) -> bool:
        # A process that SIGSTOP froze leaves no stacks, but its launcher found it alive and silent.
        is_silent = process.was_stopped and process.span.end < latest - _SILENCE
        return is_silent or (bool(stalls) and process.span.attributes.get(names.PROCESS_WAS_FROZEN) is True)

    return {rank for rank, each in processes.items() if each.outcome == Outcome.FROZEN or was_frozen(each)}


def _has_used(position: Position, group: str) -> bool:
    return group in (position.launched or ()) or any(call.group == group for call in position.pending)


def _current_dumps(run: Run, attempt: int, processes: dict[int, Process]) -> dict[int, Span]:
    """None count if the job went on after they were written."""
    spans, rows = run.spans, run.spans.rows_of(Kind.DUMP)
    if not len(rows := rows[run.attempt_of(rows) == attempt]):
        return {}
    later = spans.rows_of(Kind.RANK, Kind.COLLECTIVE)
    later = later[(run.attempt_of(later) == attempt) & ~spans.failed[later]]
    went_on = (spans.start[later] > spans.end[rows].max() + _AFTER_DUMP).any()
    has_finished = processes and all(process.outcome == Outcome.FINISHED for process in processes.values())
    return {} if went_on or has_finished else {span.rank: span for span in spans.get(rows)}


def _position(span: Span, runs_ahead: bool, stall: Stall | None) -> tuple[Position, dict[str, Group]]:
    if listed := pending_calls.decode(span.attributes):
        calls, groups = listed
        launched = {name: group.launched for name, group in groups.items() if group.launched is not None}
        return Position(span.rank, calls, launched, runs_ahead), groups
    # Earlier releases name one call, and a backend may have cut the lists short.
    sequence = span.number(names.STALL_COLLECTIVE_SEQUENCE)
    op, group = span.text(names.STALL_COLLECTIVE_OP), span.text(names.STALL_COLLECTIVE_GROUP)
    call = PendingCall(op, group, sequence, unsure=runs_ahead and sequence is None)
    if stall and not runs_ahead:
        call = call._replace(step=span.step, phase=stall.phase)
    return Position(span.rank, [call] if stall and stall.is_waiting else [], None, runs_ahead), {}
