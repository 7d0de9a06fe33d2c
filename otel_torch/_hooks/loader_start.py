"""Pauses for a `DataLoader` starting its workers, or waking persistent ones for another epoch."""

from __future__ import annotations

from typing import Any

from torch.utils.data import dataloader

from otel_torch._hooks import pauses
from otel_torch._hooks.calls import spanning
from otel_torch._hooks.patches import Patches
from otel_torch._names import Cause
from otel_torch._settings import HookSettings
from otel_torch._tracing.spans import HostSpan

_SITE = pauses.pause_site("loader_start", Cause.LOADER_START)


def install(patches: Patches, settings: HookSettings) -> None:
    with_workers = dataloader._MultiProcessingDataLoaderIter
    patches.wrap(with_workers, "__init__", spanning(patches, _starting))
    patches.wrap(with_workers, "_reset", spanning(patches, _waking))


def _starting(args: tuple[Any, ...], kwargs: dict[str, Any]) -> HostSpan | None:
    return _pause(args[1] if args[1:] else kwargs["loader"], "")


def _waking(args: tuple[Any, ...], kwargs: dict[str, Any]) -> HostSpan | None:
    if kwargs.get("first_iter"):
        return None  # part of starting
    return _pause(args[1] if args[1:] else kwargs["loader"], "persistent ")


def _pause(loader: Any, adjective: str) -> HostSpan | None:
    if not pauses.holds_up_training():
        return None
    count = loader.num_workers
    return pauses.pause(_SITE, f"{count} {adjective}{'worker' if count == 1 else 'workers'}")
