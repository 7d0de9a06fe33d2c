"""`spans=`: traces functions by name, without their being edited."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import functools
import inspect
import multiprocessing
import sys
import weakref
from collections.abc import Callable, Generator
from pathlib import Path
from types import ModuleType
from typing import Any

from otel_torch._cluster.identity import is_starting_child
from otel_torch._compiling import transparent
from otel_torch._faults import report_fault, warn_once
from otel_torch._hooks.data import as_fetch
from otel_torch._hooks.patches import Patches
from otel_torch._imports import when_imported
from otel_torch._names import Phase
from otel_torch._settings import HookSettings
from otel_torch._tracing.decorator import traced
from otel_torch._tracing.tracer import process
from otel_torch._values import SpanTarget


def install(patches: Patches, settings: HookSettings) -> None:
    missing = set(settings.spans)

    def report() -> None:
        # A launcher or a loader's worker need not have them.
        if process.has_traced and multiprocessing.parent_process() is None:
            for target in sorted(missing):
                warn_once("%s:%s was never found, so it has no spans", target.module, target.qualname)

    def attempt(target: SpanTarget, module: ModuleType) -> None:
        try:
            if patches.active and _patch(target, module, patches):
                missing.discard(target)
        except Exception:
            report_fault(f"tracing {target.module}:{target.qualname}")

    def arrive(target: SpanTarget, module: ModuleType) -> None:
        name = target.qualname.partition(".")[0]
        undefined = isinstance(vars(module).get(name, _NotYetDefined()), _NotYetDefined)
        if undefined and _is_running(module) and not hasattr(builtins, name):
            _when_defined(module, name, lambda: attempt(target, module), patches)
        else:
            attempt(target, module)

    for target in settings.spans:
        main = sys.modules["__mp_main__" if is_starting_child() else "__main__"]
        if target.module in ("__main__", Path(getattr(main, "__file__", None) or "").stem):
            arrive(target, main)
        else:
            patches.on_undo(when_imported(target.module, functools.partial(arrive, target)))
    atexit.register(report)
    patches.on_undo(lambda: atexit.unregister(report))
    patches.on_undo(report)


def _is_running(module: ModuleType) -> bool:
    return module.__name__ in ("__main__", "__mp_main__") or getattr(module.__spec__, "_initializing", False)


class _NotYetDefined:
    """Holds a name in a running module. The statement that defines the name frees it, which tells us."""


def _when_defined(module: ModuleType, name: str, callback: Callable[[], None], patches: Patches) -> None:
    """Unlike a trace function, this costs the script nothing and leaves debuggers alone."""
    held = vars(module).setdefault(name, _NotYetDefined())
    weakref.finalize(held, callback).atexit = False
    patches.on_undo(lambda: isinstance(vars(module).get(name), _NotYetDefined) and vars(module).pop(name))


def _patch(target: SpanTarget, module: ModuleType, patches: Patches) -> bool:
    *path, name = target.qualname.split(".")
    try:
        owner = functools.reduce(getattr, path, module)
        original = inspect.getattr_static(owner, name)
    except AttributeError:
        return False
    function = original.__func__ if isinstance(original, (staticmethod, classmethod)) else original
    if not (inspect.isroutine(function) and callable(function)):
        # Whoever uses a class or a callable object needs more of it than its call.
        warn_once("%s:%s is not a function, so it has no spans", target.module, target.qualname)
        return True
    wrapper = _as_data(function, patches) if target.name == Phase.DATA else traced(target.name)(function)
    for method in ("cache_clear", "cache_info"):
        if hasattr(function, method):
            setattr(wrapper, method, getattr(function, method))
    patches.set(owner, name, wrapper if function is original else type(original)(wrapper))
    # Those that have imported it by name.
    for other in list(sys.modules.values()) if not path else ():
        if type(other) is ModuleType and vars(other).get(name) is original:
            patches.set(other, name, wrapper)
    return True


def _as_data(function: Any, patches: Patches) -> Any:
    if not inspect.isgeneratorfunction(function):
        return functools.update_wrapper(transparent(as_fetch(function, patches, False)), function)
    fetch = transparent(as_fetch(lambda batches, sent: batches.send(sent), patches, True))

    @functools.wraps(function)
    def each_batch(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        with contextlib.closing(function(*args, **kwargs)) as batches:
            sent = None
            while True:
                try:
                    sent = yield fetch(batches, sent)
                except StopIteration as stop:
                    return stop.value

    return transparent(each_batch)
