"""`data`: the wait for each batch, as the training thread sees it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils.data import dataloader

from otel_torch import _compiling
from otel_torch._compiling import never_compile
from otel_torch._faults import report_fault
from otel_torch._hooks.batches import note_batch, span_of_fetch
from otel_torch._hooks.calls import begin_phase, end_phase
from otel_torch._hooks.patches import Patches
from otel_torch._settings import HookSettings
from otel_torch._tracing.phases import OpenPhase, recover


def install(patches: Patches, settings: HookSettings) -> None:
    patches.wrap(dataloader._BaseDataLoaderIter, "__next__", lambda fetch: as_fetch(fetch, patches, True))


def as_fetch(fetch: Callable[..., Any], patches: Patches, of_iterator: bool) -> Callable[..., Any]:
    """Make each call a `data` phase. With `of_iterator`, its first argument is the iterator."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _compiling.is_dynamo_compiling():
            return fetch(*args, **kwargs)
        try:
            span = begin_phase(span_of_fetch, args, of_iterator) if patches.active else None
            if span is None:
                return fetch(*args, **kwargs)
            try:
                batch = fetch(*args, **kwargs)
            except BaseException as error:
                end_phase(span, error)
                raise
            _end_with(span, batch)
            return batch
        except KeyboardInterrupt:
            recover()
            raise

    return wrapper


@never_compile
def _end_with(span: OpenPhase, batch: object) -> None:
    try:
        note_batch(span.loop, batch)
    except Exception:
        report_fault("noting a batch's shape")
    finally:
        span.close(None)
