"""Wires the parts together: start, flush, fork and shutdown.

A `Run` lasts as long as its id. `configure` may give it new settings, and with them a new pipeline.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import multiprocessing
import os
import sys
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any

from otel_torch._bootstrap import notebook
from otel_torch._clocks.wall import WallClock
from otel_torch._cluster import children, identity
from otel_torch._common import compiling, faults, launched
from otel_torch._common.imports import when_imported
from otel_torch._config.settings import Settings, sdk_disabled
from otel_torch._export.fanout import ExportFanout
from otel_torch._export.files import FileSink
from otel_torch._export.metrics import Metrics
from otel_torch._export.otlp.sink import OtlpSink
from otel_torch._export.threads import seconds_until
from otel_torch._monitors import exits
from otel_torch._monitors.readings import ProcessMonitor
from otel_torch._monitors.status import StatusMonitor
from otel_torch._monitors.status_page import StatusPage
from otel_torch._monitors.watchdog import Watchdog
from otel_torch._pipeline.pipeline import Pipeline
from otel_torch._pipeline.summary import Summary
from otel_torch._pipeline.totals import Totals
from otel_torch._recording import ending, logs
from otel_torch._recording.device import device_clock
from otel_torch._recording.setup import end_setup
from otel_torch._recording.tracer import Tracer, process
from otel_torch._steps.locator import SpanLocator
from otel_torch._steps.reader import LogReader

EXIT_TIMEOUT_S = 5.0
# A loader waits for its workers at the end of each epoch.
_HELPER_EXIT_TIMEOUT_S = 0.5
_STATS_TIMEOUT_S = 1.0
_HANDED_DOWN = "otel_torch.settings"


class Run:
    def __init__(self, settings: Settings, fanout: ExportFanout) -> None:
        self.tracer = Tracer(settings, identity.Identity(settings))
        self.reader = LogReader(self.tracer)
        self.tracer.locator = SpanLocator(self.reader)
        self.totals = Totals()
        self.left_out: Counter[str] = Counter()
        self.running = self._has_exited = False
        self._wall = WallClock()
        self.start(settings, fanout)

    def start(self, settings: Settings, fanout: ExportFanout) -> None:
        self.settings, self.fanout = settings, fanout
        self.tracer.apply(settings)
        self.tracer.identity.apply(settings)
        self.reader.ids.destinations_sample = fanout.samples
        self._metrics = Metrics(settings, fanout.stats, lambda: self.tracer.latest_readings)
        observers = [self.totals.add, self._metrics.observe]
        self.pipeline = Pipeline(self.reader, self._wall, fanout, observers, self.left_out)
        self._status = self._start_status()
        self._watchdog = Watchdog(self.reader, self._status, self.pipeline.drain_soon)
        self._monitor = ProcessMonitor(self.tracer)
        self.running = self._is_exporting = True

    def note_ending(self, is_exiting: bool, will_be_killed: bool = False) -> None:
        """Say how the process ends. Files have the status file, so only other destinations get a span."""
        if self._has_exited:
            return
        found = self._status.find_ending(is_exiting)
        self._status.end(found)
        # Only now, so that the second exit handler does it if a signal's handler has cut the first short.
        self._has_exited = is_exiting or will_be_killed
        if not self.running:
            self._status.send_span()
            return
        if found.exception is not None:
            ending.note_crash(self.tracer, found.exception)
        others = [sink for sink in self.fanout.sinks if not isinstance(sink, FileSink)]
        # A process may yet fail after `shutdown()`, so a backend hears that it finished only at its exit.
        has_failed = found.exception is not None and any(isinstance(sink, OtlpSink) for sink in others)
        if others and (self._has_exited or has_failed):
            self._status.queue_span()

    def flush(self, deadline: float) -> bool:
        ending.close_finished_step(self.tracer)
        drained = self.pipeline.drain(deadline)
        return self.fanout.flush(deadline) and drained

    def end(self, is_exiting: bool, deadline: float) -> bool:
        """The pipeline reads the log for us: on this thread a signal's handler could cut a ruling short."""
        read_by = time.monotonic() + seconds_until(deadline) / 4
        self.tracer.identity.notice()
        self.pipeline.catch_up(read_by)
        self.note_ending(is_exiting)
        end_setup(self.tracer)
        self.pipeline.catch_up(read_by)
        self.reader.end_everything()
        return self.stop(deadline)

    def stop(self, deadline: float) -> bool:
        self.running = False
        delivered = self.stop_exporting(deadline)
        self._watchdog.stop(seconds_until(deadline))
        self._monitor.stop(seconds_until(deadline))
        self._status.close(seconds_until(deadline))
        self._metrics.close(deadline)
        return delivered

    def stop_exporting(self, deadline: float) -> bool:
        """A second call finishes what a signal's handler has cut short, and otherwise waits for nothing."""
        stopped = True
        if self._is_exporting:
            stopped = self.pipeline.stop(deadline)
            self.fanout.shutdown(deadline)
            self._is_exporting = False
        return stopped and self.fanout.all_delivered()

    def abandon(self) -> None:
        """Called in a forked child, which must not use its parent's connections."""
        self.fanout.abandon()
        self._metrics.abandon()

    def _start_status(self) -> StatusMonitor:
        sinks = self.fanout.sinks
        files = next((sink for sink in sinks if isinstance(sink, FileSink)), None)
        send = next((sink.send_status for sink in sinks if isinstance(sink, OtlpSink)), None)
        page = StatusPage(files.directory if files else None)
        make_folder = files.make_folder if files else lambda _: Path()
        return StatusMonitor(self.reader, page, make_folder, self.pipeline.drain_soon, send)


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
        fanout = ExportFanout(settings)
        if _run is not None and _run.running and _run.settings.run_id == settings.run_id:
            ending.close_finished_step(_run.tracer)
            _run.stop(time.monotonic() + EXIT_TIMEOUT_S)
            _run.start(settings, fanout)
        else:
            if _run is not None:
                shutdown(EXIT_TIMEOUT_S)
                faults.forget()
            _run = Run(settings, fanout)
        logs.log_to_stderr(settings.log_level)
        _hand_down(settings)
        _run.tracer.identity.hand_down()
        _hook_exit()
        children.hook_pools()
        notebook.follow_cells(flush, lambda: stats()["recorded"])
        process.tracer, process.wake, process.has_traced = _run.tracer, None, True
        launched.report_tracing()
        when_imported("torch", lambda _: compiling.connect())


def start_when_needed(settings: Settings) -> None:
    """Start at the first span, so that a process with none has no thread and leaves no file."""

    def wake() -> Tracer | None:
        with _lock:
            if process.wake is wake:
                process.wake = None
                try:
                    start(settings)
                except Exception:
                    faults.report_fault("starting")
        return process.tracer

    process.wake = wake
    children.hook_pools()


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
    return run.flush(time.monotonic() + timeout) if run.running else run.fanout.all_delivered()


def shutdown(timeout: float, is_exiting: bool = False) -> bool:
    deadline = time.monotonic() + timeout
    if not _lock.acquire(timeout=timeout):
        return False
    try:
        process.tracer = process.wake = None
        identity.handed_down().pop(_HANDED_DOWN, None)
        if _run is None:
            return True
        if _run.running:
            return _run.end(is_exiting, deadline)
        if is_exiting:
            _run.note_ending(is_exiting)
        return _run.stop_exporting(deadline)
    finally:
        _lock.release()


def stats() -> dict[str, Any]:
    """A span counts once it is sure to be exported, so no count ever falls."""
    run = _run
    if run is not None and run.running:
        run.pipeline.catch_up(time.monotonic() + _STATS_TIMEOUT_S)
    counts = run.fanout.stats() if run else {"recorded": 0, "destinations": {}}
    return {**counts, "left_out": dict(run.left_out) if run else {}, "faults": faults.fault_counts()}


def summary(timeout: float) -> Summary:
    """With all that has finished, as far as the device has got within `timeout`."""
    if (run := _run) is not None and run.running:
        ending.close_finished_step(run.tracer)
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
        exits.follow_exits()
        ending.follow_threads()
        # Exit handlers run last in, first out. Ours must precede that of a provider set up after us.
        if register := getattr(threading, "_register_atexit", None):
            with contextlib.suppress(RuntimeError):
                register(lambda: atexit.register(_at_exit))
    if _exit_hooked_in != os.getpid():
        children.hook_child_exit(_at_exit, shutdown)
    _exit_hooked_in = os.getpid()


def _at_exit(is_exiting: bool = True) -> None:
    """Without `is_exiting`, the process has done its work and waits to be killed, as Ray's workers do."""
    global _run
    run = _run
    if run is None:
        return
    try:
        is_helper = run.tracer.identity.is_helper and not run.tracer.updates
        if not is_exiting:
            run.note_ending(is_exiting, will_be_killed=True)
        shutdown(_HELPER_EXIT_TIMEOUT_S if is_helper else EXIT_TIMEOUT_S, is_exiting)
        if is_exiting:
            device_clock.close()
        table, run.totals = run.totals.summary(), Totals()
        # In an RPC job, rank 0 is often a server. Of trainers that step together, the first speaks for all.
        trains_by_rpc = table.remote_calls and table.training_ms and not run.tracer.identity.peers[0]
        if run.settings.print_summary and table.rows and (table.rank == 0 or trains_by_rpc) and not is_helper:
            # Not `print`, which Ray replaces with one that also logs.
            (sys.stderr or sys.stdout).write(f"{table}\n")
    except Exception:
        faults.report_fault("shutting down")


def _after_fork() -> None:
    """The parent's threads are gone and their locks may be held, so its run is left untouched."""
    global _lock, _run
    _lock = threading.RLock()
    run, _run = _run, None
    process.tracer = None
    device_clock.after_fork()
    identity.disown_group()
    if run is not None:
        _inherited.append(run)
        run.abandon()
        run.reader.renew_lock()
        ending.leave_parents_span()
        if run.running:
            start_when_needed(run.settings)


# Kept alive in a forked child, since finalisers would touch the parent's events and files.
_inherited: list[Run] = []
process.wake = wake_if_child
process.flush, process.finish = lambda: flush(EXIT_TIMEOUT_S), lambda: _at_exit(is_exiting=False)
