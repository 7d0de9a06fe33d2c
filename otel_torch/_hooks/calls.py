"""What hooks share: a span round a call, a guard, and a way inside torch's decorators."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import CellType
from typing import Any, TypeAlias

from otel_torch._common import compiling
from otel_torch._common.compiling import never_compile, transparent
from otel_torch._common.faults import report_fault
from otel_torch._hooks.patches import Patches
from otel_torch._recording import loop as loops
from otel_torch._recording.live_span import LiveSpan
from otel_torch._recording.loop import Loop
from otel_torch._recording.phases import end_phase, unwind

Function: TypeAlias = Callable[..., Any]
# Takes a call's arguments, and gives its span or None.
SpanFor: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], AbstractContextManager[Any] | None]
# Takes the thread's loop and a call's arguments, and begins a phase or gives None. Mark it `never_compile`.
BeginPhase: TypeAlias = Callable[[Loop, tuple[Any, ...], dict[str, Any]], LiveSpan | None]


def spanning(patches: Patches, span_for: SpanFor) -> Callable[[Function], Function]:
    """A maker of wrappers, for `Patches.wrap` or `wrap_inside`."""

    def wrap(function: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if compiling.is_dynamo_compiling():
                return function(*args, **kwargs)
            span = guarded(span_for, args, kwargs) if patches.active else None
            if span is None:
                return function(*args, **kwargs)
            with span:
                return function(*args, **kwargs)

        return wrapper

    return wrap


def as_phase(
    function: Function,
    patches: Patches,
    begin: BeginPhase,
    on_result: Callable[[LiveSpan, Any], None] | None = None,
) -> Function:
    """Like `spanning`, for the calls of every step. An exception at any point leaves no phase open."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if compiling.is_dynamo_compiling() or not patches.active:
            return function(*args, **kwargs)
        # Through its module, so that a wrapper can be pickled by value.
        loop = loops.this_thread.loop
        depth = len(loop.phases)
        try:
            try:
                span = begin(loop, args, kwargs)
            except Exception as fault:
                abandon_phase(loop, depth, fault)
                span = None
            result = function(*args, **kwargs)
            if span is not None:
                if on_result is not None:
                    on_result(span, result)
                end_phase(loop)
            return result
        except BaseException as error:
            unwind(loop, depth, error)
            raise

    return wrapper


@never_compile
def abandon_phase(loop: Loop, depth: int, fault: Exception) -> None:
    """Call it from `except Exception:` when beginning a phase has failed."""
    report_fault("starting a phase")
    unwind(loop, depth, fault)


@never_compile
def guarded(function: Function, *args: Any) -> Any:
    """Run a function of ours where neither dynamo nor the application can be troubled by it."""
    try:
        return function(*args)
    except Exception:
        report_fault(f"running the {function.__module__.removeprefix(f'{__package__}.')} hook")
        return None


def wrap_inside(patches: Patches, decorated: Any, make_wrapper: Callable[[Function], Function]) -> None:
    """Wrap the function that one of torch's decorators calls.

    The public name stays the same object, so it is traced under whatever name it was imported, and pickles.
    """
    cell = wrapped_cell(decorated)
    original = cell.cell_contents
    if type(original) is not _EqualWrapper:
        cell.cell_contents = _EqualWrapper(original, transparent(make_wrapper(original)))
        patches.on_undo(lambda: setattr(cell, "cell_contents", original))


def wrapped_cell(decorated: Any) -> CellType:
    """Where one of torch's decorators keeps the function that it calls."""
    while "func" not in decorated.__code__.co_freevars or decorated.__globals__["__name__"][:6] != "torch.":
        decorated = decorated.__wrapped__
    cell: CellType = decorated.__closure__[decorated.__code__.co_freevars.index("func")]
    return cell


class _EqualWrapper:
    """Equal to the function that it replaces, since `fully_shard` keys each module's state by that."""

    def __init__(self, original: Function, wrapper: Function) -> None:
        functools.update_wrapper(self, original)
        self._original = original
        self._wrapper = wrapper

    @transparent
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(*args, **kwargs)

    def __reduce__(self) -> tuple[Function, tuple[object, ...]]:
        """A class that is pickled by value takes the original along, and nothing of ours."""
        return operator.getitem, ((self._original,), 0)

    def __eq__(self, other: object) -> bool:
        return other is self or other == self._original

    def __hash__(self) -> int:
        return hash(self._original)
