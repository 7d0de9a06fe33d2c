"""Pauses for a `DataLoader` or torchdata's `StatefulDataLoader` starting its workers, or waking them."""

from __future__ import annotations

from typing import Any

from torch.utils.data import dataloader

from otel_torch._common.names import Cause
from otel_torch._config.settings import HookSettings
from otel_torch._hooks import pauses
from otel_torch._hooks.calls import spanning
from otel_torch._hooks.patches import Patches
from otel_torch._recording.spans import Block

_TEMPLATE = pauses.pause_template("loader_start", Cause.LOADER_START)


def install(patches: Patches, settings: HookSettings) -> None:
    def follow(with_workers: type) -> None:
        patches.wrap(with_workers, "__init__", spanning(patches, _starting))
        patches.wrap(with_workers, "_reset", spanning(patches, _waking))

    follow(dataloader._MultiProcessingDataLoaderIter)
    patches.when_imported(
        "torchdata.stateful_dataloader.stateful_dataloader",
        lambda module: follow(module._StatefulMultiProcessingDataLoaderIter),
    )


def _starting(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Block | None:
    return _pause(args[1] if args[1:] else kwargs["loader"], "")


def _waking(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Block | None:
    if kwargs.get("first_iter"):
        return None  # part of starting
    return _pause(args[1] if args[1:] else kwargs["loader"], "persistent ")


def _pause(loader: Any, adjective: str) -> Block | None:
    if not pauses.holds_up_training():
        return None
    count = loader.num_workers
    return pauses.pause(_TEMPLATE, f"{count} {adjective}{'worker' if count == 1 else 'workers'}")
