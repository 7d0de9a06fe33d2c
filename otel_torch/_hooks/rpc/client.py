"""Client spans. They begin on the calling thread, and end there or on the thread that completes the future.

`rpc_sync`, `rpc_async` and `remote` may have been imported by name. What they call is looked up each time,
so that is what we wrap: first a function that is told the target, then one of six that send it. A client span
is never the current span, since nothing of the application's runs inside it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from opentelemetry.trace import SpanKind

from otel_torch._cluster.placement import has_rpc_agent
from otel_torch._common import names
from otel_torch._common.compiling import never_compile
from otel_torch._common.faults import report_fault
from otel_torch._common.interrupts import as_callback
from otel_torch._hooks.patches import Patches
from otel_torch._hooks.rpc import wire
from otel_torch._hooks.rpc.calls import (
    CHAIN_KEY,
    PROXIES,
    Call,
    end_with,
    method_of,
    template_of,
    this_worker,
)
from otel_torch._hooks.rpc.training import note_forward
from otel_torch._recording.context import get_context
from otel_torch._recording.live_span import LiveSpan
from otel_torch._recording.starting import start_span
from otel_torch._recording.tracer import active

SENDERS = tuple(
    f"_invoke_{way}_{target}"
    for way in ("rpc", "remote")
    for target in ("python_udf", "builtin", "torchscript")
)
_MODES = {"SYNC": "rpc_sync", "ASYNC": "rpc_async", "REMOTE": "rpc_remote"}
_TO_HERE = "to_here"


class _Outgoing(threading.local):
    """The call that this thread is about to send."""

    # A builtin's name or None, the target, the mode and the callee.
    announced: tuple[str | None, Any, Any, Any] | None = None
    args: Sequence[Any] = ()


_outgoing = _Outgoing()


@never_compile
def _follow(span: LiveSpan, sent: Any, add_done_callback: Callable[..., None]) -> None:
    try:
        mode = span.template.attributes[names.RPC_MODE]
        if mode == "rpc_sync":
            # The caller is about to wait anyway, and a callback would cost another thread's turn.
            end_with(span, sent)
        else:
            future = sent._get_future() if mode == "rpc_remote" else sent
            # If the answer is already there, torch calls it on this thread, and discards its exceptions.
            add_done_callback(future, as_callback(partial(end_with, span, future), once=True))
    except Exception:
        span.finish()
        report_fault("following an RPC")


@never_compile
def _end(span: LiveSpan, error: BaseException | None) -> None:
    try:
        if error is not None:
            span.fail(error)
        span.finish()
    except Exception:
        report_fault("ending an RPC")


def install(patches: Patches, rpc: Any) -> None:
    api, make_udf, torchs_pickler = rpc.api, rpc.api.PythonUDF, rpc.internal._internal_rpc_pickler
    # Before it is wrapped: our own callbacks need no context.
    add_done_callback = torch._C.Future.add_done_callback

    def wrap_announcing(announce: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(should_profile: bool, *call: Any) -> Any:
            _outgoing.announced = call if patches.active else None
            return announce(should_profile, *call)

        return wrapper

    def noting_args(func: Any, args: Any, kwargs: Any) -> Any:
        if getattr(func, "__module__", None) == PROXIES and patches.active:
            _outgoing.args = args
        return make_udf(func, args, kwargs)

    def wrap_sending(send: Callable[..., Any]) -> Callable[..., Any]:
        is_pickled = send.__name__.endswith("python_udf")

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            # Another pickler may not ignore what follows its own bytes.
            span, trailer = _begin_call(is_pickled and api._default_pickler is torchs_pickler)
            if span is None:
                return send(*args, **kwargs)
            if trailer:
                args = (args[0], args[1] + trailer, *args[2:])
            try:
                sent = send(*args, **kwargs)
            except BaseException as error:
                _end(span, error)
                raise
            _follow(span, sent, add_done_callback)
            return sent

        return wrapper

    def wrap_fetching(to_here: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(rref: Any, /, *args: Any, **kwargs: Any) -> Any:
            span = _begin_fetch(rref) if patches.active else None
            if span is None:
                return to_here(rref, *args, **kwargs)
            try:
                value = to_here(rref, *args, **kwargs)
            except BaseException as error:
                _end(span, error)
                raise
            _end(span, None)
            return value

        return wrapper

    patches.wrap(api, "_enable_rpc_profiler", wrap_announcing)
    patches.set(api, "PythonUDF", noting_args)
    for name in SENDERS:
        patches.wrap(api, name, wrap_sending)
    patches.wrap(api.PyRRef, _TO_HERE, wrap_fetching)


@never_compile
def _begin_call(carries_context: bool) -> tuple[LiveSpan | None, bytes]:
    try:
        outgoing = _outgoing
        announced, args = outgoing.announced, outgoing.args
        outgoing.announced, outgoing.args = None, ()
        if announced is None or (tracer := active()) is None:
            return None, b""
        builtin, target, mode, callee = announced
        method = builtin or method_of(target, args, on_caller=True)
        if method is None:
            return None, b""
        note_forward()
        context = get_context()
        chain: Any = context.get(CHAIN_KEY)
        above = (chain[names.RPC_PATH], chain[names.RPC_DEPTH]) if chain else ()
        call = Call(_MODES[mode._name_], method, this_worker(), callee.name, *above)
        span = start_span(tracer, template_of(call, SpanKind.CLIENT))
        return span, wire.trailer(call, tracer.locator.context_of(span), context) if carries_context else b""
    except Exception:
        report_fault("tracing an RPC")
        return None, b""


@never_compile
def _begin_fetch(rref: Any) -> LiveSpan | None:
    try:
        if not has_rpc_agent() or (tracer := active()) is None:
            return None
        call = Call(_TO_HERE, _TO_HERE, this_worker(), rref.owner_name())
        return start_span(tracer, template_of(call, SpanKind.CLIENT))
    except Exception:
        report_fault("tracing an RPC")
        return None
