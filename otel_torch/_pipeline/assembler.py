"""Gathers finished records by trace, and says when they are ready. Only the pipeline thread runs it."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic_ns

from otel_torch._export.ledger import Dropped
from otel_torch._faults import report_fault
from otel_torch._names import PAUSE_CAUSE, Cause, Kind
from otel_torch._pacing import Pacer
from otel_torch._pipeline.assembly import Assembly
from otel_torch._pipeline.release import Releaser
from otel_torch._tracing.records import Record, Trace
from otel_torch._tracing.stretch import stretch_above
from otel_torch._tracing.tracer import Tracer

# A finished span waits this long for the rest of its trace, so that most traces leave in one piece.
_PATIENCE_NS = 2_000_000_000
# Before the first step: how long a model's call may still turn out to be part of one.
_FIRST_STEP_PATIENCE_NS = 3_000_000_000
# How long any span waits for an update or a fetch to show where it belongs.
_UPDATE_PATIENCE_NS = 60_000_000_000
# How long spans wait for the ranks to meet, which gives them their run and their folder.
_MEETING_PATIENCE_NS = 30_000_000_000
# A loop holds the lock for microseconds, unless a signal handler has interrupted it.
_LOCK_PATIENCE_S = 0.1
# The most records that wait for any one reason, at about 300 bytes each.
_MAX_WAITING = 10_000
# A piece of work that fits between two of the pacer's rests.
_PIECE = 64
# Past the first we stop resting; past the second, new traces are dropped whole.
_BEHIND, _OVERWHELMED = 10_000, 100_000
_NO_ASSEMBLY = Assembly()


class Assembler:
    def __init__(
        self, tracer: Tracer, releaser: Releaser, pacer: Pacer, shed: Callable[[int, str], None]
    ) -> None:
        self._tracer = tracer
        self._releaser = releaser
        self._pacer = pacer
        self._shed = shed
        self._undecided: list[Record] = []
        self._active: dict[Trace, Assembly] = {}
        self._meet_by: int | None = monotonic_ns() + _MEETING_PATIENCE_NS
        self._shed_count = 0
        self.last_progress = monotonic_ns()

    def waiting(self) -> int:
        """How many finished spans have yet to be handed on. Any thread may ask."""
        gathered = sum(assembly.size() for assembly in list(self._active.values()))
        return len(self._tracer.finished) + len(self._undecided) + gathered

    def awaits_device(self, finished_before: int) -> bool:
        return any(r.end <= finished_before for a in self._active.values() for r in a.unresolved)

    def give_up(self, reason: str) -> None:
        for assembly in self._active.values():
            for record in assembly.unresolved:
                self._tracer.clock.give_up(record, reason)
            assembly.ready += assembly.unresolved
            assembly.unresolved = []

    def collect(self, flushing: bool) -> None:
        """Take in what has finished, and release what is ready: with `flushing`, all that can be."""
        finished = self._tracer.finished
        backlog = len(finished)
        self._pacer.hurry = flushing or backlog > _BEHIND
        self._tracer.clock.poll()
        for assembly in self._active.values():
            if assembly.unresolved:
                self._resolve_again(assembly)

        for left in range(backlog, 0, -_PIECE):
            records = finished[: min(left, _PIECE)]
            del finished[: len(records)]
            self._take(records, shedding=left > _OVERWHELMED)
            self._note_progress(records)
        # Second, because a step is closed only after its spans have been settled.
        now = monotonic_ns()
        undecided, self._undecided = self._undecided, []
        everything = flushing or len(undecided) > _MAX_WAITING
        for record in self._pacer.paced(undecided):
            if (everything or _is_overdue(record, now)) and not self._pin(record):
                break
        for start in range(0, len(undecided), _PIECE):
            self._take(undecided[start : start + _PIECE], shedding=False)
        if self._shed_count:
            self._shed(self._shed_count, Dropped.OVERLOADED)
            self._shed_count = 0

        if flushing or self._knows_its_run(now):
            self._release_ready(now, flushing)

    def _pin(self, record: Record) -> bool:
        if not self._tracer.lock.acquire(timeout=_LOCK_PATIENCE_S):
            return False
        try:
            self._tracer.locate(record, insist=True)
        finally:
            self._tracer.lock.release()
        return True

    def _take(self, records: list[Record], shedding: bool) -> None:
        current: Trace | None = None
        assembly = _NO_ASSEMBLY
        for record in records:
            # Its parent usually knows.
            known: Trace | None = record.trace or getattr(record.parent, "trace", None)
            trace = known or self._tracer.locate(record)
            if trace is None:
                self._undecided.append(record)
                continue
            record.trace = trace
            if trace is not current:
                current, assembly = trace, self._assembly_of(trace, record, shedding)
            if assembly.shed:
                self._shed_count += 1
                record.parent = None
                continue
            if record is trace.top:
                assembly.closed = True
            if record.start_mark is None or self._tracer.clock.resolve(record):
                assembly.ready.append(record)
            else:
                assembly.unresolved.append(record)
        self._pacer.breathe()

    def _assembly_of(self, trace: Trace, record: Record, shedding: bool) -> Assembly:
        assembly: Assembly | None = trace.assembly
        if assembly is None:
            assembly = trace.assembly = Assembly()
            if shedding and not trace.kept:
                assembly.shed = True
        if not assembly.since and not assembly.shed:
            assembly.since = record.end
            self._active[trace] = assembly
        return assembly

    def _note_progress(self, records: list[Record]) -> None:
        for record in reversed(records):
            if _is_progress(record):
                self.last_progress = max(self.last_progress, record.host_end if record.stream else record.end)
                return

    def _resolve_again(self, assembly: Assembly) -> None:
        unresolved, assembly.unresolved = assembly.unresolved, []
        for record in unresolved:
            (assembly.ready if self._tracer.clock.resolve(record) else assembly.unresolved).append(record)
        self._pacer.breathe()

    def _release_ready(self, now: int, flushing: bool) -> None:
        for trace, assembly in list(self._active.items()):
            if assembly.closed and assembly.unresolved:
                continue  # the device is nearly there, and the clock gives up on one that hangs
            due = assembly.closed or now - assembly.since > _PATIENCE_NS or len(assembly.ready) > _MAX_WAITING
            if flushing or due:
                self._release(trace, assembly, flushing)
                assembly.since = now
                if not (assembly.unresolved or assembly.held or assembly.folds):
                    assembly.since = 0
                    del self._active[trace]
                self._pacer.breathe()

    def _release(self, trace: Trace, assembly: Assembly, flushing: bool) -> None:
        count = len(assembly.ready)
        try:
            self._releaser.release(trace, assembly, flushing)
        except Exception:
            assembly.ready = []
            self._shed(count, Dropped.FAULT)
            report_fault("assembling a trace")

    def _knows_its_run(self, now: int) -> bool:
        if self._meet_by is None or not self._active:
            return True
        if self._tracer.identity.settled or now > self._meet_by or self.waiting() > _MAX_WAITING:
            self._meet_by = None
        return self._meet_by is None


def _is_progress(record: Record) -> bool:
    """Not what goes on while training is stuck: a housekeeping thread's spans, collections, stalls."""
    if record.site.kind in (Kind.USER, Kind.OP):
        return record.trace is None or record.trace.kind is not None
    return record.site.kind != Kind.STALL and record.site.attributes.get(PAUSE_CAUSE) != Cause.GC


def _is_overdue(record: Record, now: int) -> bool:
    """Whether to stop waiting for the loop to say where a record belongs."""
    stretch = stretch_above(record.parent)
    if stretch is None or now - record.end < _FIRST_STEP_PATIENCE_NS:
        return False
    loop, pending = stretch.loop, stretch.pending
    if pending is None or not loop.is_alive or now - record.end > _UPDATE_PATIENCE_NS:
        return True
    if not loop.tracer.steps.detecting:
        return pending.called
    if loop.stepped:
        return pending.trains and loop.passes.step is None
    return not pending.trains
