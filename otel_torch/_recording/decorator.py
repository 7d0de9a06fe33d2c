"""`traced`: a span for each call of a function, coroutine or generator.

Wrappers hold only plain data and modules, so that a decorated function can be pickled by value.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator, Mapping
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Any, TypeVar, overload

from opentelemetry.context import Context

from otel_torch._common import compiling
from otel_torch._common.attributes import clean_attributes
from otel_torch._common.compiling import never_compile, transparent
from otel_torch._recording import spans, tracer
from otel_torch._recording.context import attach, detach, get_context

_F = TypeVar("_F", bound=Callable[..., Any])
# Gives the span of one call.
_NewSpan = Callable[[], AbstractContextManager[Any]]


@overload
def traced(name: _F, /) -> _F: ...
@overload
def traced(
    name: str | None = None,
    attributes: Mapping[str, Any] | None = None,
    *,
    device: object = None,
    memory: bool = False,
) -> Callable[[_F], _F]: ...
def traced(
    name: Any = None,
    attributes: Mapping[str, Any] | None = None,
    *,
    device: object = None,
    memory: bool = False,
) -> Any:
    """Trace each call. Use it bare, or with a name and the arguments of `span`.

    The default name is `__qualname__`. A generator's span lasts until it is exhausted or closed.
    """
    if attributes is not None and not isinstance(attributes, Mapping):
        raise TypeError(f"attributes accepts a mapping, not {type(attributes).__name__}")

    def decorate(function: Any, label: str | None = name) -> Any:
        if isinstance(function, (staticmethod, classmethod)):
            return type(function)(decorate(function.__func__, label))
        if isinstance(function, type) or not callable(function):
            raise TypeError(f"traced accepts a function or a name, not {function!r}")
        label = label or getattr(function, "__qualname__", type(function).__qualname__)
        wrap = next((wrap for is_kind, wrap in _SUSPENDING if is_kind(function)), _function)
        # While one is suspended, others queue work on the device.
        clock = "cpu" if device is None and wrap is not _function else device
        given = clean_attributes(attributes) or None
        wrapper = wrap(
            function, functools.partial(spans.span, str(label), given, device=clock, memory=memory)
        )
        # A callable object's `__dict__` is its state, which a copy would freeze.
        updated = ("__dict__",) if inspect.isroutine(function) else ()
        return functools.update_wrapper(transparent(wrapper), function, updated=updated)

    return decorate if name is None or isinstance(name, str) else decorate(name, None)


def _function(function: Any, new_span: _NewSpan) -> Any:
    # TorchScript reads the wrapped function's source, but looks its names up in the wrapper. So the wrapper
    # takes that function's globals, and keeps its own needs in cells whose names hide nobody's.
    _otel_function, _otel_new_span = function, new_span
    _otel_compiling, _otel_tracer = compiling, tracer

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _otel_compiling.is_dynamo_compiling() or not (
            _otel_tracer.process.tracer or _otel_tracer.process.wake
        ):
            return _otel_function(*args, **kwargs)
        with _otel_new_span():
            return _otel_function(*args, **kwargs)

    return FunctionType(
        wrapper.__code__, getattr(function, "__globals__", globals()), closure=wrapper.__closure__
    )


def _coroutine(function: Any, new_span: _NewSpan) -> Any:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        with new_span():
            return await function(*args, **kwargs)

    return wrapper


class _Resumed:
    """A generator's own context: current while it runs, and never while its consumer does."""

    @never_compile
    def __init__(self, new_span: _NewSpan) -> None:
        self._context: Context = get_context()
        self._block = new_span()
        self._block.__enter__()
        if isinstance(self._block, spans.Block):
            self._context = get_context()
            self._block.leave()

    @never_compile
    def __enter__(self) -> None:
        self._token = attach(self._context)

    @never_compile
    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._context = get_context()
        detach(self._token)
        if error is not None:
            self._block.__exit__(kind, error, traceback)


def _generator(function: Any, new_span: _NewSpan) -> Any:
    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        generator = function(*args, **kwargs)
        if compiling.is_dynamo_compiling() or not tracer.active():
            return (yield from generator)
        resumed = _Resumed(new_span)
        resume, given = generator.send, None
        while True:
            try:
                with resumed:
                    # Popped from a list, so that this frame does not keep a batch alive.
                    item = [resume(given)]
            except StopIteration as stop:
                return stop.value
            finally:
                given = None
            try:
                resume, given = generator.send, (yield item.pop())
            except BaseException as error:
                resume, given = generator.throw, error

    return wrapper


def _async_generator(function: Any, new_span: _NewSpan) -> Any:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        generator = function(*args, **kwargs)
        resumed = _Resumed(new_span)
        resume, given = generator.asend, None
        while True:
            try:
                with resumed:
                    item = [await resume(given)]
            except StopAsyncIteration:
                return
            finally:
                given = None
            try:
                resume, given = generator.asend, (yield item.pop())
            except BaseException as error:
                resume, given = generator.athrow, error

    return wrapper


_SUSPENDING = (
    (inspect.iscoroutinefunction, _coroutine),
    (inspect.isgeneratorfunction, _generator),
    (inspect.isasyncgenfunction, _async_generator),
)
