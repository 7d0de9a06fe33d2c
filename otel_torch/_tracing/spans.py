"""`span()`: a block that is the current span while it runs."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from time import monotonic_ns
from types import MappingProxyType, TracebackType
from typing import Any

from opentelemetry.trace import INVALID_SPAN, Span

from otel_torch import _compiling
from otel_torch._attributes import clean_attributes
from otel_torch._caching import cached
from otel_torch._compiling import never_compile
from otel_torch._faults import report_fault, warn_once
from otel_torch._finished import Attributes, Site
from otel_torch._tracing.context import SPAN_KEY, get_context
from otel_torch._tracing.live import LiveSpan
from otel_torch._tracing.placing import AUTOMATIC, CURRENT_CUDA, HOST, Device
from otel_torch._tracing.records import Parent, Record
from otel_torch._tracing.scope import OpenBlock, named_block
from otel_torch._tracing.tracer import Tracer, process

_CUDA = re.compile(r"cuda(?::(\d+))?")
_NO_SPAN = nullcontext(INVALID_SPAN)


class Block(OpenBlock, LiveSpan):
    """A span that is current from `__enter__` to `__exit__`."""

    # The attributes that it was made with.
    given: Attributes = MappingProxyType({})
    _again: list[Block] | None = None

    @never_compile
    def __enter__(self) -> Span:
        try:
            return self if self.open() else self._enter_again()
        except BaseException as interrupt:
            self.__exit__(None, interrupt, None)  # `with` will not
            raise

    @never_compile
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        (self._use_that_ends(self._again) if self._again else self).close(error)

    def _enter_again(self) -> Span:
        """The object was kept and is used once more, or inside itself. Each use is a span of its own."""
        again = Block(process.tracer or self.tracer, self.record.site)
        again.device, again.memory = self.device, self.memory
        again.record.attributes = {**self.given}
        self._again = self._again if self._again is not None else []
        self._again.append(again)
        return again.__enter__()

    @staticmethod
    def _use_that_ends(uses: list[Block]) -> Block:
        current = get_context().get(SPAN_KEY)
        return uses.pop(next((index for index, use in enumerate(uses) if use is current), -1))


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


@never_compile
def user_block(
    name: str, attributes: Mapping[str, Any] | None, device: object, memory: bool
) -> AbstractContextManager[Span]:
    try:
        block = named_block(Block, name)
        if block is None:
            return _NO_SPAN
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


@never_compile
def span(
    name: str, attributes: Mapping[str, Any] | None = None, *, device: object = None, memory: bool = False
) -> AbstractContextManager[Span]:
    """Trace a block. It yields an OpenTelemetry span, which is the current span inside.

    `device` is "cpu" for the host's clock or "cuda:1" for that device's; by default, the device in use.
    `memory` records the highest device allocation inside the block.
    """
    if _compiling.is_dynamo_compiling():
        return _compiling.null_context(INVALID_SPAN)
    if attributes is None and device is None and memory is False:
        return named_block(Block, name) or _NO_SPAN
    return user_block(name, attributes, device, memory)
