"""What the callbacks share. The training thread runs all of it but `_Notes.attributes`, the pipeline's.

A callback opens no step of its own. The hooks find the steps, as they do without it, and it adds what only
the trainer knows. So nothing is traced twice, and an exception in the trainer leaves nothing open.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from otel_torch import _api, _compiling, _hooks, _names, _runtime, _values
from otel_torch._compiling import never_compile, transparent
from otel_torch._faults import report_fault
from otel_torch._finished import Attributes
from otel_torch._hooks.calls import spanning
from otel_torch._hooks.patches import Patches
from otel_torch._hooks.pauses import pause, pause_site
from otel_torch._settings import Option
from otel_torch._tracing.ending import rest_this_thread
from otel_torch._tracing.steps import set_step
from otel_torch._tracing.tracer import process, this_thread
from otel_torch.integrations._readings import Reading, read_later

_P = ParamSpec("_P")
_T = TypeVar("_T")

SUMMARY_INTERVAL_S = 60.0
_INTERVAL = Option("summary_interval", _values.seconds, "seconds above 0, or inf")
# Loggers draw a chart for each key, and some make a request for each.
_LOGGED_COLUMNS = ("/mean_ms", "/p99_ms", "/share")
_CHECKPOINT = pause_site("save_checkpoint", _names.Cause.CHECKPOINT)


def guarded(hook: Callable[_P, None]) -> Callable[_P, None]:
    """Keeps a callback's faults from the trainer, and its code from `torch.compile`."""
    never_compile(hook)

    @functools.wraps(hook)
    @transparent
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> None:
        if _compiling.is_dynamo_compiling():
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


class _Notes:
    """One step's loss, as a share for each of its batches, and its learning rate."""

    def __init__(self) -> None:
        self.losses: list[Reading | None] = []
        self.rate: Reading | None = None

    def attributes(self) -> Attributes:
        found = {}
        shares = [reading and reading() for reading in self.losses]
        if shares and None not in shares:
            found[_names.LOSS] = sum(share or 0.0 for share in shares)
        if self.rate and (rate := self.rate()) is not None:
            found[_names.LEARNING_RATE] = rate
        return found


class Follower:
    """Follows one trainer at a time. Outside training it is plain data, since spawned ranks get a pickle."""

    def __init__(self, summary_interval: float) -> None:
        self._interval = _INTERVAL.read(summary_interval, _INTERVAL.name)
        self._summary_at = 0.0
        self._patches = Patches()
        self._number: int | None = None
        self._notes = _Notes()

    def begin(self) -> None:
        self.end()
        add_hooks()
        if process.tracer is not None:
            rest_this_thread(process.tracer)  # or an earlier loop's last step could take our first number
        self._patches = Patches()
        self._summary_at = time.monotonic() + self._interval

    def end(self) -> None:
        self._patches.undo()
        self._number, self._notes = None, _Notes()

    def trace_saving(self, trainer: object, method: str) -> None:
        """Neither framework has a hook for both ends of a checkpoint."""
        self._patches.wrap(trainer, method, spanning(self._patches, lambda *_: pause(_CHECKPOINT, None)))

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
            self._number, self._notes = global_step, _Notes()
            set_step(global_step)

    @guarded
    def note_loss(self, loss: object) -> None:
        """Takes a batch's loss as it was back-propagated, so already divided for accumulation."""
        if loss is not None and process.tracer is not None:
            self._notes.losses.append(read_later(loss))

    def note_rate(self, optimizer: Any) -> None:
        """Of several optimizers or groups, the first one's."""
        groups = getattr(optimizer, "param_groups", None)
        if groups and self._notes.rate is None and process.tracer is not None:
            self._notes.rate = read_later(groups[0].get("lr"))

    def after_batch(self, global_step: int) -> None:
        loop = this_thread.loop
        if global_step != self._number and loop is not None and loop.passes.step is not None:
            loop.passes.step.late_attributes = self._notes.attributes

    def summary_if_due(self, final: bool) -> dict[str, float]:
        """Only the final one waits for the last steps to be counted."""
        if not final and time.monotonic() < self._summary_at:
            return {}
        self._summary_at = time.monotonic() + self._interval
        flat = (_api.summary() if final else _runtime.summary_so_far()).as_dict()
        return {f"otel_torch/{key}": value for key, value in flat.items() if key.endswith(_LOGGED_COLUMNS)}
