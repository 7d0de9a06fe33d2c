"""`spans=`: traces functions by name, without their being edited."""

from __future__ import annotations

import atexit
import builtins
import functools
import inspect
import multiprocessing
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from otel_torch._cluster.identity import is_starting_child
from otel_torch._common.faults import report_fault, warn_once
from otel_torch._common.imports import when_imported
from otel_torch._common.names import Phase
from otel_torch._common.weak import when_freed
from otel_torch._config.parsers import SpanTarget
from otel_torch._config.settings import HookSettings
from otel_torch._hooks.patches import Patches
from otel_torch._hooks.sources import BatchSources
from otel_torch._recording.decorator import traced
from otel_torch._recording.tracer import process


def install(patches: Patches, settings: HookSettings) -> None:
    missing, sources = set(settings.spans), BatchSources(patches)

    def report() -> None:
        # A launcher or a loader's worker need not have them.
        if process.has_traced and multiprocessing.parent_process() is None:
            for target in sorted(missing):
                warn_once("%s:%s was never found, so it has no spans", target.module, target.qualname)

    def attempt(target: SpanTarget, module: ModuleType) -> None:
        try:
            if patches.active and target in missing and _patch(target, module, patches, sources):
                missing.discard(target)
        except Exception:
            report_fault(f"tracing {target.module}:{target.qualname}")

    def arrive(target: SpanTarget, module: ModuleType) -> None:
        name = target.qualname.partition(".")[0]
        undefined = isinstance(vars(module).get(name, _NotYetDefined()), _NotYetDefined)
        if undefined and _is_running(module) and not hasattr(builtins, name):
            _when_defined(module, name, lambda: attempt(target, module), patches)
            if getattr(module.__spec__, "_initializing", False):
                patches.when_imported(target.module, functools.partial(look_again, target, name))
        else:
            attempt(target, module)

    def look_again(target: SpanTarget, name: str, module: ModuleType) -> None:
        """No statement defines a name that is exported lazily, and what holds its place would hide it."""
        _stop_holding(module, name)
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
    when_freed(held, callback)
    patches.on_undo(lambda: _stop_holding(module, name))


def _stop_holding(module: ModuleType, name: str) -> None:
    if isinstance(vars(module).get(name), _NotYetDefined):
        del vars(module)[name]


def _patch(target: SpanTarget, module: ModuleType, patches: Patches, sources: BatchSources) -> bool:
    *path, name = target.qualname.split(".")
    try:
        owner = functools.reduce(getattr, path, module)
        # A package may export the name lazily, through its `__getattr__`.
        original = getattr(owner, name) if inspect.ismodule(owner) else inspect.getattr_static(owner, name)
    except AttributeError:
        return False
    function = original.__func__ if isinstance(original, (staticmethod, classmethod)) else original
    if not (inspect.isroutine(function) and callable(function)):
        # Whoever uses a class or a callable object needs more of it than its call.
        warn_once("%s:%s is not a function, so it has no spans", target.module, target.qualname)
        return True
    wrapper = sources.as_data(function) if target.name == Phase.DATA else traced(target.name)(function)
    for method in ("cache_clear", "cache_info"):
        if hasattr(function, method):
            setattr(wrapper, method, getattr(function, method))
    patches.set(owner, name, wrapper if function is original else type(original)(wrapper))
    # Those that have imported it by name.
    for other in list(sys.modules.values()) if not path else ():
        if type(other) is ModuleType and vars(other).get(name) is original:
            patches.set(other, name, wrapper)
    return True
