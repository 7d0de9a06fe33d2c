"""What both ends know about one call: its name, its two workers and the chain of calls that led to it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from opentelemetry.context import create_key
from opentelemetry.trace import SpanKind

from otel_torch._common import names
from otel_torch._common.attributes import MAX_NAME, clean_text
from otel_torch._common.caching import cached
from otel_torch._common.faults import report_fault
from otel_torch._common.interrupts import reraise_interrupt
from otel_torch._common.spans import SpanTemplate
from otel_torch._recording.live_span import LiveSpan

# In a handler's context: the attributes that all its spans carry.
CHAIN_KEY = create_key("otel_torch.rpc")
# Every span under a call carries its path, and Tempo cuts a value short at 2,048 bytes.
MAX_PATH = 1024

_SYSTEM = "pytorch"
PROXIES = "torch.distributed.rpc.rref_proxy"
# What torch calls remotely on the user's behalf, by the name of what the user called. None is housekeeping.
_ON_BEHALF = {
    "_create_module": "RemoteModule.__init__",
    "_create_module_with_interface": "RemoteModule.__init__",
    "_instantiate_template": None,
    "_param_rrefs": "RemoteModule.remote_parameters",
    "_remote_forward": "RemoteModule.forward",
    "_new_local_optimizer": "DistributedOptimizer.__init__",
    "_new_functional_local_optimizer": "DistributedOptimizer.__init__",
    "_new_script_local_optimizer": "DistributedOptimizer.__init__",
    "_local_optimizer_step": "DistributedOptimizer.step",
    "_functional_local_optimizer_step": "DistributedOptimizer.step",
    "_script_local_optimizer_step": "DistributedOptimizer.step",
}


class Call(NamedTuple):
    mode: str
    method: str
    caller: str
    callee: str
    # Of the call in whose handler this one is made.
    path_above: str = ""
    depth_above: int = 0

    @property
    def path(self) -> str:
        """In the notation of PyTorch's profiler. One that is too long loses its beginning."""
        path = f"{self.mode}#{self.method}({self.caller} -> {self.callee})"
        if self.path_above:
            path = f"{self.path_above}#remote_op: {path}"
        return path if len(path) <= MAX_PATH else f"…{path[1 - MAX_PATH :]}"


@cached
def template_of(call: Call, side: SpanKind) -> SpanTemplate:
    attributes = {
        names.RPC_SYSTEM: _SYSTEM,
        names.RPC_METHOD: call.method,
        names.RPC_MODE: call.mode,
        names.RPC_CALLER: call.caller,
        names.RPC_CALLEE: call.callee,
    }
    return SpanTemplate(call.method, names.Kind.RPC, attributes, side)


@functools.cache
def this_worker() -> str:
    """Whoever starts an agent clears the cache."""
    return str(torch.distributed.rpc.get_worker_info().name)


def method_of(target: Any, args: Sequence[Any], on_caller: bool) -> str | None:
    """The name of what the user asked for. None for torch's own housekeeping."""
    while isinstance(target, functools.partial):
        target = target.func
    target = getattr(target, "_wrapped_async_rpc_function", target)
    if isinstance(target, torch.jit.ScriptFunction):
        module, _, name = target.qualified_name.removeprefix("__torch__.").rpartition(".")
    else:
        name = getattr(target, "__qualname__", None) or type(target).__qualname__
        module = getattr(target, "__module__", None) or ""
    if module == PROXIES:
        name = f"{_class_of(args[0])}.{args[1]}" if on_caller else str(args[1])
    elif module.startswith("torch.distributed.rpc."):
        return None
    elif module.startswith(("torch.", "_remote_module")):
        return _ON_BEHALF.get(name, clean_text(name, MAX_NAME))
    return clean_text(name, MAX_NAME)


def end_with(span: LiveSpan, future: Any) -> None:
    """Wait for the future and end the span as it did. Its owner is left to raise any error."""
    try:
        try:
            future.wait()
        except Exception as error:
            reraise_interrupt()
            # It may be the very object that the application will catch, so our frame must not stay on it.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            span.fail(error)
        span.finish()
    except Exception:
        report_fault("ending an RPC")


def _class_of(rref: Any) -> str:
    """A proxy has just asked the owner, and the RRef keeps the answer."""
    known = rref._get_type(blocking=False)
    return str((known if isinstance(known, type) else known.wait()).__qualname__)
