"""What `otel-torch run` does once its command has ended: it speaks for the processes that could not."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from pathlib import Path

from otel_torch._cluster.identity import Identity
from otel_torch._common import launched, names, status_file
from otel_torch._common.status_span import is_news
from otel_torch._config.settings import Settings, sdk_disabled, settings_from
from otel_torch._export.destinations import Destinations
from otel_torch._export.disk import run_folder
from otel_torch._export.files import FileSink
from otel_torch._export.otlp.endpoint import resolve_endpoint, standard_endpoint
from otel_torch._export.otlp.statuses import send_statuses
from otel_torch._monitors.status_page import StatusPage

_SAVING_S = 2.0


def note_endings(folder: Path, pid: int, began_ns: int, exit_code: int, variables: Mapping[str, str]) -> None:
    """The arguments after `folder` are the command's, and `variables` hold the settings that it ran with."""
    launched.report_exit(folder, pid, exit_code=exit_code, stopped=False)
    statuses = []
    for each in launched.traced_processes(folder):
        launched.report_exit(folder, each, command_exit_code=exit_code)
        statuses.append(launched.read_status(folder, each))
    os.environ.update(variables)
    if untold := [status for status in statuses if status and is_news(status)]:
        _send(untold)
    elif exit_code and not statuses and not sdk_disabled():
        _note_untraced_failure(began_ns, exit_code)


def _send(statuses: list[status_file.Status]) -> None:
    settings = settings_from({})
    # Otherwise the script chose its own.
    if settings.endpoint or standard_endpoint():
        send_statuses(resolve_endpoint(settings), statuses)


def _note_untraced_failure(began_ns: int, exit_code: int) -> None:
    """The command gets a run of its own, or a report would give the state of the run before."""
    settings = settings_from({})
    directory = _directory_in_use(settings)
    # Its ranks may have run on other machines, and have told their own story.
    if directory is None or _has_changed(directory, began_ns):
        return
    source = Identity(settings).source()

    def make_folder() -> Path:
        folder = run_folder(directory, source.run_id)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    page, now = StatusPage(directory), time.monotonic_ns()
    # Dated at the command's start, so that such ranks are newer even if their files show up here late.
    page.slots[status_file.HEARTBEAT], page.slots[status_file.WALL_OFFSET] = now, began_ns - now
    page.write(status_file.RESOURCE, {**source.resource, **source.attributes})
    page.write(status_file.LAUNCHER, {"exit_code": exit_code, "stopped": False})
    page.write(status_file.ENDING, {"time": now, names.PROCESS_UNTRACED: True})
    page.save_in(make_folder, source.rank)
    page.close(_SAVING_S, keep=True)


def _directory_in_use(settings: Settings) -> Path | None:
    """The default one is not made for a command that may have nothing to do with training."""
    files = next((sink for sink, _ in Destinations(settings).chosen if isinstance(sink, FileSink)), None)
    return files.directory if files and (settings.directory or os.path.isdir(files.directory)) else None


def _has_changed(directory: Path, since_ns: int) -> bool:
    try:
        return any(entry.is_dir() and entry.stat().st_mtime_ns >= since_ns for entry in directory.iterdir())
    except OSError:
        return False
