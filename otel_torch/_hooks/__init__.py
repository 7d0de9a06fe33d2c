"""Hooks in torch, one module each, with a function `install(patches, settings)`.

Almost all rest on torch's private names. Where one has gone, that hook is turned off with one warning.
"""

from __future__ import annotations

import importlib
import threading

from otel_torch._common import compiling
from otel_torch._common.faults import warn_once
from otel_torch._common.interrupts import reraise_interrupt
from otel_torch._config.parsers import HOOK_NAMES
from otel_torch._config.settings import HookSettings
from otel_torch._hooks.patches import Patches

_lock = threading.RLock()
_installed: dict[str, Patches] = {}
_unavailable: dict[str, str] = {}
_settings: HookSettings | None = None


def install(settings: HookSettings) -> None:
    global _settings
    # First, since under `otel-torch run` importing it installs the hooks.
    importlib.import_module("torch")
    with _lock:
        if settings == _settings:
            return
        uninstall()
        compiling.connect()
        for name in _wanted(settings):
            patches = Patches()
            try:
                importlib.import_module(f"{__name__}.{name}").install(patches, settings)
            except Exception as error:
                patches.undo()
                reraise_interrupt()
                _unavailable[name] = f"{type(error).__name__}: {error}"
                warn_once("the %s hook is off: it does not fit this torch (%s)", name, _unavailable[name])
            else:
                _installed[name] = patches
        _settings = settings


def uninstall() -> None:
    global _settings
    with _lock:
        while _installed:
            _installed.popitem()[1].undo()
        _unavailable.clear()
        _settings = None


def installed() -> bool:
    return _settings is not None


def unavailable() -> dict[str, str]:
    """The hooks that do not fit this torch, and why. It tries them if they are not installed."""
    with _lock:
        if _settings is not None:
            return dict(_unavailable)
        install(HookSettings(depth=1, ops=True))
        found = dict(_unavailable)
        uninstall()
        return found


def _wanted(settings: HookSettings) -> list[str]:
    optional = {"submodules": settings.depth, "ops": settings.ops, "functions": settings.spans}
    return [name for name in HOOK_NAMES if name not in settings.skip] + [
        n for n, on in optional.items() if on
    ]
