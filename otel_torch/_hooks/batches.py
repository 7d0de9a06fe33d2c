"""Notes the shapes in a batch. They give throughput, and uneven ones are a leading cause of stragglers."""

from __future__ import annotations

from collections import UserDict
from itertools import islice, repeat
from typing import Any

from torch import Tensor, int32, int64

from otel_torch._common.compiling import never_compile
from otel_torch._common.faults import report_fault
from otel_torch._recording.live_span import LiveSpan
from otel_torch._recording.loop import this_thread

_MAX_DEPTH = 3
_MAX_ITEMS = 8


@never_compile
def note_inputs(span: LiveSpan, batch: object) -> None:
    """A span may be given several batches."""
    try:
        found: list[Any] = []
        _find_tensors(None, batch, _MAX_DEPTH, found)
        if found:
            span.batches += (tuple(found),)
    except Exception:
        report_fault("noting a batch's shape")


@never_compile
def note_batch(span: LiveSpan, batch: object) -> None:
    """For a fetch. If its batch has tensors, the model's inputs need not be looked at in this step."""
    note_inputs(span, batch)
    if span.batches:
        this_thread.loop.is_fed = True


def _find_tensors(key: object, batch: Any, depth: int, found: list[Any]) -> None:
    """Only built-in containers are looked into: another's methods might do anything."""
    if type(batch) is Tensor:
        if not batch.is_nested and (shape := batch.shape):
            found.append((key if type(key) is str else None, shape, batch.dtype in (int64, int32)))
    elif depth:
        items: Any = ()
        if isinstance(batch, (list, tuple)):
            items = zip(repeat(None), batch)
        elif isinstance(mapping := batch.data if isinstance(batch, UserDict) else batch, dict):
            items = dict.items(mapping)
        for inner_key, item in islice(items, _MAX_ITEMS):
            if len(found) < _MAX_ITEMS:
                _find_tensors(inner_key, item, depth - 1, found)
