"""`otel-torch watch`: follows a running job, and announces each finding as it appears and as it clears."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
import sys
import time
from urllib.parse import urlsplit

from rich.console import Console
from rich.live import Live
from rich.text import Text

from otel_torch._cli import notifications
from otel_torch._cli.flags import add_setting_flags, flag_variables
from otel_torch._cli.output import show
from otel_torch._cli.reading import LEFT_OUT, add_backend_arguments, request_for, say, trace_url
from otel_torch._config import parsers
from otel_torch._config.settings import WEBHOOK_VARIABLE, settings_from
from otel_torch._export.otlp.endpoint import resolve_endpoint
from otel_torch._report.live.alerts import Event
from otel_torch._report.live.watcher import Watcher
from otel_torch._report.readers.errors import SourceError
from otel_torch._report.render import live

_STATUS_EVERY_S = 60.0
_SEND_AT_THE_END_S = 15.0
_MOST_PROBLEMS_SHOWN = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source",
        metavar="SOURCE",
        help="a directory, which need not exist yet, or the URL of Jaeger or Tempo",
    )
    add("--run", dest="run_id", metavar="ID", help="the run to watch (default: the newest)")
    add("--json", action="store_true", help="print each finding as one line of JSON, and nothing else")
    add("--follow", action="store_true", help="never end: wait for restarts and later runs")
    add(
        "--webhook",
        metavar="URL",
        type=_webhook,
        default=os.environ.get(WEBHOOK_VARIABLE, "").strip() or None,
        help=f"post each finding here, as Slack takes it (default: {WEBHOOK_VARIABLE})",
    )
    add("--trace-url", metavar="URL", type=trace_url, help="for links: Jaeger's URL, or any with {trace_id}")
    add_backend_arguments(parser)
    add_setting_flags(parser.add_argument_group("to send findings to a backend"), "endpoint", "protocol")


def run(arguments: argparse.Namespace) -> int:
    try:
        with contextlib.ExitStack() as cleanup:
            _Session(arguments, cleanup).run()
    except SourceError as error:
        say(str(error))
        return 1
    return 0


class _Session:
    def __init__(self, arguments: argparse.Namespace, cleanup: contextlib.ExitStack) -> None:
        request = request_for(arguments, arguments.source, arguments.run_id)
        self._arguments, self._shown = arguments, request.shown
        self._damaged: set[object] = set()
        self._outage = ""
        self._lingering_s: float | None = None
        self._status: tuple[object, float] = None, 0  # what was last told, and when
        self._watcher = Watcher(request, self._tell_of_damage, self._refresh, arguments.follow)
        cleanup.callback(self._watcher.feed.close)
        self._webhook = arguments.webhook and notifications.webhook(arguments.webhook, say)
        self._backend = None
        if arguments.endpoint:
            os.environ.update(flag_variables(argparse.Namespace(protocol=arguments.protocol)))
            settings = dataclasses.replace(settings_from({}), endpoint=arguments.endpoint)
            self._backend = notifications.backend(resolve_endpoint(settings), say)
        console = Console()
        has_view = sys.stdout.isatty() and console.is_interactive and not arguments.json
        self._view = cleanup.enter_context(Live(console=console, auto_refresh=False)) if has_view else None

    def run(self) -> None:
        while True:
            began = time.monotonic()
            events = self._look(began)
            self._tell_status(began)
            for event in events:
                self._announce(event)
            if self._watcher.has_ended:
                break
            self._tell_of_lingering()
            # However large the job, it rests for a part of the time.
            spent = time.monotonic() - began
            time.sleep(max(self._watcher.feed.interval_s - spent, min(spent / 2, 2)))
        deadline = time.monotonic() + _SEND_AT_THE_END_S
        for outbox in filter(None, (self._webhook, self._backend)):
            outbox.close(deadline)

    def _look(self, now: float) -> list[Event]:
        try:
            events = self._watcher.look(now)
        except SourceError as error:
            if not self._outage:
                say(f"{error}. Until then, trying again")
            self._outage = str(error)
            return []
        if self._outage:
            say(f"{self._shown} answers again")
        self._outage = ""
        return events

    def _announce(self, event: Event) -> None:
        assert self._watcher.report is not None
        fields = live.as_json_line(event, self._watcher.report)
        links = self._arguments.trace_url or self._watcher.feed.trace_url
        if self._arguments.json:
            show(json.dumps(fields))
        else:
            self._print(live.as_line(fields, links))
        if self._webhook:
            self._webhook.put(live.as_post(fields, links))
        if self._backend:
            self._backend.put(notifications.as_span(fields, event.alert))

    def _tell_status(self, now: float) -> None:
        """A log gets a line when the state changes, and once a minute."""
        report, run_id = self._watcher.report, self._arguments.run_id
        wanted, check = (
            ("a job", "that it sends its traces there")
            if run_id is None
            else (f"the run {run_id!r}", "--run")
        )
        waiting = f"waiting for {wanted} in {self._shown}; if it has begun, check {check}"
        if self._view:
            self._refresh(self._outage or ("" if report else waiting))
            return
        status = (report.run.id, report.state) if report else ()
        if status != self._status[0] or (report and now - self._status[1] >= _STATUS_EVERY_S):
            self._status = status, now
            (say if self._arguments.json else self._print)(live.status_line(report) if report else waiting)

    def _tell_of_lingering(self) -> None:
        before, self._lingering_s = self._lingering_s, self._watcher.lingering_s
        if self._lingering_s and not (before or self._arguments.follow):
            say(
                f"this run is over; waiting {self._lingering_s:.0f} s for a restart or a new run. "
                "To wait for as long as that takes, add --follow"
            )

    def _refresh(self, note: str) -> None:
        if self._view:
            self._view.update(live.view(self._watcher.report, self._watcher.alerts.open, note), refresh=True)

    def _print(self, line: str) -> None:
        line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {line}"
        if self._view:
            self._view.console.print(Text(line))
        else:
            show(line)

    def _tell_of_damage(self, problem: SourceError) -> None:
        """Once for each file."""
        if problem.source not in self._damaged and len(self._damaged) < _MOST_PROBLEMS_SHOWN:
            self._damaged.add(problem.source)
            say(f"{problem}; {LEFT_OUT}")


def _webhook(text: str) -> str:
    """The message must not repeat the URL."""
    with contextlib.suppress(ValueError):
        if urlsplit(parsers.endpoint(text)).scheme in ("http", "https"):
            return text.strip()
    raise argparse.ArgumentTypeError("accepts an http(s) URL")
