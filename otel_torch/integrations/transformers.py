"""A callback for the Hugging Face `Trainer`: `Trainer(..., callbacks=[OtelTorchCallback()])`."""

from __future__ import annotations

import sys
import traceback
from typing import Any

try:
    from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback
except ModuleNotFoundError as error:
    if error.name != "transformers":
        raise
    raise ModuleNotFoundError(
        f"{__name__} needs Transformers: pip install 'otel-torch[transformers]'"
    ) from None

from otel_torch.integrations._follower import SUMMARY_INTERVAL_S, Follower, add_hooks, guarded

__all__ = ["OtelTorchCallback"]


class OtelTorchCallback(TrainerCallback):
    """Traces a trainer, numbers steps by its `global_step`, and adds loss, learning rate and checkpoints.

    The timing summary goes to the trainer's loggers along with its own logs, at most every
    `summary_interval` seconds, and at the end.
    """

    def __init__(self, *, summary_interval: float = SUMMARY_INTERVAL_S) -> None:
        self._follower = Follower(summary_interval)

    @guarded
    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        add_hooks()

    @guarded
    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._follower.begin()
        if trainer := _calling_trainer():
            self._follower.take_losses_from(trainer, "training_step")
            self._follower.trace_saving(trainer, "_save_checkpoint")

    @guarded
    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._follower.before_batch(state.global_step)

    @guarded
    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._follower.note_rate(kwargs.get("optimizer"))

    @guarded
    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._follower.after_batch(state.global_step)

    @guarded
    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # By `on_train_end` the loggers have closed. This is the last log before it.
        final = "train_runtime" in (kwargs.get("logs") or {})
        timings = self._follower.summary_if_due(final) if state.is_world_process_zero else {}
        if timings and (trainer := _calling_trainer()):
            for callback in trainer.callback_handler.callbacks:
                if not isinstance(callback, (OtelTorchCallback, PrinterCallback, ProgressCallback)):
                    callback.on_log(args, state, control, **{**kwargs, "logs": dict(timings)})

    @guarded
    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._follower.end()


def _calling_trainer() -> Trainer | None:
    """A callback is told neither a step's loss nor who the loggers are, nor given the trainer that knows."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if isinstance(caller := frame.f_locals.get("self"), Trainer):
            return caller
    return None
