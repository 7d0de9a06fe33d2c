"""A distributed model's first forward: it is described then, and set-up is over.

Nothing earlier would do. FSDP learns only then which module is its root, autocast shows only then, and the
model may have been wrapped before we were there.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from otel_torch._common import compiling
from otel_torch._common.weak import WeakKeyDict
from otel_torch._hooks.calls import Function, guarded
from otel_torch._hooks.describe.record import record
from otel_torch._hooks.eager import is_tracing
from otel_torch._hooks.patches import Patches
from otel_torch._recording.loop import this_thread
from otel_torch._recording.setup import end_setup
from otel_torch._recording.tracer import Tracer, process

_seen: WeakKeyDict[nn.Module, weakref.ref[Tracer]] = WeakKeyDict()


def watch_first_forward(patches: Patches) -> None:
    def after(find_root: Callable[[Any], nn.Module | None]) -> Callable[[Function], Function]:
        def wrap(prepare: Function) -> Function:
            def wrapper(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
                result = prepare(owner, *args, **kwargs)
                if not compiling.is_dynamo_compiling() and patches.active:
                    guarded(_notice, find_root, owner)
                return result

            return wrapper

        return wrap

    def in_fsdp2(module: Any) -> None:
        patches.wrap(module.FSDPState, "_lazy_init", after(lambda s: s._modules[0] if s._is_root else None))

    def in_fsdp1(module: Any) -> None:
        patches.wrap(module, "_root_pre_forward", after(lambda state: state if state._is_root else None))

    patches.wrap(nn.parallel.DistributedDataParallel, "_pre_forward", after(lambda model: model))
    patches.when_imported("torch.distributed.fsdp._fully_shard._fsdp_state", in_fsdp2)
    patches.when_imported("torch.distributed.fsdp.fully_sharded_data_parallel", in_fsdp1)


def _notice(find_root: Callable[[Any], nn.Module | None], owner: object) -> None:
    model, tracer = find_root(owner), process.tracer
    if model is None or tracer is None or _seen.get(model) is weakref.ref(tracer):
        return
    if this_thread.loop.captured is not None or is_tracing():
        return
    _seen[model] = weakref.ref(tracer)
    if isinstance(model, nn.parallel.DistributedDataParallel):
        tracer.layout.data_parallel = model.process_group.size()
    record(model, only_if_new=True)
    end_setup(tracer)
