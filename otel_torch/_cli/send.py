"""`otel-torch send`: sends saved or spooled traces to a backend."""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections import Counter
from pathlib import Path

from otel_torch._cli.flags import add_setting_flags, flag_variables
from otel_torch._cli.output import show
from otel_torch._cli.progress import Progress
from otel_torch._cli.send_sources import SavedRequest, from_spool_file, from_trace_file, is_spool
from otel_torch._config.settings import settings_from
from otel_torch._export.counters import DELIVERED, Dropped
from otel_torch._export.disk import SPOOL_FOLDER
from otel_torch._export.otlp.client import Client, RetryableError
from otel_torch._export.otlp.endpoint import resolve_endpoint, standard_endpoint
from otel_torch._report.readers.errors import COPY_AGAIN, GIVE_THE_TRACES, CutShort, SourceError
from otel_torch._report.readers.files import find_files
from otel_torch._report.readers.status import is_of_live_process
from otel_torch._report.render.wording import printable

# How long one request is retried. A backend that has never answered is more likely a mistyped address.
_RETRY_FOR_S, _RETRY_FIRST_CONTACT_FOR_S = 60.0, 1.0
_PROBLEMS_SHOWN = 20
_CHECK_THE_BACKEND = (
    "check that --endpoint is the backend's OTLP port (4318, or 4317 for gRPC) and that --headers has its "
    "credentials, then send again"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", type=Path, metavar="SOURCE", help="a trace file, a spool file or a directory"
    )
    add_setting_flags(parser, "endpoint", "protocol", "headers")


def run(arguments: argparse.Namespace) -> int:
    os.environ.update(flag_variables(arguments))
    settings = settings_from({})
    if not (settings.endpoint or standard_endpoint()):
        _say("give --endpoint, such as localhost:4318, or set OTEL_EXPORTER_OTLP_ENDPOINT")
        return 2
    try:
        paths = _files_in(Path(os.path.expanduser(arguments.source)))
    except SourceError as error:
        _say(str(error))
        return 1
    client = Client(resolve_endpoint(settings))
    try:
        return _Upload(client).send_all(paths)
    finally:
        client.close()


def _say(message: str) -> None:
    print(f"otel-torch send: {printable(message)}", file=sys.stderr)


def _files_in(source: Path) -> list[Path]:
    # A backend would go on saying that the process runs.
    paths = [path for path in find_files(source) if not is_of_live_process(path)]
    folders = {path.parent for path in paths}
    spooled = sorted(filter(is_spool, source.rglob("*"))) if source.is_dir() else []
    repeated = {
        path.parent for path in spooled if path.parent.name == SPOOL_FOLDER and path.parents[1] in folders
    }
    for folder in sorted(repeated):
        _say(f"passing over {folder}, whose spans are in the run's files too; name it to send only those")
    paths += [path for path in spooled if path.parent not in repeated]
    if not paths:
        cause = "no trace files (*.jsonl, *.json, gzipped or not) and no spool files"
        raise SourceError(source, f"{cause}; {GIVE_THE_TRACES}")
    return paths


class _GaveUp(Exception):
    pass


class _Upload:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._counts: Counter[str] = Counter()
        self._reported_states: set[str] = set()
        self._unreadable = 0
        self._answered = False
        self._began = 0.0

    def send_all(self, paths: list[Path]) -> int:
        finished, progress = True, Progress()
        try:
            for number, path in enumerate(paths, 1):
                if is_spool(path):
                    requests = from_spool_file(path, self._on_problem)
                else:
                    requests = from_trace_file(path, self._client.request_size, self._on_problem)
                for saved in requests:
                    self._send(saved)
                    progress(
                        f"sending file {number:,} of {len(paths):,}, {self._counts.total():,} spans so far"
                    )
        except _GaveUp as error:
            _say(f"cannot deliver to {self._client.endpoint.url} ({error}); stopped at {path}")
            _say(_CHECK_THE_BACKEND)
            finished = False
        finally:
            progress.clear()
        if self._unreadable:
            _say(f"what could not be read is not sent; {COPY_AGAIN}")
        sent = self._counts[DELIVERED]
        rejected = self._counts.total() - sent
        clauses = [f"Sent {sent} span{'' if sent == 1 else 's'} to {self._client.endpoint.url}"]
        if rejected:
            clauses.append(f"it rejected {rejected}")
        if self._unreadable:
            clauses.append(f"{self._unreadable} of the lines or files could not be read")
        show(f"{'; '.join(clauses)}.")
        return 0 if finished and not rejected and not self._unreadable else 1

    def _send(self, saved: SavedRequest) -> None:
        self._began = time.monotonic()
        outcome = self._client.deliver(saved.request, saved.spans, self._wait)
        assert outcome is not None  # `_wait` raises to give up
        self._answered = True
        # Wrong credentials or a wrong path would fail every request alike.
        if outcome.counts[Dropped.REFUSED] == saved.spans and not self._counts[DELIVERED]:
            raise _GaveUp(outcome.problems[Dropped.REFUSED])
        for state, problem in outcome.problems.items():
            if state not in self._reported_states:
                self._reported_states.add(state)
                _say(f"{self._client.endpoint.url} says: {problem}")
        self._counts += outcome.counts
        if not outcome.counts[Dropped.REFUSED]:
            saved.mark_sent()

    def _wait(self, error: RetryableError) -> bool:
        self._answered |= error.answered
        if time.monotonic() - self._began > (_RETRY_FOR_S if self._answered else _RETRY_FIRST_CONTACT_FOR_S):
            raise _GaveUp(error.problem)
        if (pause := max(error.retry_after_s, error.backoff_s)) > 2:
            _say(f"trying again in {pause:.0f} s ({error.problem})")
        time.sleep(pause)
        return True

    def _on_problem(self, problem: SourceError) -> None:
        """A writer that was killed, or is still at work, leaves a last line cut short. That is no failure."""
        self._unreadable += not isinstance(problem, CutShort)
        if self._unreadable <= _PROBLEMS_SHOWN:
            _say(str(problem))
