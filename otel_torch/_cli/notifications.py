"""Sends what `watch` finds to a webhook, and to a backend as spans.

Each destination has one queue and one thread, so one that is slow or away holds up nothing else.
"""

from __future__ import annotations

import queue
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import requests
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status, TracesData

from otel_torch._common import names
from otel_torch._common.names import Kind
from otel_torch._export.otlp.client import Client, RetryableError
from otel_torch._export.otlp.endpoint import Endpoint
from otel_torch._report.live.alerts import Alert
from otel_torch._report.render.tables import Json

SERVICE = "otel-torch-watch"
_MOST_WAITING = 1000
_TIMEOUT_S = 10
_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S = 1.0, 60.0
# A request that is refused outright is tried this often, so that it cannot block those behind it for good.
_TRIES_IF_REFUSED = 3


class Outbox:
    """Delivers in order. `deliver` returns once it has succeeded or given up."""

    def __init__(self, name: str, deliver: Callable[[Any], None], say: Callable[[str], None]) -> None:
        self._name, self._deliver, self._say = name, deliver, say
        self._waiting: queue.Queue[Any] = queue.Queue(_MOST_WAITING)
        threading.Thread(target=self._work, daemon=True).start()

    def put(self, item: Any) -> None:
        try:
            self._waiting.put_nowait(item)
        except queue.Full:
            self._say(f"{_MOST_WAITING:,} findings wait for {self._name}, so this one is not sent there")

    def close(self, deadline: float) -> None:
        while self._waiting.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.05)
        if left := self._waiting.unfinished_tasks:
            self._say(f"{self._name} did not get the last {left} of the findings")

    def _work(self) -> None:
        while True:
            self._deliver(self._waiting.get())
            self._waiting.task_done()


def webhook(url: str, say: Callable[[str], None]) -> Outbox:
    """The URL is the credential. Errors and answers may quote it, so only their kind is told."""

    def deliver(body: Json) -> None:
        backoff, refusals = _FIRST_BACKOFF_S, 0
        while True:
            try:
                with requests.post(
                    url, json=body, timeout=_TIMEOUT_S, allow_redirects=False, stream=True
                ) as answer:
                    code, asked = answer.status_code, answer.headers.get("retry-after", "")
            except (OSError, ValueError) as error:
                problem, asked = type(error).__name__, ""
            else:
                if 200 <= code < 300:
                    return
                problem, refusals = f"HTTP {code}", refusals + (code < 500 and code not in (408, 429))
            if refusals == _TRIES_IF_REFUSED:
                say(f"the webhook refused a finding ({problem})")
                return
            if backoff == _FIRST_BACKOFF_S:
                say(f"cannot post to the webhook ({problem}); trying again")
            time.sleep(min(float(asked) if asked.isdecimal() else backoff, _LONGEST_BACKOFF_S))
            backoff = min(2 * backoff, _LONGEST_BACKOFF_S)

    return Outbox("the webhook", deliver, say)


def backend(endpoint: Endpoint, say: Callable[[str], None]) -> Outbox:
    client = Client(endpoint)

    def deliver(request: bytes) -> None:
        told: set[str] = set()

        def wait(error: RetryableError) -> bool:
            if error.problem not in told:
                told.add(error.problem)
                say(f"cannot deliver to {endpoint.url} ({error.problem}); trying again")
            time.sleep(max(error.retry_after_s, error.backoff_s))
            return True

        outcome = client.deliver(request, 1, wait)
        for problem in outcome.problems.values() if outcome else ():
            say(f"{endpoint.url} says: {problem}")

    return Outbox(endpoint.url, deliver, say)


def as_span(event: Json, alert: Alert) -> bytes:
    """An OTLP request. The span has no `torch.kind`, so no report takes it for a part of the run."""
    now, is_found = time.time_ns(), event["event"] == "found"
    span = Span(
        trace_id=secrets.token_bytes(16),
        span_id=secrets.token_bytes(8),
        name=f"{event['event']} {event['kind']}",
        kind=Span.SPAN_KIND_INTERNAL,
        start_time_unix_nano=now - 10**6,
        end_time_unix_nano=now,
        links=_links(alert),
        status=Status(code=Status.STATUS_CODE_ERROR, message=event["message"]) if is_found else None,
    )
    texts = {
        names.RUN_ID: event["run_id"],
        names.FINDING_KIND: event["kind"],
        names.FINDING_EVENT: event["event"],
        names.FINDING_MESSAGE: event["message"],
        names.FINDING_PHASE: event["phase"],
    }
    for key, text in texts.items():
        span.attributes.add(key=key).value.string_value = text
    ranks = span.attributes.add(key=names.FINDING_RANKS).value.array_value
    ranks.SetInParent()
    for rank in event["ranks"]:
        ranks.values.add(int_value=rank)
    request = TracesData()
    part = request.resource_spans.add()
    part.resource.attributes.add(key="service.name").value.string_value = SERVICE
    scope = part.scope_spans.add(spans=[span])
    scope.scope.name = names.SCOPE
    return request.SerializeToString()


def _links(alert: Alert) -> list[Span.Link]:
    """In each trace that shows the finding, to the span of a blamed rank if there is one."""
    spans, links = alert.report.run.spans, []
    for trace_id in alert.finding.trace_ids:
        if len(rows := np.flatnonzero(spans.trace.among(trace_id))):
            is_blamed, is_top = (
                np.isin(spans.rank[rows], alert.finding.ranks),
                spans.kind.take(rows).among(Kind.RANK),
            )
            span_id = int(spans.span_id[rows[(2 * is_blamed + is_top).argmax()]])
            links.append(Span.Link(trace_id=bytes.fromhex(trace_id), span_id=span_id.to_bytes(8, "big")))
    return links
