"""What the callbacks share. The training thread runs all of it.

A callback opens no step of its own. The hooks find the steps, as they do without it, and it adds what only
the trainer knows. So nothing is traced twice, and an exception in the trainer leaves nothing open.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from otel_torch import _api, _hooks, _runtime
from otel_torch._clocks.scalars import read_later
from otel_torch._common import compiling, names
from otel_torch._common.compiling import never_compile, transparent
from otel_torch._common.faults import report_fault
from otel_torch._common.step_values import TRAINER_LOSS, Reading
from otel_torch._config import parsers
from otel_torch._config.settings import Option
from otel_torch._hooks.calls import spanning
from otel_torch._hooks.checkpoint import checkpoint_pause
from otel_torch._hooks.patches import Patches
from otel_torch._recording.ending import close_finished_step
from otel_torch._recording.steps import set_step
from otel_torch._recording.tracer import process
from otel_torch._recording.values import log_values

_P = ParamSpec("_P")
_T = TypeVar("_T")

SUMMARY_INTERVAL_S = 60.0
_INTERVAL = Option("summary_interval", parsers.seconds, "seconds above 0, or inf")
# Loggers draw a chart for each key, and some make a request for each.
_LOGGED_COLUMNS = ("/mean_ms", "/p99_ms", "/share", "_per_s", "/mfu")


def guarded(hook: Callable[_P, None]) -> Callable[_P, None]:
    """Keeps a callback's faults from the trainer, and its code from `torch.compile`."""
    never_compile(hook)

    @functools.wraps(hook)
    @transparent
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> None:
        if compiling.is_dynamo_compiling():
            return
        try:
            hook(*args, **kwargs)
        except Exception:
            report_fault(f"following the trainer's {hook.__name__}")

    return wrapper


def add_hooks() -> None:
    """Those that the script or `otel-torch run` asked for stay as they are."""
    if not _hooks.installed():
        _api.instrument()


class Follower:
    """Follows one trainer at a time. Outside training it is plain data, since spawned ranks get a pickle."""

    def __init__(self, summary_interval: float) -> None:
        self._interval = _INTERVAL.read(summary_interval, _INTERVAL.name)
        self._summary_at = 0.0
        self._patches = Patches()
        self._number: int | None = None
        self._rate: Reading | None = None

    def begin(self) -> None:
        self.end()
        add_hooks()
        if process.tracer is not None:
            close_finished_step(process.tracer)  # or an earlier loop's last step could take our first number
        self._patches = Patches()
        self._summary_at = time.monotonic() + self._interval

    def end(self) -> None:
        self._patches.undo()
        self._number = self._rate = None

    def trace_saving(self, trainer: object, method: str) -> None:
        """Neither framework has a hook for both ends of a checkpoint."""
        saving = spanning(self._patches, lambda *_: checkpoint_pause("save_checkpoint", None))
        self._patches.wrap(trainer, method, saving)

    def take_losses_from(self, trainer: object, method: str) -> None:
        def wrap(run_batch: Callable[_P, _T]) -> Callable[_P, _T]:
            def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _T:
                loss = run_batch(*args, **kwargs)
                self.note_loss(loss)
                return loss

            return wrapper

        self._patches.wrap(trainer, method, wrap)

    def before_batch(self, global_step: int) -> None:
        if global_step != self._number:
            self._number, self._rate = global_step, None
            set_step(global_step)

    @guarded
    def note_loss(self, loss: object) -> None:
        """Takes a batch's loss as it was back-propagated, so already divided for accumulation."""
        if process.tracer is not None and (reading := read_later(loss)) is not None:
            log_values(process.tracer, {TRAINER_LOSS: reading})

    def note_rate(self, optimizer: Any) -> None:
        """Of several optimizers or groups, the first one's."""
        groups = getattr(optimizer, "param_groups", None)
        if groups and self._rate is None and process.tracer is not None:
            self._rate = read_later(groups[0].get("lr"))

    def after_batch(self, global_step: int) -> None:
        if global_step != self._number and process.tracer is not None and self._rate is not None:
            log_values(process.tracer, {names.LEARNING_RATE: self._rate})

    def summary_if_due(self, final: bool) -> dict[str, float]:
        """Only the final one waits for the last steps to be counted."""
        if not final and time.monotonic() < self._summary_at:
            return {}
        self._summary_at = time.monotonic() + self._interval
        flat = (_api.summary() if final else _runtime.summary_so_far()).as_dict()
        return {f"otel_torch/{key}": value for key, value in flat.items() if key.endswith(_LOGGED_COLUMNS)}
