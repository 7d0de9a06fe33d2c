"""Keeps our code out of `torch.compile`, without importing torch or dynamo.

A wrapper's first statement is `if _compiling.is_dynamo_compiling(): return original(...)`. Any state read
before it would become a guard, and switching tracing would then recompile. That alone is not enough:
after a graph break dynamo compiles the frames that it meets, so ours are marked to be skipped.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import CodeType
from typing import Any, TypeVar

from otel_torch._common.faults import warn_once

_F = TypeVar("_F", bound=Callable[..., Any])

# Code to mark once torch is there, and whether its callees are skipped too.
_unmarked: dict[CodeType, bool] = {}


def is_dynamo_compiling() -> bool:
    """Replaced by torch's own, which dynamo knows by identity. Always call it through this module."""
    return False


class _Yielding:
    def __init__(self, value: object) -> None:
        self._value = value

    def __enter__(self) -> object:
        return self._value

    def __exit__(self, *_: object) -> None:
        pass


# What `span` and `step` give while being compiled: dynamo can resume after a graph break inside it.
null_context: Callable[[Any], AbstractContextManager[Any]] = nullcontext
# An older dynamo takes `nullcontext(x)` to yield None, on which `as span` would fail.
_FAITHFUL_NULL_CONTEXT = "2.14"


def never_compile(function: _F) -> _F:
    """Dynamo skips this function and all that it calls."""
    _unmarked[function.__code__] = True
    connect()
    return function


def transparent(function: _F) -> _F:
    """Dynamo skips this wrapper's frame, and treats the user's code that it calls as before."""
    _unmarked[function.__code__] = False
    connect()
    return function


def connect() -> None:
    """Apply the marks, if torch has been imported."""
    global is_dynamo_compiling, null_context
    torch = sys.modules.get("torch")
    if torch is None or not hasattr(torch, "compiler"):
        return
    is_dynamo_compiling = torch.compiler.is_dynamo_compiling
    if torch.__version__ < _FAITHFUL_NULL_CONTEXT:
        null_context = _Yielding
    try:
        frames = torch._C._dynamo.eval_frame
        while _unmarked:
            code, recursive = _unmarked.popitem()
            callees = frames._FrameAction.SKIP if recursive else frames._FrameAction.DEFAULT
            frames.set_code_exec_strategy(code, frames._FrameExecStrategy(frames._FrameAction.SKIP, callees))
    except AttributeError as error:
        _unmarked.clear()
        warn_once("spans may be missing between compiled graphs on this version of torch (%s)", error)
