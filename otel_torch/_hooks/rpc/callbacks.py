"""In an RPC worker, a future's callback runs in the context in which it was added, on whichever thread."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from opentelemetry.context import Context

from otel_torch._cluster.placement import has_rpc_agent
from otel_torch._common import compiling
from otel_torch._common.compiling import never_compile, transparent
from otel_torch._common.faults import report_fault
from otel_torch._hooks.patches import Patches
from otel_torch._hooks.rpc.calls import CHAIN_KEY
from otel_torch._recording.context import attach, detach, get_context
from otel_torch._recording.loop import HandlerScope, this_thread
from otel_torch._recording.tracer import process


def install(patches: Patches) -> None:
    def wrap(add: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(future: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not compiling.is_dynamo_compiling() and patches.active and len(args) == 1:
                args = (_in_this_context(args[0]),)
            return add(future, *args, **kwargs)

        return wrapper

    # `torch.futures.Future` calls these.
    patches.wrap(torch._C.Future, "then", wrap)
    patches.wrap(torch._C.Future, "add_done_callback", wrap)


@never_compile
def _in_this_context(callback: Any) -> Any:
    if process.tracer is None or not callable(callback) or not has_rpc_agent():
        return callback
    return _Callback(callback)


class _Callback:
    __slots__ = ("_callback", "_context", "_owner", "_uses_device")

    def __init__(self, callback: Callable[[Any], Any]) -> None:
        self._callback = callback
        self._context: Context = get_context()
        self._owner, self._uses_device = this_thread.loop, this_thread.loop.uses_device

    @transparent
    def __call__(self, future: Any) -> Any:
        token, scope = attach(self._context), self._borrow_thread()
        try:
            return self._callback(future)
        finally:
            self._leave(token, scope)

    @never_compile
    def _borrow_thread(self) -> HandlerScope | None:
        """Its phases are no part of the loop that it interrupts, unless that loop added it."""
        try:
            if this_thread.loop is not self._owner:
                chain: Any = self._context.get(CHAIN_KEY)
                return HandlerScope(chain, self._uses_device)
        except Exception:
            report_fault("tracing a future's callback")
        return None

    @never_compile
    def _leave(self, token: Any, scope: HandlerScope | None) -> None:
        try:
            detach(token)
            if scope is not None:
                scope.close()
        except Exception:
            report_fault("tracing a future's callback")
