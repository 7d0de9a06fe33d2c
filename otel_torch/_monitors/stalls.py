"""Reports a rank while it is stuck: spans leave only when they end, so a hung job would show nothing."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable
from math import inf
from operator import attrgetter
from time import monotonic_ns

from opentelemetry.trace import SpanKind

from otel_torch._cluster.placement import default_group, find_placement
from otel_torch._common import names
from otel_torch._common.attributes import MAX_COUNT, clean_text
from otel_torch._common.error_texts import TRACEBACK_FRAME
from otel_torch._common.faults import logger
from otel_torch._common.names import Kept, Kind
from otel_torch._common.spans import SpanTemplate, Value
from otel_torch._common.user_code import is_library
from otel_torch._monitors.frames import capture
from otel_torch._monitors.worker_stacks import lines_of, slowest_stack
from otel_torch._recording.device import device_clock
from otel_torch._recording.live_span import LiveSpan
from otel_torch._recording.loop import Loop
from otel_torch._recording.setup import SETUP_ROOT
from otel_torch._recording.tracer import process
from otel_torch._steps.loop_traces import LoopTraces
from otel_torch._steps.reader import LogReader

_STALL = SpanTemplate("stall", Kind.STALL)
# Spans that somebody waits for. A user's may well be a server's main loop.
_AWAITED = (Kind.PHASE, Kind.MODULE, Kind.COLLECTIVE, Kind.SETUP, Kind.PAUSE, Kind.RPC)
# Tempo cuts a value short at 2,048 bytes, which would lose the innermost frames.
_STACK_BYTES = 2000
_PACKAGE = __file__.rpartition("_monitors")[0]


class StallMonitor:
    """Only the watchdog's thread runs it."""

    def __init__(self, reader: LogReader, export_soon: Callable[[], None]) -> None:
        self._reader = reader
        self._export_soon = export_soon
        self._since = 0
        self._reports = 0

    def check(self) -> None:
        """Record a stall span at the timeout, and again each time that the wait has doubled."""
        reader = self._reader
        now, timeout = monotonic_ns(), reader.tracer.settings.stall_timeout * 1e9
        if now - reader.last_progress < timeout:
            return
        opened = sorted(filter(_is_running, reader.open_spans), key=attrgetter("start_ns"))
        awaited = [span for span in opened if span.template.kind in _AWAITED]
        since = max(reader.last_progress, awaited[-1].start_ns if awaited else 0, process.busy_since)
        if since != self._since:
            self._since, self._reports = since, 0
        if now - since < timeout * 2**self._reports:
            return
        loop = self._stuck_loop()
        # Outside a step, a caller may well wait for hours, as for the trainers that it has started.
        if loop is not None or any(span.template.span_kind is not SpanKind.CLIENT for span in awaited):
            self._report(loop, opened, awaited[-1] if awaited else None, now)

    def _stuck_loop(self) -> LoopTraces | None:
        if process.between_cells:
            return None
        # Peers may be waiting for a rank wherever it is.
        has_peers = default_group() is not None and find_placement().world_size > 1
        for traces in list(self._reader.loops.values()):
            loop, detector = traces.loop, traces.detector
            if loop.is_over or (loop.is_handler and not detector.is_training):
                continue
            if loop.phases or loop.marked or detector.is_mid_training or (has_peers and detector.has_stepped):
                return traces
        return None

    def _report(
        self, loop: LoopTraces | None, opened: list[LiveSpan], parent: LiveSpan | None, now: int
    ) -> None:
        reader = self._reader
        stall = LiveSpan(_STALL, self._since)
        stall.attributes = describe_whereabouts(reader, loop.loop if loop else None)
        stall.end_ns = now
        with reader.locked() as has_lock:
            if not has_lock:
                return
            if parent is None and loop is not None:
                parent = loop.loop.marked or loop.guess()
            if parent is not None:
                reader.pin(parent)
                parent.exposed = True
            stall.parent = parent if parent is not None and parent.trace is not None else None
            reader.keep(stall, Kept.STALLED)
        self._export_soon()
        self._reports += 1
        if self._reports == 1:
            source = reader.tracer.identity.known_source
            logger.warning(
                "otel-torch: rank %d has made no progress for %.0f s, in %s, at:\n%s",
                find_placement().rank if source is None else source.rank,
                (now - self._since) / 1e9,
                " > ".join(span.template.name for span in opened[-MAX_COUNT:]) or "no span",
                "".join(_frames(loop.loop if loop else None)[-3:]).rstrip(),
            )


def describe_whereabouts(reader: LogReader, loop: Loop | None) -> dict[str, Value]:
    """The attributes that a stall would have now."""
    opened = sorted(filter(_is_running, reader.open_spans), key=attrgetter("start_ns"))
    return {
        names.STALL_OPEN_SPANS: tuple(span.template.name for span in opened)[-MAX_COUNT:],
        names.STACKTRACE: _stack_text(_frames(loop)),
        **reader.tracer.collectives.stall_attributes(device_clock),
        **describe_epoch(reader, loop),
    }


def describe_epoch(reader: LogReader, loop: Loop | None) -> dict[str, Value]:
    traces = None if loop is None else reader.loops.get(loop)
    if traces is None or (epoch := traces.epochs.training) is None:
        return {}
    facts: dict[str, Value] = {
        names.STALL_LOADER_BATCHES: epoch.batches,
        names.STALL_LOADER_PREVIOUS: traces.epochs.previous_batches,
    }
    # A host that ran ahead of a hung device may have emptied its loader since.
    if epoch.end and epoch.last_fetch_ns < (reader.tracer.collectives.waiting_since() or inf):
        facts[names.STALL_LOADER_END] = epoch.end
    return facts


def _is_running(span: LiveSpan) -> bool:
    is_container = span.template.kind == Kind.RANK or span.template is SETUP_ROOT
    return not (span.end_ns or span.discarded or is_container)


def _frames(loop: Loop | None) -> list[str]:
    """A wait for a loader's worker goes on into the worker's own frames."""
    lines = lines_of(capture(loop.thread_id if loop else threading.main_thread().ident or 0))
    lines += slowest_stack(worker.pid for worker in (loop.awaited_workers if loop else ()))
    stack = [traceback.FrameSummary(*line) for line in lines]
    return traceback.format_list([entry for entry in stack if not entry.filename.startswith(_PACKAGE)])


def _stack_text(frames: list[str]) -> str:
    """If it is too long, frames of installed libraries go first, but never the innermost."""
    frames = list(frames)
    while len(frames) > 1 and sum(map(len, frames)) > _STACK_BYTES:
        files = (frame.partition('"')[2].partition('"')[0] for frame in frames[:-1])
        del frames[next((index for index, file in enumerate(files) if is_library(file)), 0)]
    return clean_text("".join(frames))


def shortened_traceback(text: str) -> str:
    """The frames of the exception that was raised last, as a stall's stack has them."""
    last = text.rpartition("Traceback (most recent call last):\n")[2]
    frames = TRACEBACK_FRAME.findall(last)
    return _stack_text([frame for frame in frames if not frame.startswith(f'  File "{_PACKAGE}')])
