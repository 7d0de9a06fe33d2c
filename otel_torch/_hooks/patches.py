"""One hook's changes to torch, and how to undo them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from otel_torch._common.compiling import transparent
from otel_torch._common.faults import report_fault, warn_once
from otel_torch._common.imports import when_fully_imported
from otel_torch._common.interrupts import reraise_interrupt

_ABSENT = object()


class Patches:
    def __init__(self) -> None:
        # A wrapper that somebody has wrapped or kept cannot be taken out. It must check this, and do nothing.
        self.active = True
        self._undo: list[Callable[[], object]] = []

    def __reduce__(self) -> tuple[type[Patches], tuple[()], dict[str, bool]]:
        """A wrapper that is pickled by value arrives as one that does nothing."""
        return Patches, (), {"active": False}

    def wrap(self, owner: object, name: str, make_wrapper: Callable[[Any], Callable[..., Any]]) -> Any:
        """Replace a function or method with `make_wrapper(original)`, which dynamo will not compile."""
        original = getattr(owner, name)
        wrapper = functools.update_wrapper(transparent(make_wrapper(original)), original)
        self.set(owner, name, wrapper)
        return wrapper

    def wrap_if_found(
        self, owner: type, name: str, make_wrapper: Callable[[Any], Callable[..., Any]]
    ) -> None:
        """Like `wrap`, for a framework's method that the hook's other parts can do without."""
        if hasattr(owner, name):
            self.wrap(owner, name, make_wrapper)
        else:
            package = owner.__module__.partition(".")[0]
            warn_once("this version of %s has no %s.%s, so that has no spans", package, owner.__name__, name)

    def set(self, owner: object, name: str, value: object) -> None:
        previous = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)

        def restore() -> None:
            if vars(owner).get(name) is value:
                delattr(owner, name) if previous is _ABSENT else setattr(owner, name, previous)

        self.on_undo(restore)

    def when_imported(self, module: str, patch: Callable[[Any], object]) -> None:
        """Patch a module once the application has imported it, so that we never pay for the import."""

        def guarded(imported: Any) -> None:
            try:
                patch(imported)
            except Exception as error:
                reraise_interrupt()
                package = module.partition(".")[0]
                warn_once("the hook in %s is off: it does not fit this %s (%s)", module, package, error)

        self.on_undo(when_fully_imported(module, guarded))

    def add_listener(self, owner: object, name: str, listener: object) -> None:
        """Add to a tuple of callbacks, which other threads may be going through."""
        setattr(owner, name, (*getattr(owner, name), listener))
        self.on_undo(lambda: setattr(owner, name, tuple(x for x in getattr(owner, name) if x != listener)))

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        self.active = False
        while self._undo:
            try:
                self._undo.pop()()
            except Exception:
                report_fault("removing a hook")


def class_that_defines(kind: type, method: str) -> type:
    """Or `kind`, if none does. A wrapper in a class that only inherits the method would hide a mixin's."""
    return next((base for base in kind.__mro__ if method in vars(base)), kind)
