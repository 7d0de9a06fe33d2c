"""Weak references that lose no interrupt, as the standard library's can in their callbacks."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, TypeVar

from otel_torch._common.compiling import never_compile
from otel_torch._common.interrupts import as_callback

_K = TypeVar("_K")
_V = TypeVar("_V")

_watches: dict[weakref.ref[Any], None] = {}


def when_freed(watched: object, function: Callable[[], object]) -> None:
    """Like `weakref.finalize`, which would lose an interrupt. It does not run at exit."""
    is_finalizing = sys.is_finalizing  # by then, a module's globals may be None

    @never_compile
    def run() -> None:
        if not is_finalizing():
            _watches.pop(key, None)
            function()

    key = _Identity(watched, as_callback(run, once=True))
    _watches[key] = None


class _Identity(weakref.ref[Any]):
    """One object may be watched several times, and need not be hashable."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__


class WeakKeyDict(MutableMapping[_K, _V]):
    """Like `weakref.WeakKeyDictionary`, but it runs no Python when a key is freed."""

    def __init__(self) -> None:
        self._items: dict[weakref.ref[_K], _V] = {}

    def __getitem__(self, key: _K) -> _V:
        return self._items[weakref.ref(key)]

    def get(self, key: _K) -> _V | None:  # type: ignore[override]
        return self._items.get(weakref.ref(key))

    def __setitem__(self, key: _K, value: _V) -> None:
        self._items[weakref.ref(key, self._items.pop)] = value

    def __delitem__(self, key: _K) -> None:
        del self._items[weakref.ref(key)]

    def __iter__(self) -> Iterator[_K]:
        return iter([key for reference in list(self._items) if (key := reference()) is not None])

    def values_now(self) -> list[_V]:
        """The values, without bringing any key back to life on this thread."""
        return list(self._items.values())

    def clear(self) -> None:
        self._items.clear()

    def __len__(self) -> int:
        return len(self._items)
