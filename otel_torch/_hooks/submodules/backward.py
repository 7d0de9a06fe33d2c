"""Times the backward of one call of a submodule, by hooks on the autograd nodes that the call made.

A module's backward hooks would break in-place operations and miss most kinds of output. Nodes are numbered as
they are made, so the call's own are those in a range. The span lasts from the first of them that runs to the
last that has an edge out of the range.

The thread that ran the call adds the hooks; autograd's threads run them. The nodes keep this object alive, so
it holds no node and no tensor.
"""

from __future__ import annotations

import dataclasses
import functools
import sys
import threading
from collections import UserDict, deque
from collections.abc import Iterator
from itertools import islice
from time import monotonic_ns
from typing import Any

import torch

from otel_torch._clocks.marks import CudaTimestamp
from otel_torch._common import compiling, names
from otel_torch._common.compiling import never_compile
from otel_torch._common.interrupts import reraise_interrupt
from otel_torch._common.spans import SpanTemplate
from otel_torch._hooks.calls import guarded
from otel_torch._recording.context import current_span
from otel_torch._recording.device import AUTOMATIC, device_clock
from otel_torch._recording.live_span import LiveSpan
from otel_torch._recording.starting import log_span
from otel_torch._recording.tracer import mark_for, process

# How many objects in an output are looked at, nearest first.
_MAX_OUTPUTS = 512

_next_node_number = torch._C._autograd._get_sequence_nr
_when_engine_ends = torch.autograd.Variable._execution_engine.queue_callback


class _Thread(threading.local):
    def __init__(self) -> None:
        # Outermost first. Some may have ended, on this thread or another.
        self.begun: list[LayerBackward] = []


_this_thread = _Thread()


class LayerBackward:
    """Make one just before the call. With `retain_graph`, it gives a span for each backward."""

    span: LiveSpan | None = None
    _latest: tuple[int, CudaTimestamp | None]
    _exits = _exits_left = 0

    def __init__(self, template: SpanTemplate, outer: LayerBackward | None) -> None:
        self.template = template
        self._outer = outer
        self._nodes = range(_next_node_number(), sys.maxsize)

    def watch(self, output: object) -> None:
        """Call with what the module returned."""
        with torch._C.DisableTorchFunction():
            made = [node for tensor in _tensors(output) for node in _makers(tensor)]
        own = self._nodes = range(self._nodes.start, _next_node_number())
        seen = {number: node for node in made if (number := node._sequence_nr()) in own}
        unvisited = list(seen.values())
        for node in unvisited:
            node.register_prehook(self._on_entry)
        while unvisited:
            node = unvisited.pop()
            leaves = False
            for following, _ in node.next_functions:
                if following is None:
                    continue
                if (number := following._sequence_nr()) not in own:
                    leaves = True
                elif number not in seen:
                    seen[number] = following
                    unvisited.append(following)
            if leaves:
                self._exits += 1
                node.register_hook(self._on_exit)

    @never_compile
    def _on_entry(self, gradients: object) -> None:
        if not compiling.is_dynamo_compiling() and self.span is None:
            guarded(self._begin)

    @never_compile
    def _on_exit(self, results: object, gradients: object) -> None:
        if not compiling.is_dynamo_compiling() and self.span is not None:
            guarded(self._pass_exit, self.span)

    def _begin(self) -> LiveSpan | None:
        tracer = process.tracer
        if self.span is not None or tracer is None or (backward := tracer.running_backward()) is None:
            return self.span
        # On a node that both hooked, the inner call's hook runs first.
        outer = self._outer and self._outer._begin()
        self._exits_left = self._exits
        span = self.span = LiveSpan(self.template, monotonic_ns())
        span.start_mark = mark_for(tracer, AUTOMATIC)
        self._latest = span.start_ns, span.start_mark
        log_span(tracer, span, outer or current_span())
        _this_thread.begun = [*(other for other in _this_thread.begun if other.span), self]
        # Some of its nodes may not run, as for an unused output. A backward that fails calls no callback.
        _when_engine_ends(functools.partial(guarded, self._end, span))
        backward.on_leave += (functools.partial(self._end_with_failed_backward, span),)
        return span

    def _pass_exit(self, span: LiveSpan) -> None:
        now = monotonic_ns(), span.start_mark and device_clock.mark_end(span.start_mark)
        layer: LayerBackward | None = self
        while layer is not None:
            layer._latest, layer = now, layer._outer
        self._exits_left -= 1
        if not self._exits_left:
            self._end(span)

    def _end(self, span: LiveSpan) -> None:
        if self.span is span:
            self.span = None
            span.finish_at(*self._latest)

    def _end_with_failed_backward(self, span: LiveSpan, backward: LiveSpan) -> None:
        if self.span is span:
            self.span = None
            span.annotate(names.TIMING, names.Timing.UPPER_BOUND)
            span.finish_at(backward.end_ns, backward.end_mark)


def running_backward() -> LayerBackward | None:
    """The innermost layer whose node this thread is running."""
    node = torch._C._current_autograd_node()
    number = -1 if node is None else node._sequence_nr()
    return next(
        (layer for layer in reversed(_this_thread.begun) if layer.span and number in layer._nodes), None
    )


def hooks_would_be_compiled() -> bool:
    """Compiled autograd makes every hook part of its graph."""
    autograd: Any = sys.modules.get("torch._dynamo.compiled_autograd")
    config: Any = sys.modules.get("torch._dynamo.config")
    return bool(
        getattr(autograd, "compiled_autograd_enabled", False) or (config and config.compiled_autograd)
    )


def _tensors(output: object) -> Iterator[torch.Tensor]:
    """Only built-in containers and dataclasses are looked into: another's methods might do anything."""
    queue = deque([output])
    for _ in range(_MAX_OUTPUTS):
        if not queue:
            return
        item = queue.popleft()
        item = item.data if isinstance(item, UserDict) else item
        if isinstance(item, torch.Tensor):
            yield item
        elif isinstance(item, (list, tuple, dict)):
            queue += islice(dict.values(item) if isinstance(item, dict) else item, _MAX_OUTPUTS - len(queue))
        elif dataclasses.is_dataclass(type(item)):
            fields = islice(dataclasses.fields(item), _MAX_OUTPUTS - len(queue))  # type: ignore[arg-type]
            queue += (getattr(item, field.name, None) for field in fields)


def _makers(tensor: torch.Tensor) -> list[Any]:
    """If the caller changes a view in place, its node drops out of the graph and its base's remains."""
    try:
        nodes = [tensor.grad_fn, None if tensor._base is None else tensor._base.grad_fn]
    except RuntimeError:
        reraise_interrupt()
        return []  # a view that autograd can no longer follow, which is an error only if it is used
    return [node for node in nodes if node is not None]
