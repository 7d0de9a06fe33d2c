"""Notes the shape of a step's batch, since uneven sequence lengths are a leading cause of stragglers."""

from __future__ import annotations

from collections import UserDict
from itertools import islice
from math import prod
from typing import Any, cast

from torch import Tensor

from otel_torch import _names
from otel_torch._tracing.loop import Loop

_MAX_DEPTH = 3
_MAX_ITEMS = 8


def note_batch(loop: Loop, batch: object) -> None:
    """Of a step's batches, the largest counts."""
    shape = _first_shape(batch, _MAX_DEPTH)
    holder = loop.pending or (loop.passes.step.top if loop.passes.step else None)
    if shape is not None and holder is not None:
        known = holder.attributes
        if known is None:
            holder.attributes = {_names.BATCH_SHAPE: shape}
        elif prod(shape) > prod(cast("tuple[int, ...]", known.get(_names.BATCH_SHAPE, (0,)))):
            known[_names.BATCH_SHAPE] = shape


def _first_shape(batch: Any, depth: int) -> tuple[int, ...] | None:
    """Only built-in containers are looked into: another's methods might do anything."""
    if type(batch) is Tensor:
        return None if batch.is_nested else tuple(batch.shape) or None
    if depth:
        if not isinstance(batch, (list, tuple)):
            batch = batch.data if isinstance(batch, UserDict) else batch
            batch = dict.values(batch) if isinstance(batch, dict) else ()
        for item in islice(batch, _MAX_ITEMS):
            if shape := _first_shape(item, depth - 1):
                return shape
    return None
