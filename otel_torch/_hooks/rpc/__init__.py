"""`torch.distributed.rpc`: a client and a server span for each call, in one trace through every worker."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from otel_torch._common.faults import report_fault
from otel_torch._config.settings import HookSettings
from otel_torch._hooks.patches import Patches
from otel_torch._hooks.rpc import callbacks, client, server, training
from otel_torch._hooks.rpc.calls import this_worker
from otel_torch._recording.tracer import active, process

_RPC = "torch.distributed.rpc"


def install(patches: Patches, settings: HookSettings) -> None:
    def patch(rpc: Any) -> None:
        if not rpc.is_available():
            return
        patches.wrap(rpc, "_init_rpc_backend", _joining(patches))
        patches.on_undo(this_worker.cache_clear)
        server.install(patches, rpc)
        client.install(patches, rpc)
        callbacks.install(patches)
        training.install(patches, settings)
        if process.tracer is not None:
            process.tracer.identity.notice()

    # torch imports it by itself today. Patched at once, a misfit leaves nothing half done.
    if _RPC in sys.modules:
        patch(sys.modules[_RPC])
    else:
        patches.when_imported(_RPC, patch)


def _joining(patches: Patches) -> Callable[[Any], Callable[..., Any]]:
    def tell(method: Callable[[Any], object]) -> None:
        try:
            if patches.active and (tracer := active()):
                method(tracer.identity)
        except Exception:
            report_fault("joining an RPC job")

    def wrap(init: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(backend: Any, store: Any, name: str, rank: int, *rest: Any, **named: Any) -> Any:
            this_worker.cache_clear()
            tell(lambda identity: identity.expect_rpc_agent(store, rank))
            result = init(backend, store, name, rank, *rest, **named)
            tell(lambda identity: identity.notice_rpc_agent())
            return result

        return wrapper

    return wrap
