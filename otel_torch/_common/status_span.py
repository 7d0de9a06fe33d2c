"""Turns a process's status into a span, which is the one form in which backends and the report see it.

The span lasts from the process's last progress to its end or, without one, to its last sign of life.
"""

from __future__ import annotations

import os
import signal
import time
from typing import Any, NamedTuple

from otel_torch._common import names
from otel_torch._common.fatal_stacks import find_fatal_stack, stack_in_dump
from otel_torch._common.names import Kind, Outcome, Phase
from otel_torch._common.spans import SpanTemplate
from otel_torch._common.status_file import MEMORY_NAMES, PHASES, Slots, Status, describe_running

NAME = "process"
TEMPLATE = SpanTemplate(NAME, Kind.PROCESS)
# A heartbeat comes twice a second. A call that holds the GIL delays it, and may take up to `stall_timeout`.
_FROZEN_AFTER_S = 3.0
# On another machine only the heartbeat tells, and a shared file system may show it a minute late.
_GONE_AFTER_NS = 90_000_000_000
# An error that the process outlived for longer than this was caught, and is not why it died.
_DYING_NS = 5_000_000_000


class StatusSpan(NamedTuple):
    start: int  # on the process's monotonic clock
    end: int
    attributes: dict[str, Any]
    error: str | None


def status_span(status: Status) -> StatusSpan:
    slots, quiet, ending = status.slots, dict(status.quiet), dict(status.ending)
    start, end = slots.phase_start or slots.heartbeat, max(slots.heartbeat, slots.phase_start)
    attributes = _position(slots)
    if slots.host_bytes:
        attributes |= zip(MEMORY_NAMES, slots[-len(MEMORY_NAMES) :], strict=True)
    if status.frozen_stacks and names.PROCESS_OUTCOME not in ending:
        stack = stack_in_dump(status.frozen_stacks, status.process.get("thread", 0))
        attributes |= {names.PROCESS_WAS_FROZEN: True, names.STACKTRACE: stack}
    elif (since := quiet.pop("since", -1)) >= slots.phase_start:
        start, attributes = since, attributes | quiet
    ended, handling = ending.pop("time", 0), dict(status.handling)
    if names.PROCESS_OUTCOME in ending or ended > max(slots.phase_start, end - _DYING_NS):
        end, attributes = ended, attributes | ending
    elif handling.pop("since", 0) > slots.phase_start:
        attributes |= handling
    if names.PROCESS_PHASE in attributes:
        attributes.pop(names.PROCESS_AFTER_PHASE, None)
    launcher = status.launcher
    # The signal may have reached a process that had already chosen its exit code.
    is_overtaken = launcher.get("stopped") and names.PROCESS_EXIT_CODE in attributes
    if "exit_code" in launcher and not is_overtaken and ending.get(names.PROCESS_OUTCOME) != Outcome.KILLED:
        attributes[names.PROCESS_EXIT_CODE] = launcher["exit_code"]
    if "stopped" in launcher:
        attributes[names.PROCESS_STOPPED] = launcher["stopped"]
    outcome = attributes[names.PROCESS_OUTCOME] = _outcome(status, attributes)
    if outcome == Outcome.KILLED and not launcher.get("stopped"):
        attributes |= _fatal_stack(status, attributes.get(names.PROCESS_EXIT_CODE))
    has_failed = outcome in (Outcome.EXCEPTION, Outcome.EXIT, Outcome.KILLED)
    return StatusSpan(min(start, end), end, attributes, _error(attributes) if has_failed else None)


def is_news(status: Status) -> bool:
    """Whether a backend may lack it. A process that failed may have been killed before its own span left."""
    if not status.process.get("uses_otlp"):
        return False
    said, found = status.ending.get(names.PROCESS_OUTCOME), status_span(status)
    return said != found.attributes[names.PROCESS_OUTCOME] or found.error is not None


def signal_name(exit_code: int | None) -> str | None:
    """A launcher gives a signal as a negative exit code."""
    if exit_code is None or exit_code >= 0:
        return None
    try:
        return signal.Signals(-exit_code).name
    except ValueError:
        return f"signal {-exit_code}"


def _position(slots: Slots) -> dict[str, Any]:
    phase = PHASES[abs(slots.phase)] if abs(slots.phase) < len(PHASES) else ""
    if not (phase or slots.updates):
        return {}
    update = slots.updates + (phase != Phase.OPTIMIZER and not slots.marks_steps)
    step = slots.next_step + (update - slots.next_step_update) // max(slots.updates_per_step, 1)
    place = names.PROCESS_PHASE if slots.phase > 0 else names.PROCESS_AFTER_PHASE
    return {names.STEP: step, place: phase} if phase else {names.STEP: step}


def _fatal_stack(status: Status, exit_code: int | None) -> dict[str, Any]:
    """Forks share a log and a thread id, so a dump must fit the signal, and a fork's must be known."""
    if exit_code is None and status.process.get("is_fork"):
        return {}
    found = find_fatal_stack(status.process.get("stderr", ""), status.process.get("thread", 0))
    return found if exit_code in (None, found.get(names.PROCESS_EXIT_CODE)) else {}


def _outcome(status: Status, attributes: dict[str, Any]) -> str:
    """The launcher's word counts for more than the process's own, which it gave before it had ended."""
    own, code = attributes.get(names.PROCESS_OUTCOME), attributes.get(names.PROCESS_EXIT_CODE)
    if own in (Outcome.EXCEPTION, Outcome.KILLED) or (own and status.launcher.get("stopped")):
        return str(own)
    if code is not None:
        return Outcome.KILLED if code < 0 else Outcome.EXIT if code else Outcome.FINISHED
    if own:
        return str(own)
    silence = time.time_ns() - status.slots.wall_offset - status.slots.heartbeat
    was = status.process.get("running")
    if was and was["machine"] == describe_running(os.getpid()).get("machine"):
        if describe_running(int(was["pid"])) == was:
            patience = max(_FROZEN_AFTER_S, status.process.get("stall_timeout", 0))
            return Outcome.FROZEN if silence > patience * 1e9 else Outcome.RUNNING
    elif not status.launcher and silence < _GONE_AFTER_NS:
        return Outcome.RUNNING
    # Frameworks such as Ray kill their workers when the work is done, but a script may also hide a failure.
    is_unseen = status.launcher == {"command_exit_code": 0}
    return Outcome.UNKNOWN if is_unseen else Outcome.KILLED


def _error(attributes: dict[str, Any]) -> str:
    if kind := attributes.get(names.EXCEPTION_TYPE):
        return f"{kind}: {attributes.get(names.EXCEPTION_MESSAGE, '')}".removesuffix(": ")
    code = attributes.get(names.PROCESS_EXIT_CODE)
    if attributes[names.PROCESS_OUTCOME] == Outcome.EXIT:
        return "exited early" if code is None else f"exit code {code}"
    return f"killed by {name}" if (name := signal_name(code)) else "killed"
