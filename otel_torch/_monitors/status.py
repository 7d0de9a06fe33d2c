"""Keeps a process's status: where its training loop is, that it is alive, and at last how it ended.

The watchdog calls `beat`, and the application's threads call the rest.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from time import monotonic_ns

from opentelemetry.trace import StatusCode

from otel_torch._common import launched, names, status_file, status_span
from otel_torch._common.attributes import clean_attributes, clean_text
from otel_torch._common.error_texts import own_message
from otel_torch._common.fatal_stacks import describe_stderr
from otel_torch._common.faults import report_fault
from otel_torch._common.names import Kept, Outcome
from otel_torch._common.spans import Attributes, ProcessResource, Value
from otel_torch._common.status_file import HEARTBEAT, NUMBERING, PHASE_START, UPDATES, WALL_OFFSET
from otel_torch._monitors import exits
from otel_torch._monitors.exits import Ending
from otel_torch._monitors.freezes import FreezeMonitor, watch_for_freezes
from otel_torch._monitors.siblings import SiblingMonitor, watch_siblings
from otel_torch._monitors.stalls import describe_epoch, describe_whereabouts, shortened_traceback
from otel_torch._monitors.status_page import StatusPage
from otel_torch._recording import events
from otel_torch._recording.live_span import LiveSpan
from otel_torch._recording.loop import Loop, this_thread
from otel_torch._recording.position import UNFOLLOWED
from otel_torch._recording.tracer import process
from otel_torch._steps.reader import LogReader

# After this long without progress the stack is saved, and again each time that the wait has doubled.
_QUIET_NS = 1_000_000_000
_SAVING_S = 1.0
_MESSAGE_CHARACTERS = 1000
_BEFORE_UPDATE = (events.FORWARD, events.BACKWARD)


class StatusMonitor:
    def __init__(
        self,
        reader: LogReader,
        page: StatusPage,
        make_folder: Callable[[ProcessResource], Path],
        export_soon: Callable[[], None],
        send_directly: Callable[[status_file.Status], None] | None,
    ) -> None:
        """`send_directly` is there if spans go out by OTLP."""
        self._reader, self._tracer = reader, reader.tracer
        self._page, self._make_folder, self._export_soon = page, make_folder, export_soon
        self._send_directly = send_directly
        self._siblings: SiblingMonitor | None = None
        self._saving = threading.Lock()
        self._source: ProcessResource | None = None
        self._loop: Loop | None = None
        self._has_ended = self._was_handling = False
        self._freezes: FreezeMonitor | None = None
        self._quiet_since = self._looks = 0
        running = status_file.describe_running(os.getpid())
        settings = {"uses_otlp": bool(send_directly), "stall_timeout": self._tracer.settings.stall_timeout}
        process_facts = {"running": running, "is_fork": status_file.is_fork(), **describe_stderr()}
        page.write(status_file.PROCESS, {**process_facts, **settings})
        self._beat_heart()
        self._number_steps((0, 1, 1, 0))
        self._follow(self._tracer.latest_loop or this_thread.loop)
        self._tracer.on_first_update, self._tracer.on_failure = self._begin_training, self._note_failure
        self._tracer.identity.on_join = self._save
        exits.before_immediate_exit(self._note_immediate_exit)

    def beat(self) -> None:
        self._beat_heart()
        identity = self._tracer.identity
        if self._has_ended:
            return
        if identity.settled and self._is_part_of_job and (source := identity.known_source):
            self._save_as(source)
        if self._source is not None:
            self._number_steps(self._reader.step_numbering(self._loop))
            self._note_quiet()
            self._note_clean_up()

    def find_ending(self, is_exiting: bool) -> Ending:
        if not is_exiting:
            return exits.ending_so_far()
        loop = self._loop
        is_cut_off = loop is not None and (loop.has_lost_loader or loop.last in _BEFORE_UPDATE)
        ending = exits.ending_at_exit(self._page.slots[PHASE_START], is_cut_off)
        if (
            ending.exception is None
            and loop is not None
            and loop is self._tracer.latest_loop
            and loop.died_of
        ):
            return Ending(Outcome.EXCEPTION, ending.exit_code, loop.died_of)
        return ending

    def end(self, ending: Ending) -> None:
        """Call it before the step that failed is closed. A later ending replaces an earlier one."""
        if not self._has_ended:
            self._number_steps(self._reader.step_numbering(self._loop))
        self._has_ended = True
        # First, because the watchdog may be moving the page to its file just now.
        if self._is_part_of_job or (ending.exception and self._failed_in_setup(ending.exception)):
            self._save_as(self._tracer.identity.source(), _SAVING_S)
        self._write_ending(ending.exception, _facts(ending) | describe_epoch(self._reader, self._loop))

    def queue_span(self) -> None:
        """For destinations that cannot see the file."""
        if self._source is None:
            return
        found = status_span.status_span(self._page.read())
        span = LiveSpan(status_span.TEMPLATE, found.start)
        span.attributes, span.end_ns = clean_attributes(found.attributes), found.end
        if found.error is not None:
            span.status, span.status_message = StatusCode.ERROR, found.error
        with self._reader.locked() as has_lock:
            if has_lock:
                self._reader.keep(span, Kept.FAILED)

    def send_span(self) -> None:
        """For a process whose pipeline has stopped."""
        if self._source is not None and self._send_directly:
            self._send_directly(self._page.read())

    def close(self, timeout: float) -> None:
        """Without an ending, the process goes on under new settings, and gets a new file."""
        self._follow(None)
        if self._siblings is not None:
            self._siblings.stop()
        if self._freezes is not None:
            self._freezes.stop(timeout)
        self._page.close(timeout, keep=self._has_ended)

    @property
    def _is_part_of_job(self) -> bool:
        """Not a launcher, a loader's worker, or a process with none but the user's own spans."""
        tracer = self._tracer
        has_worked = tracer.latest_loop is not None or tracer.identity.has_joined
        return bool(tracer.updates) or (has_worked and not tracer.identity.is_helper)

    def _failed_in_setup(self, exception: Attributes) -> bool:
        """A parent that only passes on its children's failure is no rank."""
        is_parent = str(exception[names.EXCEPTION_TYPE]).startswith("torch.multiprocessing.")
        may_be_rank = "torch" in sys.modules or launched.is_torchrun_worker()
        return may_be_rank and not (is_parent or self._tracer.identity.is_helper)

    def _send_for_sibling(self, status: status_file.Status) -> None:
        """torchrun will end this process too, within a tenth of a second."""
        if self._send_directly and status_span.is_news(status):
            self._send_directly(status)
        self._export_soon()

    def _begin_training(self) -> None:
        self._follow(this_thread.loop)
        self._save()

    def _save(self) -> None:
        try:
            self._save_as(self._tracer.identity.source())
        except Exception:
            report_fault("saving the process's status")

    def _follow(self, loop: Loop | None) -> None:
        if self._loop is not None and self._loop is not loop:
            self._loop.position = UNFOLLOWED
        self._loop = loop
        if loop is not None:
            loop.position = self._page.slots
            loop.position[UPDATES] = self._tracer.updates

    def _save_as(self, source: ProcessResource, patience: float = 0) -> None:
        if not self._saving.acquire(timeout=patience):
            return
        try:
            if source is not self._source or self._page.is_lost:
                self._page.write(status_file.RESOURCE, {**source.resource, **source.attributes})
                self._page.save_in(lambda: self._make_folder(source), source.rank)
                self._follow(self._loop)
                if self._source is None and not self._has_ended:
                    self._siblings = watch_siblings(self._send_for_sibling)
                    self._freezes = watch_for_freezes(
                        self._tracer.settings.stall_timeout, lambda: self._page.path
                    )
                self._source = source
        finally:
            self._saving.release()

    def _beat_heart(self) -> None:
        slots, now = self._page.slots, monotonic_ns()
        slots[WALL_OFFSET], slots[HEARTBEAT] = time.time_ns() - now, now
        for slot, name in enumerate(status_file.MEMORY_NAMES, status_file.MEMORY):
            if isinstance(size := self._tracer.latest_readings.get(name), int):
                slots[slot] = size

    def _number_steps(self, numbering: tuple[int, int, int, int] | None) -> None:
        for slot, value in enumerate(numbering or (), NUMBERING):
            self._page.slots[slot] = value

    def _note_quiet(self) -> None:
        """A collective may time out, or the launcher strike, long before `stall_timeout`."""
        since = self._last_progress()
        if since != self._quiet_since:
            self._quiet_since, self._looks = since, 0
        if monotonic_ns() - since >= _QUIET_NS << self._looks:
            self._looks += 1
            whereabouts = describe_whereabouts(self._reader, self._loop)
            self._page.write(status_file.QUIET, {"since": since, **whereabouts})

    def _note_clean_up(self) -> None:
        """A `finally` block may close the connections, and then be stopped by the launcher while it works."""
        exception = self._loop and exits.being_handled(self._loop)
        if exception:
            error = f"{exception[names.EXCEPTION_TYPE]}: {_message(exception)}"
            handling = {
                names.PROCESS_HANDLING: clean_text(error, _MESSAGE_CHARACTERS),
                names.PROCESS_HANDLING_STACK: shortened_traceback(str(exception["exception.stacktrace"])),
            }
            self._page.write(status_file.HANDLING, {"since": monotonic_ns(), **handling})
        elif self._was_handling:
            self._page.write(status_file.HANDLING, {})
        self._was_handling = bool(exception)

    def _note_immediate_exit(self, ending: Ending) -> None:
        """A child of `multiprocessing` leaves in this way, after it has told of its exception."""
        if self._page.read().ending.get(names.PROCESS_OUTCOME) in (None, Outcome.FINISHED, Outcome.UNKNOWN):
            if not self._has_ended and self._is_ending_a_stall():
                ending = Ending(Outcome.KILLED)
            self._has_ended = True
            self._write_ending(ending.exception, _facts(ending))
        self._page.close(_SAVING_S, keep=True)  # a copy on a network file system must have the ending too

    def _is_ending_a_stall(self) -> bool:
        """The application's own watchdog may end a stuck process, and with any exit code."""
        is_stalled = monotonic_ns() - self._last_progress() >= self._tracer.settings.stall_timeout * 1e9
        return is_stalled and self._loop is not None and self._loop.thread_id != threading.get_ident()

    def _last_progress(self) -> int:
        return max(self._reader.last_progress, self._page.slots[PHASE_START], process.busy_since)

    def _note_failure(self, phase: str, exception: Attributes) -> None:
        """The launcher may kill the process before the exception has reached the top."""
        if this_thread.loop is self._loop and not self._has_ended:
            self._write_ending(exception, {names.PROCESS_PHASE: phase})

    def _write_ending(self, exception: Attributes | None, facts: dict[str, Value]) -> None:
        facts["time"] = monotonic_ns()
        if exception is not None:
            facts[names.EXCEPTION_TYPE] = exception[names.EXCEPTION_TYPE]
            facts[names.EXCEPTION_MESSAGE] = clean_text(_message(exception), _MESSAGE_CHARACTERS)
            facts[names.STACKTRACE] = shortened_traceback(str(exception["exception.stacktrace"]))
            # If this is the exception that left a phase, it struck then, before any clean-up.
            status = self._page.read()
            first = status.ending
            if first.get("time", 0) > status.slots.phase_start and all(
                first.get(key) == facts[key] for key in (names.EXCEPTION_TYPE, names.EXCEPTION_MESSAGE)
            ):
                facts |= {key: first[key] for key in ("time", names.PROCESS_PHASE) if key in first}
        self._page.write(status_file.ENDING, facts)


def _message(exception: Attributes) -> str:
    return own_message(str(exception[names.EXCEPTION_TYPE]), str(exception[names.EXCEPTION_MESSAGE]))


def _facts(ending: Ending) -> dict[str, Value]:
    code = {} if ending.exit_code is None else {names.PROCESS_EXIT_CODE: ending.exit_code}
    return {names.PROCESS_OUTCOME: ending.outcome, **code}
