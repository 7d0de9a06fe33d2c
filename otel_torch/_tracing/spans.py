"""`span()`: a block that is the current span while it runs."""

from __future__ import annotations

import re
from asyncio import _get_running_loop
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from time import monotonic_ns
from types import MappingProxyType, TracebackType
from typing import Any, TypeAlias

from opentelemetry.trace import INVALID_SPAN, Span

from otel_torch import _compiling, _names
from otel_torch._attributes import MAX_NAME, clean_attributes, clean_text
from otel_torch._caching import cached
from otel_torch._clocks.marks import Mark
from otel_torch._clocks.memory import PeakWatch, watch_peak
from otel_torch._compiling import never_compile
from otel_torch._faults import report_fault, warn_once
from otel_torch._finished import Attributes, Site
from otel_torch._tracing.context import SPAN_KEY, get_context
from otel_torch._tracing.live import LiveSpan
from otel_torch._tracing.records import Parent, Record
from otel_torch._tracing.scope import Scope
from otel_torch._tracing.stretch import parent_from
from otel_torch._tracing.tracer import Tracer, process, record_failure, this_thread

# A CUDA device's index, or one of the three below.
Device: TypeAlias = int
AUTOMATIC, HOST, CURRENT_CUDA = -1, -2, -3

_CUDA = re.compile(r"cuda(?::(\d+))?")
_NO_SPAN = nullcontext(INVALID_SPAN)


class Block(LiveSpan):
    """A span that is current from `__enter__` to `__exit__`."""

    device: Device = AUTOMATIC
    memory = False
    # The attributes that it was made with.
    given: Attributes = MappingProxyType({})
    _peak: PeakWatch | None = None
    _again: list[Block] | None = None

    def __init__(self, tracer: Tracer, site: Site) -> None:
        Scope.__init__(self, tracer, Record(site, tracer.next_span_id(), None))

    @never_compile
    def __enter__(self) -> Span:
        try:
            if self._token is not None or self.record.finished:
                return self._enter_again()
            context = get_context()
            current = context.get(SPAN_KEY)
            parent = current.record if type(current) is Block else find_parent(self.tracer, current)
            self.begin(context, parent, monotonic_ns(), mark_for(self.tracer, self.device))
            if self.memory and (mark := self.record.start_mark) and not mark.fallback:
                self._peak = watch_peak(mark.device)
        except Exception:
            report_fault("starting a span")
        return self

    @never_compile
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if self._again:
                current: Any = get_context().get(SPAN_KEY)
                again = self._again.pop(self._again.index(current) if current in self._again else -1)
                again.__exit__(kind, error, traceback)
                return
            if error is not None and not self.record.finished:
                record_failure(self.record, error)
            if self._peak is not None:
                self.set_attribute(_names.MEMORY_PEAK_BYTES, self._peak.finish())
            self.tracer.finish(self.record)
            self.leave()
        except Exception:
            report_fault("ending a span")

    def close(self, error: BaseException | None) -> None:
        self.__exit__(None, error, None)

    def _enter_again(self) -> Span:
        """The object was kept and is used once more, or inside itself. Each use is a span of its own."""
        again = Block(process.tracer or self.tracer, self.record.site)
        again.device, again.memory = self.device, self.memory
        again.record.attributes = {**self.given}
        self._again = self._again if self._again is not None else []
        self._again.append(again)
        return again.__enter__()


class HostSpan(Block):
    """A current span on the host's clock, under a parent of the hook's choosing."""

    # False where an exception is how torch goes on, and no failure.
    can_fail = True
    on_exit: Callable[[Record], None] | None = None

    def __init__(self, tracer: Tracer, site: Site, parent: Parent) -> None:
        super().__init__(tracer, site)
        self.record.parent = parent

    @never_compile
    def __enter__(self) -> Span:
        try:
            self.begin(get_context(), self.record.parent, monotonic_ns(), None)
        except Exception:
            report_fault("starting a span")
        return self

    @never_compile
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        super().__exit__(kind, error if self.can_fail else None, traceback)
        try:
            if self.on_exit is not None:
                self.on_exit(self.record)
        except Exception:
            report_fault("ending a span")


def find_parent(tracer: Tracer, current: Any) -> Parent:
    """The parent of a span that starts while `current` is the current one."""
    parent = None if current is None else parent_from(current)
    if parent is None:
        if tracer.backward is not None and in_backward():
            return tracer.backward
        tracer.identity.notice()
    return parent


def in_backward() -> bool:
    import torch

    return bool(torch._C._current_graph_task_id() != -1)


def mark_for(tracer: Tracer | None, device: Device) -> Mark | None:
    mark = process.clock.mark if tracer is None else tracer.mark
    if device == AUTOMATIC:
        if this_thread.uses_device or (tracer and tracer.backward and in_backward()):
            # A coroutine's span would take in whatever the others queue meanwhile.
            return mark() if _get_running_loop() is None or process.in_notebook else None
        return None
    if device == CURRENT_CUDA:
        return mark() or mark(0)
    return None if device == HOST else mark(device)


@cached
def parse_device(device: object) -> Device:
    """Takes text, an index or a `torch.device`."""
    if device is None:
        return AUTOMATIC
    if isinstance(device, int):
        return HOST if device < 0 else device
    if match := _CUDA.fullmatch(str(device)):
        return int(match[1]) if match[1] else CURRENT_CUDA
    if str(device).partition(":")[0] != "cpu":
        warn_once("device accepts 'cpu', 'cuda' or 'cuda:N'; spans for %r have the host's times", str(device))
    return HOST


@cached
def user_site(name: str) -> Site:
    return Site(clean_text(str(name), MAX_NAME), _names.Kind.USER)


@never_compile
def user_block(
    name: str, attributes: Mapping[str, Any] | None, device: object, memory: bool
) -> AbstractContextManager[Span]:
    try:
        tracer = process.tracer or (process.wake and process.wake())
        if not tracer:
            return _NO_SPAN
        block = Block(tracer, user_site(name))
        if attributes:
            block.given = clean_attributes(attributes)
            block.record.attributes = {**block.given}
        if device is not None:
            block.device = parse_device(device)
        if memory:
            block.memory = True
        return block
    except Exception:
        report_fault("starting a span")
        return _NO_SPAN


@_compiling.transparent
def span(
    name: str, attributes: Mapping[str, Any] | None = None, *, device: object = None, memory: bool = False
) -> AbstractContextManager[Span]:
    """Trace a block. It yields an OpenTelemetry span, which is the current span inside.

    `device` is "cpu" for the host's clock or "cuda:1" for that device's; by default, the device in use.
    `memory` records the highest device allocation inside the block.
    """
    if _compiling.is_dynamo_compiling():
        return _compiling.null_context(INVALID_SPAN)
    return user_block(name, attributes, device, memory)
