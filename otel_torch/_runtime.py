"""Wires the parts together: start, flush, fork and shutdown.

A `Run` lasts as long as its id. `configure` may give it new settings, and with them a new pipeline.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import time
from collections import Counter
from typing import Any

from otel_torch import _compiling, _faults, _launched, _logging, _notebook
from otel_torch._analysis.summary import Summary
from otel_torch._analysis.totals import Totals
from otel_torch._cluster import identity
from otel_torch._export.delivery import Delivery
from otel_torch._export.metrics import Metrics
from otel_torch._imports import when_imported
from otel_torch._pipeline.pipeline import Pipeline
from otel_torch._settings import Settings, sdk_disabled
from otel_torch._tracing import ending
from otel_torch._tracing.tracer import Tracer, process

EXIT_TIMEOUT_S = 5.0
# A loader waits for its workers at the end of each epoch.
_HELPER_EXIT_TIMEOUT_S = 0.5
_HANDED_DOWN = "otel_torch.settings"


class Run:
    def __init__(self, settings: Settings, delivery: Delivery) -> None:
        self.tracer = Tracer(settings, identity.Identity(settings))
        self.totals = Totals()
        self.left_out: Counter[str] = Counter()
        self.running = False
        self.start(settings, delivery)

    def start(self, settings: Settings, delivery: Delivery) -> None:
        self.settings, self.delivery = settings, delivery
        self.tracer.apply(settings)
        self.tracer.identity.apply(settings)
        self.tracer.destinations_sample = delivery.samples
        self._metrics = Metrics(settings, lambda: pipeline.stats())
        observers = [self.totals.add, self._metrics.observe]
        self.pipeline = pipeline = Pipeline(self.tracer, delivery, observers, self.left_out)
        self.running = True

    def flush(self, deadline: float) -> bool:
        ending.rest_this_thread(self.tracer)
        drained = self.pipeline.drain(deadline)
        return self.delivery.flush(deadline) and drained

    def stop(self, deadline: float) -> bool:
        self.running = False
        stopped = self.pipeline.stop(deadline)
        delivered = self.delivery.shutdown(deadline)
        self._metrics.close()
        return delivered and stopped


_lock = threading.RLock()
_run: Run | None = None
_exit_hooked_in = 0  # a process id


def start(settings: Settings) -> None:
    """Start tracing, or flush and go on with new settings."""
    global _run
    with _lock:
        if sdk_disabled():
            shutdown(EXIT_TIMEOUT_S)
            return
        delivery = Delivery(settings)
        if _run is not None and _run.running and _run.settings.run_id == settings.run_id:
            ending.rest_this_thread(_run.tracer)
            _run.stop(time.monotonic() + EXIT_TIMEOUT_S)
            _run.start(settings, delivery)
        else:
            if _run is not None:
                shutdown(EXIT_TIMEOUT_S)
                _faults.forget()
            _run = Run(settings, delivery)
        _logging.log_to_stderr(settings.log_level)
        _hand_down(settings)
        _run.tracer.identity.hand_down()
        _hook_exit()
        _notebook.follow_cells(flush)
        process.tracer, process.wake, process.has_traced = _run.tracer, None, True
        _launched.report_tracing()
        when_imported("torch", lambda _: _compiling.connect())


def start_when_needed(settings: Settings) -> None:
    """Start at the first span, so that a process with none has no thread and leaves no file."""

    def wake() -> Tracer | None:
        with _lock:
            if process.wake is wake:
                process.wake = None
                try:
                    start(settings)
                except Exception:
                    _faults.report_fault("starting")
        return process.tracer

    process.wake = wake


def wake_if_child() -> Tracer | None:
    """A spawned child traces as its parent does, though it never ran the parent's `configure`."""
    if identity.is_starting_child():
        return None
    process.wake = None
    settings = identity.handed_down().get(_HANDED_DOWN)
    if settings is None or multiprocessing.parent_process() is None:
        return None
    start_when_needed(Settings(**settings))
    return process.wake() if process.wake else None


def is_configured() -> bool:
    return process.tracer is not None or process.wake not in (None, wake_if_child)


def flush(timeout: float) -> bool:
    run = _run
    if run is None:
        return True
    deadline = time.monotonic() + timeout
    return run.flush(deadline) if run.running else run.delivery.shutdown(deadline)


def shutdown(timeout: float) -> bool:
    deadline = time.monotonic() + timeout
    if not _lock.acquire(timeout=timeout):
        return False
    try:
        process.tracer = process.wake = None
        identity.handed_down().pop(_HANDED_DOWN, None)
        if _run is None or not _run.running:
            return flush(timeout)
        ending.end_everything(_run.tracer)
        return _run.stop(deadline)
    finally:
        _lock.release()


def stats() -> dict[str, Any]:
    run = _run
    counts = run.pipeline.stats() if run else {"recorded": 0, "destinations": {}}
    return {**counts, "left_out": dict(run.left_out) if run else {}, "faults": _faults.fault_counts()}


def summary(timeout: float) -> Summary:
    """With all that has finished, as far as the device has got within `timeout`."""
    if (run := _run) is not None and run.running:
        ending.rest_this_thread(run.tracer)
        run.pipeline.drain(time.monotonic() + timeout)
    return summary_so_far()


def summary_so_far() -> Summary:
    """It closes no step and waits for nothing."""
    return Summary() if _run is None else _run.totals.summary()


def _hand_down(settings: Settings) -> None:
    """As plain data, which a child can unpickle without this package. Objects cannot follow."""
    objects = ("tracer_provider", "exporter", "meter_provider")
    only_objects = (settings.tracer_provider or settings.exporter) and not (
        settings.endpoint or settings.directory
    )
    fields = (field.name for field in dataclasses.fields(settings) if field.name not in objects)
    identity.handed_down()[_HANDED_DOWN] = None if only_objects else {f: getattr(settings, f) for f in fields}


def _hook_exit() -> None:
    global _exit_hooked_in
    if not _exit_hooked_in:
        os.register_at_fork(after_in_child=_after_fork)
        atexit.register(_at_exit)
        # Exit handlers run last in, first out. Ours must precede that of a provider set up after us.
        if register := getattr(threading, "_register_atexit", None):
            with contextlib.suppress(RuntimeError):
                register(lambda: atexit.register(_at_exit))
    if _exit_hooked_in != os.getpid() and multiprocessing.parent_process() is not None:
        # A forked child leaves through os._exit, past atexit.
        multiprocessing.util.Finalize(None, _at_exit, exitpriority=0)
    _exit_hooked_in = os.getpid()


def _at_exit() -> None:
    global _run
    run = _run
    if run is None:
        return
    try:
        is_helper = run.tracer.identity.is_helper and not any(loop.stepped for loop in run.tracer.loops)
        ending.note_crash(run.tracer, getattr(sys, "last_value", None))
        shutdown(_HELPER_EXIT_TIMEOUT_S if is_helper else EXIT_TIMEOUT_S)
        process.clock.close()
        table, run.totals = run.totals.summary(), Totals()
        if run.settings.print_summary and table.rows and table.rank == 0 and not is_helper:
            print(table, file=sys.stderr)
    except Exception:
        _faults.report_fault("shutting down")


def _after_fork() -> None:
    """The parent's threads are gone and their locks may be held, so its run is left untouched."""
    global _lock, _run
    _lock = threading.RLock()
    run, _run = _run, None
    process.tracer = None
    process.clock.after_fork()
    identity.disown_group()
    if run is not None:
        _inherited.append(run)
        run.delivery.abandon()
        ending.leave_parents_span(run.tracer)
        if run.running:
            start_when_needed(run.settings)


# Kept alive in a forked child, since finalisers would touch the parent's events and files.
_inherited: list[Run] = []
process.wake = wake_if_child
