"""Runs a function once a module has been imported, without importing it.

`otel-torch run` loads this in every Python process, so it needs nothing but the import system.
"""

from __future__ import annotations

import contextlib
import importlib.util
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def when_imported(name: str, callback: Callable[[ModuleType], object]) -> Callable[[], None]:
    """Call back now if the module is there, else right after its import. Returns a way to cancel."""
    watcher = _Watcher(name, callback)
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, watcher)
    return watcher.cancel


def when_fully_imported(name: str, callback: Callable[[ModuleType], object]) -> Callable[[], None]:
    """Like `when_imported`, but it also waits for a module that is in the middle of being imported.

    That happens when the module's own `import torch` is the first, since that is what installs our hooks.
    """
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec is None or not getattr(spec, "_initializing", False):
        return when_imported(name, callback)
    callbacks = [callback]

    class Watched(type(spec)):  # type: ignore[misc]
        def __setattr__(self, attribute: str, value: object) -> None:
            super().__setattr__(attribute, value)
            # The import system clears this flag as its last act, also after a failure.
            if attribute == "_initializing" and not value:
                self.__class__ = Watched.__base__
                if callbacks and name in sys.modules:
                    callbacks.pop()(sys.modules[name])

    spec.__class__ = Watched
    return callbacks.clear


class _Watcher:
    def __init__(self, name: str, callback: Callable[[ModuleType], object]) -> None:
        self._name = name
        self._callback = callback
        self._searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec

    def imported(self, module: ModuleType) -> None:
        if self in sys.meta_path:
            self.cancel()
            self._callback(sys.modules.get(self._name, module))  # a lazy package puts another in its place

    def cancel(self) -> None:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)


class _Loader:
    def __init__(self, loader: Any, watcher: _Watcher) -> None:
        self._loader = loader
        self._watcher = watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        # The module is left with its real loader.
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._watcher.imported(module)
