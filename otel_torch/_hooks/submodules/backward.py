"""Times the backward of one call of a submodule, by hooks on the autograd nodes that the call made.

A module's backward hooks would break in-place operations and miss most kinds of output. Nodes are numbered as
they are made, so the call's own are those in a range. The span lasts from the first of them that runs to the
last that has an edge out of the range.

The thread that ran the call adds the hooks; autograd's threads run them. The nodes keep this object alive, so
it holds no node and no tensor.
"""

from __future__ import annotations

import dataclasses
import sys
import threading
from collections import UserDict, deque
from collections.abc import Iterator
from itertools import islice
from time import monotonic_ns
from typing import Any

import torch

from otel_torch import _compiling, _names
from otel_torch._compiling import never_compile
from otel_torch._finished import Site
from otel_torch._hooks.calls import guarded
from otel_torch._tracing.context import SPAN_KEY, get_context
from otel_torch._tracing.placing import AUTOMATIC, find_parent, mark_for
from otel_torch._tracing.records import Instant, Record
from otel_torch._tracing.tracer import Tracer, process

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

    record: Record | None = None
    _tracer: Tracer
    _latest: Instant
    _exits = _exits_left = 0

    def __init__(self, site: Site, outer: LayerBackward | None) -> None:
        self.site = site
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
        if not _compiling.is_dynamo_compiling() and self.record is None:
            guarded(self._begin)

    @never_compile
    def _on_exit(self, results: object, gradients: object) -> None:
        if not _compiling.is_dynamo_compiling() and self.record is not None:
            guarded(self._pass_exit, self.record)

    def _begin(self) -> Record | None:
        tracer = process.tracer
        if self.record is not None or tracer is None or tracer.backward is None:
            return self.record
        # On a node that both hooked, the inner call's hook runs first.
        outer = self._outer and self._outer._begin()
        parent = outer or find_parent(tracer, get_context().get(SPAN_KEY))
        self._tracer, self._exits_left = tracer, self._exits
        self._latest = monotonic_ns(), mark_for(tracer, AUTOMATIC)
        record = self.record = tracer.begin(self.site, parent, self._latest)
        _this_thread.begun = [*(other for other in _this_thread.begun if other.record), self]
        _when_engine_ends(_Ending(self, record))
        return record

    def _pass_exit(self, record: Record) -> None:
        now = monotonic_ns(), record.start_mark and self._tracer.clock.mark_end(record.start_mark)
        layer: LayerBackward | None = self
        while layer is not None:
            layer._latest, layer = now, layer._outer
        self._exits_left -= 1
        if not self._exits_left:
            self.end(record, completed=True)

    def end(self, record: Record, completed: bool) -> None:
        if self.record is record:
            self.record = None
            if not completed:
                record.attributes = {_names.TIMING: _names.Timing.UPPER_BOUND}
            self._tracer.finish(record, self._latest if completed else None)


class _Ending:
    """Ends a span some of whose nodes did not run, as for an unused output or `autograd.grad`."""

    def __init__(self, layer: LayerBackward, record: Record) -> None:
        self._layer, self._record = layer, record

    @never_compile
    def __call__(self) -> None:
        guarded(self._layer.end, self._record, True)

    @never_compile
    def __del__(self) -> None:
        """A backward that fails drops its callbacks without calling them."""
        if not self._record.finished:
            guarded(self._layer.end, self._record, False)


def running_backward() -> LayerBackward | None:
    """The innermost layer whose node this thread is running."""
    node = torch._C._current_autograd_node()
    number = -1 if node is None else node._sequence_nr()
    return next(
        (layer for layer in reversed(_this_thread.begun) if layer.record and number in layer._nodes), None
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
        return []  # a view that autograd can no longer follow, which is an error only if it is used
    return [node for node in nodes if node is not None]
