"""One hook's changes to torch, and how to undo them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from otel_torch._compiling import transparent
from otel_torch._faults import report_fault, warn_once
from otel_torch._imports import when_imported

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
                warn_once("the hook in %s is off: it does not fit this torch (%s)", module, error)

        self.on_undo(when_imported(module, guarded))

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        self.active = False
        while self._undo:
            try:
                self._undo.pop()()
            except Exception:
                report_fault("removing a hook")
