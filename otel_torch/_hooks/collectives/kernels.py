"""Our kernel for each communicating operator: it notes the call and passes it on, on the caller's thread."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import ProcessGroup

from otel_torch._common import names
from otel_torch._common.compiling import never_compile
from otel_torch._common.faults import report_fault
from otel_torch._hooks.collectives.calls import Call, Returned
from otel_torch._hooks.collectives.channels import Channel, Channels
from otel_torch._hooks.collectives.fsdp import serving
from otel_torch._hooks.collectives.operations import Operation, first_tensor, operations, size_in_bytes
from otel_torch._hooks.patches import Patches
from otel_torch._recording.loop import this_thread
from otel_torch._recording.starting import start_span
from otel_torch._recording.tracer import active_for_hooks, process

# Every call passes this key, whatever its device and in inference mode too, and torch has nothing on it.
_KEY = torch._C.DispatchKey.BackendSelect

# The last two are None while tracing is off. The call is counted all the same.
_Begun = tuple[ProcessGroup, Channel, Call | None, Returned | None]


def install(patches: Patches, channels: Channels) -> None:
    library = torch.library.Library("c10d", "IMPL")
    patches.on_undo(library._destroy)
    for operation in operations():
        library.impl(operation.operator, _kernel(operation, channels), _KEY.name, with_keyset=True)


def _kernel(operation: Operation, channels: Channels) -> Callable[..., Any]:
    redispatch = operation.operator.redispatch
    below = torch._C._dispatch_keyset_full_after(_KEY)

    @never_compile
    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        begun = _begin(operation, channels, args)
        if begun is None:
            return redispatch(keys & below, *args, **kwargs)
        try:
            result = redispatch(keys & below, *args, **kwargs)
        except BaseException as error:
            _launched(operation, begun, None, error)
            raise
        _launched(operation, begun, result, None)
        return result

    return kernel


def _begin(operation: Operation, channels: Channels, args: tuple[Any, ...]) -> _Begun | None:
    call = None
    try:
        payload = args[operation.payload]
        tensor = first_tensor(payload)
        group = ProcessGroup.unbox(args[operation.group])
        channel = None if tensor is None else channels.find(group, tensor.device)
        if channel is None:
            return None
        peer = None if operation.peer is None else args[operation.peer]
        if operation.tag is None:
            number = channel.sequence.of_collective(group, operation)
        else:
            number = channel.sequence.of_message(operation.name, peer, args[operation.tag])

        tracer = None if this_thread.loop.captured is not None else process.tracer or active_for_hooks()
        if tracer is None:
            return group, channel, None, None
        template = channel.template(group, operation, peer, serving.layer)
        size = size_in_bytes(payload) if operation.carries_data else 0
        span = start_span(tracer, template)
        if number is None:
            span.attributes = {names.COLLECTIVE_BYTES: size}
        else:
            span.attributes = {names.COLLECTIVE_BYTES: size, names.COLLECTIVE_SEQUENCE: number}
        call = Call(tracer, span, operation, peer, operation.is_async(args))
        tracer.collectives.add(call, channel.name, channel.ranks, operation.tag is None)
        return group, channel, call, channel.follower.follow(call, group)
    except Exception:
        if call is not None:
            call.end_at_launch()  # left open, it would look like a hang
        report_fault("tracing a collective")
        return None


def _launched(operation: Operation, begun: _Begun, result: Any, error: BaseException | None) -> None:
    group, channel, call, returned = begun
    try:
        number = channel.sequence.launched(group, operation, error is not None)
        if call is None or returned is None:
            return
        if number is not None:
            call.annotate(names.COLLECTIVE_SEQUENCE, number)
        if error is None:
            returned(result)
        else:
            call.refuse(error)
    except Exception:
        if call is not None:
            call.end_at_launch()
        report_fault("following a collective")
