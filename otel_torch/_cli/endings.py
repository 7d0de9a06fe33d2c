"""What `otel-torch run` does once its command has ended: it speaks for the processes that could not."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from otel_torch._common import launched, status_file
from otel_torch._common.status_span import is_news
from otel_torch._config.settings import settings_from
from otel_torch._export.otlp.endpoint import resolve_endpoint, standard_endpoint
from otel_torch._export.otlp.statuses import send_statuses


def note_endings(folder: Path, pid: int, exit_code: int, variables: Mapping[str, str]) -> None:
    """`pid` and `exit_code` are the command's, and `variables` hold the settings that it ran with."""
    launched.report_exit(folder, pid, exit_code=exit_code, stopped=False)
    statuses = []
    for each in launched.traced_processes(folder):
        launched.report_exit(folder, each, command_exit_code=exit_code)
        statuses.append(launched.read_status(folder, each))
    if untold := [status for status in statuses if status and is_news(status)]:
        os.environ.update(variables)
        _send(untold)


def _send(statuses: list[status_file.Status]) -> None:
    settings = settings_from({})
    # Otherwise the script chose its own.
    if settings.endpoint or standard_endpoint():
        send_statuses(resolve_endpoint(settings), statuses)
