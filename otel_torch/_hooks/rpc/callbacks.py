"""In an RPC worker, a future's callback runs in the context in which it was added, on whichever thread."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from opentelemetry.context import Context

from otel_torch import _compiling
from otel_torch._cluster.placement import has_rpc_agent
from otel_torch._compiling import never_compile, transparent
from otel_torch._faults import report_fault
from otel_torch._hooks.patches import Patches
from otel_torch._hooks.rpc.calls import CHAIN_KEY
from otel_torch._tracing.context import attach, detach, get_context
from otel_torch._tracing.handlers import Visit
from otel_torch._tracing.tracer import process, this_thread


def install(patches: Patches) -> None:
    def wrap(add: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(future: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not _compiling.is_dynamo_compiling() and patches.active and len(args) == 1:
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
        self._owner, self._uses_device = this_thread.visit or this_thread.loop, this_thread.uses_device

    @transparent
    def __call__(self, future: Any) -> Any:
        token, visit = attach(self._context), self._visit()
        try:
            return self._callback(future)
        finally:
            self._leave(token, visit)

    @never_compile
    def _visit(self) -> Visit | None:
        """Its phases are no part of the loop that it interrupts, unless that loop added it."""
        try:
            tracer, owner = process.tracer, this_thread.visit or this_thread.loop
            if tracer is not None and (owner is None or owner is not self._owner):
                chain: Any = self._context.get(CHAIN_KEY)
                return Visit(tracer, chain, self._uses_device)
        except Exception:
            report_fault("tracing a future's callback")
        return None

    @never_compile
    def _leave(self, token: Any, visit: Visit | None) -> None:
        try:
            detach(token)
            if visit is not None:
                visit.end()
        except Exception:
            report_fault("tracing a future's callback")
