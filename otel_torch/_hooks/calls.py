"""What hooks share: a span round a call, a guard, and a way inside torch's decorators."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import CellType
from typing import Any, TypeAlias, TypeVar

from otel_torch import _compiling
from otel_torch._compiling import never_compile, transparent
from otel_torch._faults import report_fault
from otel_torch._hooks.patches import Patches
from otel_torch._tracing.phases import OpenPhase, recover
from otel_torch._tracing.spans import Block

Function: TypeAlias = Callable[..., Any]
# Takes a call's arguments, and gives its span or None.
SpanFor: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], AbstractContextManager[Any] | None]
# The same for a phase, which has begun.
PhaseFor: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], OpenPhase | Block | None]
_Phase = TypeVar("_Phase")


def spanning(patches: Patches, span_for: SpanFor) -> Callable[[Function], Function]:
    """A maker of wrappers, for `Patches.wrap` or `wrap_inside`."""

    def wrap(function: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if _compiling.is_dynamo_compiling():
                return function(*args, **kwargs)
            span = guarded(span_for, args, kwargs) if patches.active else None
            if span is None:
                return function(*args, **kwargs)
            with span:
                return function(*args, **kwargs)

        return wrapper

    return wrap


def as_phase(function: Function, patches: Patches, phase_for: PhaseFor) -> Function:
    """Like `spanning`, for the calls of every step, where a `with` would be a tenth of their cost."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _compiling.is_dynamo_compiling():
            return function(*args, **kwargs)
        try:
            span = begin_phase(phase_for, args, kwargs) if patches.active else None
            if span is None:
                return function(*args, **kwargs)
            try:
                result = function(*args, **kwargs)
            except BaseException as error:
                end_phase(span, error)
                raise
            end_phase(span, None)
            return result
        except KeyboardInterrupt:
            recover()
            raise

    return wrapper


@never_compile
def begin_phase(phase_for: Callable[[Any, Any], _Phase | None], first: Any, second: Any) -> _Phase | None:
    try:
        return phase_for(first, second)
    except Exception:
        report_fault("starting a phase")
        return None


@never_compile
def end_phase(span: OpenPhase | Block, error: BaseException | None) -> None:
    span.close(error)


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
    if type(original) is not _StandIn:
        cell.cell_contents = _StandIn(original, transparent(make_wrapper(original)))
        patches.on_undo(lambda: setattr(cell, "cell_contents", original))


def wrapped_cell(decorated: Any) -> CellType:
    """Where one of torch's decorators keeps the function that it calls."""
    while "func" not in decorated.__code__.co_freevars or decorated.__globals__["__name__"][:6] != "torch.":
        decorated = decorated.__wrapped__
    cell: CellType = decorated.__closure__[decorated.__code__.co_freevars.index("func")]
    return cell


class _StandIn:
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
