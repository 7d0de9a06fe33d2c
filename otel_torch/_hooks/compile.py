"""Pauses for `torch.compile`: each frame that it compiles or recompiles, and what it leaves until later.

Dynamo's own callbacks name neither the function nor the reason, and `torch.compiler.reset()` removes them.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from otel_torch._common import names
from otel_torch._common.compiling import never_compile
from otel_torch._common.names import Cause
from otel_torch._config.settings import HookSettings
from otel_torch._hooks.calls import Function, guarded, spanning
from otel_torch._hooks.patches import Patches
from otel_torch._hooks.pauses import pause, pause_template, set_detail
from otel_torch._recording.context import current_span
from otel_torch._recording.spans import Block

_COMPILE = pause_template("compile", Cause.COMPILE)
_RECOMPILE = pause_template("recompile", Cause.COMPILE)
# Work that is put off until a graph first runs, by the name of dynamo's trigger.
_DEFERRED = {"LAZY_BACKWARD": "the backward graph", "CUDAGRAPH_RECORDING": "recording a CUDA graph"}


def install(patches: Patches, settings: HookSettings) -> None:
    def wrap_explaining(find_reasons: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            reasons = find_reasons(*args, **kwargs)
            guarded(_explain, reasons)
            return reasons

        return wrapper

    def wrap_announcing(announce: Function) -> Function:
        @contextmanager
        @never_compile
        def announced(handler: object, trigger: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
            span = guarded(_deferred, trigger) if patches.active else None
            with span or nullcontext(), announce(handler, trigger, *args, **kwargs) as value:
                yield value

        # `Patches.wrap` marks its wrapper's code for dynamo, and `announced` has contextlib's.
        return lambda *args, **kwargs: announced(*args, **kwargs)

    def in_convert_frame(module: Any) -> None:
        patches.wrap(module, "_compile", spanning(patches, _compiling_frame))
        patches.wrap(module, "get_and_maybe_log_recompilation_reasons", wrap_explaining)

    def in_callback(module: Any) -> None:
        patches.wrap(module.CompilationCallbackHandler, "install_callbacks", wrap_announcing)

    patches.when_imported("torch._dynamo.convert_frame", in_convert_frame)
    patches.when_imported("torch._dynamo.callback", in_callback)


def _compiling_frame(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Block | None:
    code = args[0] if args else kwargs["code"]
    span = pause(_COMPILE, f"{code.co_name} at {os.path.basename(code.co_filename)}:{code.co_firstlineno}")
    if span is not None:
        # Dynamo gives a frame up by raising. A real failure shows on the call that was being compiled.
        span.can_fail = False
    return span


def _explain(reasons: list[str]) -> None:
    """Dynamo has just worked out why it must compile again, as in `0/1: tensor 'x' size mismatch ...`."""
    span = current_span()
    if isinstance(span, Block) and span.template is _COMPILE:
        span.template = _RECOMPILE
        if reasons and span.attributes:
            reason = reasons[0].partition("\n")[0].split(": ", 1)[-1].partition("  # ")[0].strip()
            set_detail(span, f"{span.attributes[names.PAUSE_DETAIL]}: {reason}")


def _deferred(trigger: Any) -> Block | None:
    detail = _DEFERRED.get(trigger.name)
    return pause(_COMPILE, detail) if detail else None
