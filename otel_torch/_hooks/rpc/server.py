"""Server spans, on the threads of RPC's pool.

torch's C++ keeps its own reference to the function that runs a request. The pickler's method is looked up
each time, so that is where we put a handler of ours in the place of the requested function.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from time import monotonic_ns
from typing import Any

import torch
from opentelemetry.context import Context
from opentelemetry.trace import SpanKind

from otel_torch._common import names
from otel_torch._common.attributes import MAX_TEXT, clean_text, exception_name
from otel_torch._common.caching import cached
from otel_torch._common.faults import report_fault
from otel_torch._common.spans import SpanTemplate, Value
from otel_torch._hooks.patches import Patches
from otel_torch._hooks.rpc import wire
from otel_torch._hooks.rpc.calls import CHAIN_KEY, Call, end_with, method_of, template_of, this_worker
from otel_torch._recording.context import attach, detach
from otel_torch._recording.device import HOST
from otel_torch._recording.live_span import LiveSpan, Trace
from otel_torch._recording.loop import HandlerScope
from otel_torch._recording.spans import PlacedBlock
from otel_torch._recording.tracer import Tracer, active

_UNKNOWN = "unknown"


class _ServerSpan(PlacedBlock):
    """The local root of a trace of its own in this process, though it has its caller's trace id."""

    device = HOST

    def __init__(self, tracer: Tracer, received: wire.Received) -> None:
        template, chain = _describe(received.call)
        super().__init__(tracer, template)
        tracer.identity.notice()
        caller = self.parent = received.caller
        if caller is not None:
            chain = {**chain, names.RPC_PARENT_SPAN_ID: f"{caller.span_id:016x}"}
        trace = self.trace = Trace(template.kind, monotonic_ns())
        trace.remote_parent, trace.attributes = caller, chain
        self._scope = HandlerScope(chain, uses_device=True)
        self._pools_context = attach(Context({**received.context, CHAIN_KEY: chain}))
        self.__enter__()

    def step_aside(self) -> None:
        """The function has returned, so the thread is the pool's again."""
        self.leave()
        detach(self._pools_context)
        self._scope.close()


def install(patches: Patches, rpc: Any) -> None:
    internal = rpc.internal
    udf, run, remote_exception = internal.PythonUDF, internal._run_function, internal.RemoteException
    add_done_callback = torch._C.Future.add_done_callback

    def handle(request: Any, received: wire.Received | None) -> Any:
        # Through torch's own runner, which returns an exception as a value: its text has no frame of ours.
        span = _begin(request, received)
        if span is None:
            return run(request)
        result = None
        try:
            result = run(request)
        finally:
            end(span, request, result)
        return result

    def end(span: _ServerSpan, request: Any, result: Any) -> None:
        try:
            span.step_aside()
            if type(result) is remote_exception:
                _record_remote(span, *result)
            elif hasattr(request.func, "_wrapped_async_rpc_function") and isinstance(result, torch._C.Future):
                add_done_callback(result, partial(end_with, span))
                return
            span.finish()
        except Exception:
            report_fault("ending an RPC's handler")

    def wrap(deserialize: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(pickler: Any, payload: bytes, tensors: Any) -> Any:
            loaded = deserialize(pickler, payload, tensors)
            if type(loaded) is not udf or not patches.active:
                return loaded
            try:
                return udf(handle, (loaded, wire.read(payload)), {})
            except Exception:
                report_fault("reading an RPC's context")
                return loaded

        return wrapper

    patches.wrap(internal._InternalRPCPickler, "deserialize", wrap)


def _begin(request: Any, received: wire.Received | None) -> _ServerSpan | None:
    try:
        if received is None:
            method = method_of(request.func, request.args, on_caller=False)
            if method is None:
                return None
            received = wire.Received(Call("rpc", method, _UNKNOWN, this_worker()), None, Context())
        tracer = active()
        return _ServerSpan(tracer, received) if tracer else None
    except Exception:
        report_fault("tracing an RPC's handler")
        return None


@cached
def _describe(call: Call) -> tuple[SpanTemplate, dict[str, Value]]:
    return template_of(call, SpanKind.SERVER), {
        names.RPC_PATH: call.path,
        names.RPC_DEPTH: call.depth_above + 1,
    }


def _record_remote(span: LiveSpan, text: str, kind: type) -> None:
    """Of the exception, torch has kept only its type and a text that ends in its traceback."""
    _, found, message = text.rpartition(f"{kind.__qualname__}: ")
    message = clean_text(message.strip()) if found else ""
    described: dict[str, Value] = {
        "exception.type": exception_name(kind),
        "exception.message": message,
        "exception.stacktrace": clean_text(text[-MAX_TEXT:]),
    }
    span.fail_with(described)
