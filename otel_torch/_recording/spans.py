"""`span()`: a span that is current for the length of a `with` block."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from time import monotonic_ns
from types import MappingProxyType, TracebackType
from typing import Any

from opentelemetry.context import Context
from opentelemetry.trace import INVALID_SPAN, Span

from otel_torch._clocks.memory import PeakWatch, watch_peak
from otel_torch._common import compiling, names
from otel_torch._common.attributes import MAX_NAME, clean_attributes, clean_text
from otel_torch._common.caching import cached
from otel_torch._common.compiling import never_compile
from otel_torch._common.faults import report_fault
from otel_torch._common.interrupts import reraise_interrupt
from otel_torch._common.spans import Attributes, SpanTemplate
from otel_torch._recording.context import SPAN_KEY, attach, current_span, detach, get_context
from otel_torch._recording.device import AUTOMATIC, Device, device_clock, parse_device
from otel_torch._recording.otel_span import OtelSpan
from otel_torch._recording.starting import log_span
from otel_torch._recording.tracer import active, mark_for, process

_NO_SPAN = nullcontext(INVALID_SPAN)


class Block(OtelSpan):
    """A span that begins at `__enter__`, and is the current span until `__exit__`."""

    device: Device = AUTOMATIC
    memory = False
    # False where an exception is how torch goes on, and no failure.
    can_fail = True
    # The attributes that it was made with.
    given: Attributes = MappingProxyType({})
    _token: Any = None
    _peak: PeakWatch | None = None
    # The spans of its later uses that are still open.
    _reuses: list[Block] | None = None

    @never_compile
    def __enter__(self) -> Span:
        if self.start_ns:
            return self._enter_again()
        context = get_context()
        try:
            try:
                tracer = self.tracer
                self.start_ns = monotonic_ns()
                if self.device != AUTOMATIC or tracer.cuda_only or device_clock.accelerator._initialized:
                    self._start_on_device()
                self.log(context.get(SPAN_KEY))
                self._token = attach(Context({**context, SPAN_KEY: self}))
                for listener in process.on_enter:
                    listener(self)
            except Exception:
                report_fault("starting a span")
            return self
        except BaseException as interrupt:
            # `with` does not call `__exit__` when `__enter__` raises.
            self.__exit__(None, interrupt, None)
            attach(context)
            raise

    @never_compile
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._reuses:
            self._reuse_that_ends(self._reuses).__exit__(kind, error, traceback)
            return
        try:
            try:
                if error is not None and self.can_fail:
                    self.fail(error)
                if self._peak is not None:
                    self.annotate(names.MEMORY_PEAK_BYTES, self._peak.finish())
            finally:
                self.finish()
                self.leave()
        except Exception:
            report_fault("ending a span")

    def log(self, current: object) -> None:
        """Put the span in the log. A hook that knows the parent overrides this."""
        if type(current) is Block and current.start_ns:
            self.parent = current
            self.tracer.log.append(self)
        else:
            log_span(self.tracer, self, current)

    def leave(self) -> None:
        """Stop being the current span. A generator's span and an RPC's go on after that."""
        token, self._token = self._token, None
        try:
            if token is not None:
                detach(token)
        except ValueError:
            # It was entered in another context, as by a generator that another thread closed.
            reraise_interrupt()
        if self.on_leave:
            self.notify_leaving()

    def _start_on_device(self) -> None:
        mark = self.start_mark = mark_for(self.tracer, self.device)
        if self.memory and mark is not None and not mark.fallback:
            self._peak = watch_peak(mark.device)

    def _enter_again(self) -> Span:
        """The object was kept and is used once more, or inside itself. Each use is a span of its own."""
        again = Block(process.tracer or self.tracer, self.template)
        again.device, again.memory, again.attributes = self.device, self.memory, {**self.given}
        self._reuses = self._reuses if self._reuses is not None else []
        self._reuses.append(again)
        return again.__enter__()

    @staticmethod
    def _reuse_that_ends(reuses: list[Block]) -> Block:
        current = current_span()
        return reuses.pop(next((index for index, use in enumerate(reuses) if use is current), -1))


class PlacedBlock(Block):
    """A block under the parent that a hook has set, whatever span is current."""

    def log(self, current: object) -> None:
        self.tracer.log.append(self)


@cached
def user_template(name: str) -> SpanTemplate:
    return SpanTemplate(clean_text(str(name), MAX_NAME), names.Kind.USER)


@never_compile
def span(
    name: str, attributes: Mapping[str, Any] | None = None, *, device: object = None, memory: bool = False
) -> AbstractContextManager[Span]:
    """Trace a block. It yields an OpenTelemetry span, which is the current span inside.

    `device` is "cpu" for the host's clock or "cuda:1" for that device's; by default, the device in use.
    `memory` records the highest device allocation inside the block.
    """
    if compiling.is_dynamo_compiling():
        return compiling.null_context(INVALID_SPAN)
    try:
        tracer = process.tracer or active()
        if tracer is None:
            return _NO_SPAN
        block = Block(tracer, user_template(name))
        if attributes:
            block.given = clean_attributes(attributes)
            block.attributes = {**block.given}
        if device is not None:
            block.device = parse_device(device)
        if memory:
            block.memory = True
        return block
    except Exception:
        report_fault("starting a span")
        return _NO_SPAN
