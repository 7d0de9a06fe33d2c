"""A callback for Lightning: `Trainer(callbacks=[OtelTorchCallback()])`."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Mapping
from typing import Any

from otel_torch.integrations._follower import SUMMARY_INTERVAL_S, Follower, add_hooks, guarded

__all__ = ["OtelTorchCallback"]


def _callback_classes() -> tuple[type, ...]:
    """Lightning comes under two names, and each refuses the other's callbacks."""
    packages = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
    found = [module for package, module in packages.items() if importlib.util.find_spec(package)]
    if not found:
        raise ModuleNotFoundError(f"{__name__} needs Lightning: pip install 'otel-torch[lightning]'")
    return tuple(importlib.import_module(module).Callback for module in found)


class OtelTorchCallback(*_callback_classes()):  # type: ignore[misc]
    """Traces a trainer, numbers steps by its `global_step`, and adds loss, learning rate and checkpoints.

    The timing summary goes to the trainer's loggers every `summary_interval` seconds, and at the end.
    """

    def __init__(self, *, summary_interval: float = SUMMARY_INTERVAL_S) -> None:
        self._follower = Follower(summary_interval)

    @guarded
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        add_hooks()

    @guarded
    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._follower.begin()
        self._follower.trace_saving(trainer, "save_checkpoint")

    @guarded
    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._follower.before_batch(trainer.global_step)

    @guarded
    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self._follower.note_rate(optimizer)

    @guarded
    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._follower.note_loss(outputs.get("loss") if isinstance(outputs, Mapping) else outputs)
        self._follower.after_batch(trainer.global_step)
        self._log_summary(trainer, final=False)

    @guarded
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._log_summary(trainer, final=True)

    @guarded
    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._follower.end()

    @guarded
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._follower.end()

    def _log_summary(self, trainer: Any, final: bool) -> None:
        """Straight to the loggers: `self.log` would put each number on the device."""
        if trainer.is_global_zero and trainer.loggers and (timings := self._follower.summary_if_due(final)):
            for logger in trainer.loggers:
                logger.log_metrics(timings, step=trainer.global_step)
