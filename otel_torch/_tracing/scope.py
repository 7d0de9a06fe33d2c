"""Makes a record the current span for a while.

This runs just after a kernel has emptied the caches, when each call into another compiled module costs
about a microsecond. So the usual span is made, begun and left with the code of this module alone.
"""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic_ns
from typing import Any, TypeVar

from opentelemetry.context import Context

from otel_torch import _names
from otel_torch._attributes import MAX_NAME, clean_text
from otel_torch._clocks.marks import Mark
from otel_torch._clocks.memory import PeakWatch, watch_peak
from otel_torch._faults import report_fault
from otel_torch._finished import Site
from otel_torch._tracing.context import SPAN_KEY, attach, detach, get_context, put_in, value_in
from otel_torch._tracing.placing import AUTOMATIC, Device, find_parent, mark_for
from otel_torch._tracing.records import Parent, Record
from otel_torch._tracing.tracer import Listener, Tracer, active, process, record_failure

_Block = TypeVar("_Block")

_MAX_SITES = 1024
_user_sites: dict[str, Site] = {}
_RECORDS_AT_ONCE = 64
_spare_records: list[Record] = []


class Scope:
    """The working part of a `LiveSpan`. It stands apart because a compiled class cannot be a `Span`.

    Compiled code calls `Scope.leave(span)`, since `span.leave()` would first look for an override in Python.
    """

    def __init__(self, tracer: Tracer, record: Record) -> None:
        self.hold(tracer, record)

    def hold(self, tracer: Tracer, record: Record) -> None:
        """For a subclass to call in place of `__init__`, which is slower when compiled."""
        self.tracer = tracer
        self.record = record
        self._token: Any = None
        self._in_profiler: Any = None
        self._listener: Listener | None = None

    def begin(self, context: Context, parent: Parent, start: int, mark: Mark | None) -> None:
        record = self.record
        # Only now, so that a child's id is always above its parent's.
        record.span_id = next(self.tracer.span_ids)
        record.parent = parent
        record.start = start
        record.start_mark = mark
        self.tracer.open.add(record)
        if process.profiler is not None:
            self._in_profiler = process.profiler(record.site.name)
        self.enter(context)

    def enter(self, context: Context) -> None:
        """Become the current span."""
        self._token = make_current(self, context)
        if process.listener is not None:
            # Kept, so that it hears of the end even if its hook is gone by then.
            self._listener = process.listener
            self._listener.entered(self)

    def leave(self) -> None:
        """Stop being the current span."""
        token, self._token = self._token, None
        if self._in_profiler is not None:
            self._in_profiler = self._in_profiler.__exit__(None, None, None)
        try:
            if token is not None:
                detach(token)
        except ValueError:
            pass  # entered in another context, as a generator that another thread closed
        if self._listener is not None:
            listener, self._listener = self._listener, None
            listener.left(self)


class OpenBlock(Scope):
    """The span of a `with` block, under whatever is current."""

    def __init__(self, tracer: Tracer, site: Site) -> None:
        self.hold(tracer, new_record(site))
        self.device: Device = AUTOMATIC
        self.memory = False
        self._peak: PeakWatch | None = None

    def open(self) -> bool:
        """False if it has been opened before."""
        if self._token is not None or self.record.finished:
            return False
        try:
            tracer, context = self.tracer, get_context()
            current = value_in(context, SPAN_KEY)
            parent = _begun_record(current) if isinstance(current, Scope) else None
            if parent is None:
                parent = find_parent(tracer, current)
            start, mark = monotonic_ns(), None
            if self.device != AUTOMATIC or tracer.cuda_only or tracer.clock.accelerator._initialized:
                mark = mark_for(tracer, self.device)
            Scope.begin(self, context, parent, start, mark)
            if self.memory and mark is not None and not mark.fallback:
                self._peak = watch_peak(mark.device)
        except Exception:
            report_fault("starting a span")
        return True

    def close(self, error: BaseException | None) -> None:
        tracer, record = self.tracer, self.record
        try:
            if error is not None and not record.finished:
                record_failure(record, error)
            if self._peak is not None:
                peak = self._peak.finish()
                if not record.finished:
                    record.attributes = {**(record.attributes or {}), _names.MEMORY_PEAK_BYTES: peak}
            if record.start_mark is None:
                tracer.finish_at(record, monotonic_ns(), None)
            else:
                tracer.finish(record)
            Scope.leave(self)
        except Exception:
            report_fault("ending a span")


def named_block(kind: Callable[[Tracer, Site], _Block], name: str) -> _Block | None:
    """A user's block, or None if tracing is off."""
    try:
        tracer = process.tracer or active()
        return None if tracer is None else kind(tracer, user_site(name))
    except Exception:
        report_fault("starting a span")
        return None


def user_site(name: str) -> Site:
    site = _user_sites.get(name)
    if site is None:
        if len(_user_sites) >= _MAX_SITES:
            _user_sites.clear()
        site = _user_sites[name] = Site(clean_text(str(name), MAX_NAME), _names.Kind.USER)
    return site


def new_record(site: Site) -> Record:
    """It has yet to begin. Making a record takes the code of three modules, so many are made at once."""
    try:
        record = _spare_records.pop()
    except IndexError:
        _spare_records.extend([Record(site, 0, None) for _ in range(_RECORDS_AT_ONCE)])
        return Record(site, 0, None)
    record.site = site
    return record


def make_current(span: object, context: Context) -> Any:
    """Attach a copy of `context` with this span in it. Returns the token for `detach`."""
    if len(context) > (value_in(context, SPAN_KEY) is not None):
        return attach(Context({**context, SPAN_KEY: span}))
    alone = Context()
    put_in(alone, SPAN_KEY, span)
    return attach(alone)


def _begun_record(span: Scope) -> Parent:
    return span.record if span.record.span_id else None
