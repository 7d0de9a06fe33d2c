"""Ray: waits for Ray Data are `data`, and a Ray Train worker saves its spans before Ray kills it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from otel_torch._common import names
from otel_torch._common.compiling import never_compile, transparent
from otel_torch._common.faults import warn_once
from otel_torch._config.settings import HookSettings
from otel_torch._hooks.calls import Function, guarded, spanning
from otel_torch._hooks.data import begin_next
from otel_torch._hooks.patches import Patches
from otel_torch._hooks.sources import BatchSources
from otel_torch._recording.live_span import LiveSpan
from otel_torch._recording.loop import Loop, this_thread
from otel_torch._recording.tracer import process

_RUNNER = "ray.train.v2._internal.execution.worker_group.thread_runner"


def install(patches: Patches, settings: HookSettings) -> None:
    def in_data(module: Any) -> None:
        patches.wrap(module._IterableFromIterator, "__iter__", BatchSources(patches, _begin_next).following)

    def in_runner(module: Any) -> None:
        patches.wrap(module.ThreadRunner, "run", wrap_run)

    def in_backend(module: Any) -> None:
        # Ray calls this on every worker before it kills them, also on those that still train or are stuck.
        patches.wrap(module, "_shutdown_torch", spanning(patches, _flush))

    def wrap_run(run: Function) -> Function:
        return lambda runner, target: run(runner, _as_whole_job(target, patches))

    if "data" not in settings.skip:
        patches.when_imported("ray.data.iterator", in_data)
    patches.when_imported(_RUNNER, in_runner)
    patches.when_imported("ray.train.torch.config", in_backend)


@never_compile
def _begin_next(loop: Loop, args: tuple[Any, ...], kwargs: object) -> LiveSpan | None:
    if (span := begin_next(loop, args, kwargs)) is not None:
        span.annotate(names.SHARED_SOURCE, True)
    return span


def _as_whole_job(train: Callable[[], Any], patches: Patches) -> Callable[[], Any]:
    """The worker is killed once Ray sees that this function has ended, so no exit handler will run."""

    @functools.wraps(train)
    @transparent
    def wrapper() -> Any:
        this_thread.loop.uses_device = True  # it stands for the main thread
        try:
            return train()
        finally:
            if patches.active:
                guarded(process.finish)

    return wrapper


def _flush(args: object, kwargs: object) -> None:
    if _RUNNER not in sys.modules:
        warn_once("this Ray Train has no ThreadRunner, so its workers print no summary")
    process.flush()
