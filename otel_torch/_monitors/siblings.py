"""Notes which rank on this machine died first, where torchrun runs without `otel-torch run`.

torchrun looks at its workers ten times a second, and then stops them all. Until it looks, the dead one is a
zombie whose exit status /proc shows, and the others still run. So they do what our launcher would have done.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import threading
from collections.abc import Callable
from pathlib import Path

from otel_torch._common import launched, names
from otel_torch._common.faults import surviving
from otel_torch._common.names import Outcome
from otel_torch._common.status_file import Status, describe_running, zombie_exit_code

# Ranks join at nearly the same moment, so it looks for new ones often at first.
_FIRST_WAIT_MS, _LONGEST_WAIT_MS = 5, 1000
# torchrun passes these on to one worker after another, so they say nothing of who was first.
_PASSED_ON = (-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP, -signal.SIGQUIT)


class SiblingMonitor:
    def __init__(self, folder: Path, count: int, on_failure: Callable[[Status], None]) -> None:
        self._folder, self._count, self._on_failure = folder, count, on_failure
        self._known = {os.getpid()}
        self._pids: dict[int, int] = {}  # by a descriptor that is readable once the process has died
        self._deaths = select.poll()
        self._is_stopped = False
        threading.Thread(target=self._run, name="otel-torch-siblings", daemon=True).start()

    def stop(self) -> None:
        self._is_stopped = True

    def _run(self) -> None:
        with surviving("watching the other ranks"):
            self._watch()
        for descriptor in self._pids:
            os.close(descriptor)

    def _watch(self) -> None:
        """Until the first failure, since the later ones follow from it."""
        wait = _FIRST_WAIT_MS
        while not self._is_stopped:
            if len(self._known) < self._count:
                self._find_new()
            ready = self._deaths.poll(wait)
            wait = min(2 * wait, _LONGEST_WAIT_MS)
            for descriptor, _ in ready:
                self._deaths.unregister(descriptor)
            if any([self._note_death(self._pids[descriptor]) for descriptor, _ in ready]):  # noqa: C419
                return

    def _find_new(self) -> None:
        for pid in set(launched.traced_processes(self._folder)) - self._known:
            if (status := launched.read_status(self._folder, pid)) is None:
                continue
            self._known.add(pid)
            # Before Linux 5.3, and in some sandboxes, this cannot be done.
            with contextlib.suppress(OSError, AttributeError):
                if status.process.get("running") == describe_running(pid):
                    self._pids[descriptor := os.pidfd_open(pid)] = pid
                    self._deaths.register(descriptor, select.POLLIN)

    def _note_death(self, pid: int) -> bool:
        """Whether it failed."""
        code, status = zombie_exit_code(pid), launched.read_status(self._folder, pid)
        said = status and status.ending.get(names.PROCESS_OUTCOME)
        if not code and said in (Outcome.FINISHED, Outcome.UNKNOWN):
            if code == 0:
                launched.report_exit(self._folder, pid, exit_code=0, stopped=False)
            return False
        if code is not None and code not in _PASSED_ON and said != Outcome.KILLED:
            # /proc also gives 0 where it keeps the status from us.
            launched.report_exit(self._folder, pid, stopped=False, **({"exit_code": code} if code else {}))
            if status := launched.read_status(self._folder, pid):
                self._on_failure(status)
        return True


def watch_siblings(on_failure: Callable[[Status], None]) -> SiblingMonitor | None:
    folder, count = launched.torchrun_folder(), os.environ.get("LOCAL_WORLD_SIZE", "")
    if folder is None or launched.launch_folder() or not count.isdecimal() or int(count) < 2:
        return None
    return SiblingMonitor(folder, int(count), on_failure)
