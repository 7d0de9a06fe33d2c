"""Reports a rank while it is stuck: spans leave only when they end, so a hung job would show nothing."""

from __future__ import annotations

import sys
import threading
import traceback
from operator import attrgetter
from time import monotonic_ns

from opentelemetry.trace import SpanKind

from otel_torch import _names
from otel_torch._attributes import MAX_COUNT, clean_text
from otel_torch._cluster.placement import default_group
from otel_torch._faults import logger
from otel_torch._finished import Site, Value
from otel_torch._names import Fallback, Kept, Kind
from otel_torch._tracing.loop import Loop
from otel_torch._tracing.records import Record
from otel_torch._tracing.tracer import Tracer, process

_STALL = Site("stall", Kind.STALL)
# Spans that somebody waits for. A user's may well be a server's main loop.
_AWAITED = (Kind.PHASE, Kind.MODULE, Kind.COLLECTIVE, Kind.SETUP, Kind.PAUSE, Kind.RPC)
# Tempo cuts a value short at 2,048 bytes, which would lose the innermost frames.
_STACK_BYTES = 2000
_PACKAGE = __file__.rpartition("_pipeline")[0]


class StallWatch:
    """Only the pipeline thread runs it."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._since = 0
        self._reports = 0

    def check(self, last_finish: int) -> bool:
        """Record a stall span at the timeout, and again each time that the wait has doubled."""
        now, timeout = monotonic_ns(), self._tracer.settings.stall_timeout * 1e9
        if now - last_finish < timeout:
            return False
        opened = sorted(self._tracer.open.copy(), key=attrgetter("start"))
        awaited = [record for record in opened if record.site.kind in _AWAITED]
        since = max(last_finish, awaited[-1].start if awaited else 0, process.busy_since)
        if since != self._since:
            self._since, self._reports = since, 0
        if now - since < timeout * 2**self._reports:
            return False
        loop = self._stuck_loop()
        # Outside a step, a caller may well wait for hours, as for the trainers that it has started.
        if loop is None and all(record.site.span_kind is SpanKind.CLIENT for record in awaited):
            return False
        self._report(loop, opened, awaited[-1] if awaited else None, now)
        self._reports += 1
        return True

    def _stuck_loop(self) -> Loop | None:
        if process.between_cells:
            return None
        loops = [loop for loop in self._tracer.loops if loop.is_alive]
        # Peers may be waiting for a rank wherever it is.
        has_peers = default_group() is not None and self._tracer.identity.source().world_size > 1
        return next((loop for loop in loops if loop.under_way or (has_peers and loop.stepped)), None)

    def _report(self, loop: Loop | None, opened: list[Record], parent: Record | None, now: int) -> None:
        tracer = self._tracer
        if parent is None and loop is not None:
            with tracer.lock:
                trace = loop.guess() or loop.passes.open
            parent = trace.top if trace else None
        names = tuple(record.site.name for record in opened if record.site.kind != Kind.RANK)[-MAX_COUNT:]
        frames = _frames(loop.thread if loop else threading.main_thread())

        stall = tracer.begin(_STALL, parent, (self._since, None))
        stall.attributes = {
            _names.STALL_OPEN_SPANS: names,
            _names.STACKTRACE: _stack_text(frames),
            **_last_collective(tracer.last_collective),
        }
        trace = tracer.locate(stall, insist=True)
        assert trace is not None
        trace.kept = trace.kept or Kept.STALLED
        tracer.finish(stall, (now, None))
        if not self._reports:
            logger.warning(
                "otel-torch: rank %d has made no progress for %.0f s, in %s, at:\n%s",
                tracer.identity.source().rank,
                (now - self._since) / 1e9,
                " > ".join(names) or "no span",
                "".join(frames[-3:]).rstrip(),
            )


def _frames(thread: threading.Thread) -> list[str]:
    frame = sys._current_frames().get(thread.ident or 0)
    stack = traceback.extract_stack(frame) if frame else []
    return traceback.format_list([entry for entry in stack if not entry.filename.startswith(_PACKAGE)])


def _stack_text(frames: list[str]) -> str:
    """If it is too long, frames of installed libraries go first, but never the innermost."""
    frames = list(frames)
    while len(frames) > 1 and sum(map(len, frames)) > _STACK_BYTES:
        del frames[next((i for i, frame in enumerate(frames[:-1]) if "-packages/" in frame), 0)]
    return clean_text("".join(frames))


def _last_collective(record: Record | None) -> dict[str, Value]:
    if record is None:
        return {}
    known = {**record.site.attributes, **(record.attributes or {})}
    renamed = {
        _names.COLLECTIVE_OP: _names.STALL_COLLECTIVE_OP,
        _names.COLLECTIVE_GROUP: _names.STALL_COLLECTIVE_GROUP,
        _names.COLLECTIVE_SEQUENCE: _names.STALL_COLLECTIVE_SEQUENCE,
    }
    on_hung_device = record.end_mark is not None or known.get(_names.CLOCK_FALLBACK) == Fallback.STALLED
    return {
        **{new: known[old] for old, new in renamed.items() if old in known},
        _names.STALL_COLLECTIVE_PENDING: not record.finished or on_hung_device,
    }
