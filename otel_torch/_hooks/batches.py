"""A batch's fetch, and its shape: uneven sequence lengths are a leading cause of stragglers."""

from __future__ import annotations

from collections import UserDict
from itertools import islice
from math import prod
from typing import Any

from torch import Tensor

from otel_torch._tracing.loop import Loop
from otel_torch._tracing.phases import PhaseSpan, begin_fetch, current_loop

_MAX_DEPTH = 3
_MAX_ITEMS = 8


def span_of_fetch(args: tuple[Any, ...], of_iterator: bool) -> PhaseSpan | None:
    loop = current_loop()
    return None if loop is None else begin_fetch(loop, args[0] if of_iterator else None)


def note_batch(loop: Loop, batch: Any) -> None:
    """Of a step's batches, the largest counts."""
    holder = loop.pending or loop.passes.step
    shape = _first_shape(batch, _MAX_DEPTH)
    if holder is not None and shape and (not holder.batch_shape or prod(shape) > prod(holder.batch_shape)):
        holder.batch_shape = shape


def _first_shape(batch: Any, depth: int) -> tuple[int, ...] | None:
    """Only built-in containers are looked into: another's methods might do anything."""
    if type(batch) in (list, tuple) and batch and type(batch[0]) is Tensor:
        batch = batch[0]
    if type(batch) is Tensor:
        return None if batch.is_nested else batch.shape
    if depth:
        if not isinstance(batch, (list, tuple)):
            batch = batch.data if isinstance(batch, UserDict) else batch
            batch = dict.values(batch) if isinstance(batch, dict) else ()
        for item in islice(batch, _MAX_ITEMS):
            if shape := _first_shape(item, depth - 1):
                return shape
    return None
