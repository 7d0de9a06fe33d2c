"""Makes a fetch of each `next` on any source of batches, such as one that a named function returns."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

from torch.utils.data import dataloader

from otel_torch._common import compiling
from otel_torch._common.compiling import never_compile, transparent
from otel_torch._hooks.batches import note_batch
from otel_torch._hooks.calls import BeginPhase, Function, as_phase, guarded
from otel_torch._hooks.data import begin_fetch, begin_next
from otel_torch._hooks.patches import Patches, class_that_defines
from otel_torch._recording.live_span import LiveSpan
from otel_torch._recording.loop import this_thread
from otel_torch._recording.phases import found_no_batch

# An object that can be iterated is still one batch if it has one of these, as arrays and graphs do.
_BATCH_METHODS = ("__array__", "keys", "to")
_TORCH_LOADERS = (dataloader.DataLoader, dataloader._BaseDataLoaderIter)


class BatchSources:
    """A source of a class written in Python stays the same object, so `len` and its other methods still work.

    Its class is patched, and the patch passes over every instance that was not given to `follow`.
    """

    def __init__(self, patches: Patches, begin: BeginPhase = begin_next) -> None:
        self._patches, self._begin = patches, begin
        self._followed: dict[int, weakref.ref[Any]] = {}  # by id, since a source need not be hashable
        self._patched: set[tuple[type, str]] = set()
        self._send = self._as_fetch(lambda batches, sent: batches.send(sent))

    def __reduce__(self) -> tuple[type[BatchSources], tuple[Patches]]:
        return BatchSources, (self._patches,)

    def as_data(self, function: Any) -> Function:
        """Wrap a function that returns one batch, or a source of them."""
        if inspect.isgeneratorfunction(function):

            def each_batch(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
                return (yield from self._each_sent(function(*args, **kwargs)))

            return functools.update_wrapper(transparent(each_batch), function)
        call = transparent(as_phase(function, self._patches, begin_fetch, _note_result))
        return functools.update_wrapper(transparent(self.following(call)), function)

    def following(self, function: Function) -> Function:
        """Wrap a function so that the sources that it returns are followed."""

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            if compiling.is_dynamo_compiling() or not self._patches.active:
                return result
            replacement = guarded(self._follow, result)
            return result if replacement is None else replacement

        return wrapper

    @never_compile
    def _follow(self, source: Any) -> Iterator[Any] | None:
        """Returns an iterator to use in its place, if the source itself cannot be patched."""
        if not _is_source(source) or isinstance(source, _TORCH_LOADERS):
            return None
        if inspect.isgenerator(source):
            return self._each_sent(source)
        is_iterator = isinstance(source, Iterator)
        name = "__next__" if is_iterator else "__iter__"
        owner = class_that_defines(type(source), name)
        if not (inspect.isfunction(vars(owner)[name]) and hasattr(source, "__weakref__")):
            return self._each_next(source) if is_iterator else None
        # The callback runs no Python, which could lose a signal handler's exception.
        self._followed[id(source)] = weakref.ref(source, functools.partial(self._followed.pop, id(source)))
        if (owner, name) not in self._patched:
            self._patched.add((owner, name))
            self._patches.wrap(
                owner, name, self._if_followed(self._as_fetch if is_iterator else self.following)
            )
        return None

    def _as_fetch(self, fetch: Function) -> Function:
        return transparent(as_phase(fetch, self._patches, self._begin, note_batch))

    def _if_followed(self, trace: Callable[[Function], Function]) -> Callable[[Function], Function]:
        def wrap(method: Function) -> Function:
            traced = transparent(trace(method))
            return lambda source: (traced if id(source) in self._followed else method)(source)

        return wrap

    @transparent
    def _each_sent(self, batches: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """It never closes `batches`, which a function may return again at its next call."""
        sent = None
        while True:
            try:
                sent = yield self._send(batches, sent)
            except StopIteration as stop:
                return stop.value

    @transparent
    def _each_next(self, batches: Iterator[Any]) -> Iterator[Any]:
        # A generator can be followed through a weak reference, and most built-in iterators cannot.
        return self._each_sent(batch for batch in batches)


def _is_source(result: object) -> bool:
    if not isinstance(result, Iterable) or isinstance(result, (Sequence, Mapping, Set)):
        return False
    is_batch = _holds_only_tensors(result) or any(hasattr(type(result), name) for name in _BATCH_METHODS)
    return isinstance(result, Iterator) or not is_batch


def _holds_only_tensors(result: object) -> bool:
    """True of a dataclass that is a batch. One that is a loader also holds settings, such as a size."""
    if not dataclasses.is_dataclass(result):
        return False
    values = [getattr(result, field.name, None) for field in dataclasses.fields(result)]
    return bool(values) and all(value is None or hasattr(type(value), "__array__") for value in values)


@never_compile
def _note_result(span: LiveSpan, result: object) -> None:
    if guarded(_is_source, result):
        found_no_batch(this_thread.loop, span)
    else:
        note_batch(span, result)
