"""`data`: the wait for each batch, as the training thread sees it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils.data import dataloader

from otel_torch import _compiling
from otel_torch._hooks.batches import note_batch
from otel_torch._hooks.calls import guarded
from otel_torch._hooks.patches import Patches
from otel_torch._settings import HookSettings
from otel_torch._tracing.phases import PhaseSpan, begin_fetch, current_loop, recover


def install(patches: Patches, settings: HookSettings) -> None:
    patches.wrap(dataloader._BaseDataLoaderIter, "__next__", lambda fetch: as_fetch(fetch, patches, True))


def as_fetch(fetch: Callable[..., Any], patches: Patches, of_iterator: bool) -> Callable[..., Any]:
    """Make each call a `data` phase. With `of_iterator`, its first argument is the iterator."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _compiling.is_dynamo_compiling():
            return fetch(*args, **kwargs)
        try:
            span = guarded(_begin, args[0] if of_iterator else None) if patches.active else None
            if span is None:
                return fetch(*args, **kwargs)
            with span:
                batch = fetch(*args, **kwargs)
                guarded(note_batch, span.loop, batch)
            return batch
        except KeyboardInterrupt:
            recover()
            raise

    return wrapper


def _begin(iterator: object | None) -> PhaseSpan | None:
    loop = current_loop()
    return begin_fetch(loop, iterator) if loop else None
