"""`data`: the wait for each batch, as the training thread sees it."""

from __future__ import annotations

from typing import Any

from torch.utils.data import dataloader, default_collate

from otel_torch._common.batches import STACKED
from otel_torch._common.compiling import never_compile
from otel_torch._config.settings import HookSettings
from otel_torch._hooks.batches import note_batch
from otel_torch._hooks.calls import as_phase
from otel_torch._hooks.iterators import number_of
from otel_torch._hooks.patches import Patches
from otel_torch._recording import events
from otel_torch._recording.live_span import LiveSpan
from otel_torch._recording.loop import Loop
from otel_torch._recording.phases import DATA, begin_phase, tracer_for


def install(patches: Patches, settings: HookSettings) -> None:
    iterator = dataloader._BaseDataLoaderIter
    patches.wrap(iterator, "__next__", lambda fetch: as_phase(fetch, patches, _begin_in_loader, note_batch))


@never_compile
def _begin_in_loader(loop: Loop, args: tuple[Any, ...], kwargs: object) -> LiveSpan | None:
    span, iterator = begin_next(loop, args, kwargs), args[0]
    if span is not None and getattr(iterator, "_auto_collation", False):
        if iterator._collate_fn is default_collate:
            span.loader_batch_size = STACKED
        elif type(size := getattr(iterator._index_sampler, "batch_size", None)) is int:
            span.loader_batch_size = size
    return span


@never_compile
def begin_next(loop: Loop, args: tuple[Any, ...], kwargs: object) -> LiveSpan | None:
    """For a call whose first argument is the iterator."""
    tracer = None if loop.nested else tracer_for(loop)
    if tracer is None:
        return None
    tracer.num_workers = getattr(args[0], "_num_workers", None)
    return begin_phase(tracer, loop, DATA, events.FETCH, number_of(args[0], loop))


@never_compile
def begin_fetch(loop: Loop, args: object, kwargs: object) -> LiveSpan | None:
    tracer = None if loop.nested else tracer_for(loop)
    return None if tracer is None else begin_phase(tracer, loop, DATA, events.FETCH)
