"""Sends one request as OTLP prescribes: it retries, splits, and counts the spans that were refused.

A client belongs to one thread. Training, `send` and `doctor` differ only in how long they wait.
"""

from __future__ import annotations

import contextlib
import importlib
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from otel_torch._export.counters import DELIVERED, Dropped
from otel_torch._export.otlp.endpoint import GRPC, Endpoint
from otel_torch._export.otlp.transport import Reply, ReplyKind, Transport

# Well under the 4 MiB at which gRPC servers stop, and the 1 MiB of nginx, even when a batch doubles it.
_REQUEST_SIZE = 256_000
_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S = 0.25, 8.0
# If a server asks us to wait longer than this, we retry after this long anyway.
_LONGEST_RETRY_AFTER_S = 300.0
_LONGEST_DETAIL = 300
_NEEDED_LATER = (
    "encodings.idna",
    "google.rpc.status_pb2",
    "opentelemetry.proto.collector.trace.v1.trace_service_pb2",
)


@dataclass(frozen=True)
class RetryableError:
    """Describes a request that failed and may be sent again."""

    problem: str
    answered: bool  # False if the server could not be reached
    retry_after_s: float  # the wait that the server asked for
    backoff_s: float  # our own wait, with jitter


@dataclass
class Outcome:
    counts: Counter[str] = field(default_factory=Counter)  # spans by their state, as in `ExportCounters`
    problems: dict[str, str] = field(default_factory=dict)  # what the server said, by state


class Client:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.request_size = _REQUEST_SIZE  # a target in bytes; it shrinks if the server's limit is lower
        self.transport = _new_transport(endpoint)
        self._random = random.Random()  # using the global one would change a seeded run

    def deliver(self, request: bytes, spans: int, wait: Callable[[RetryableError], bool]) -> Outcome | None:
        """`wait` sleeps before each retry. If it returns False, we give up and return None."""
        outcome = Outcome()
        parts = [(request, spans)]
        while parts:
            request, spans = parts.pop()
            if (reply := self._post_until_answered(request, wait)) is None:
                return None
            if reply.kind is ReplyKind.TOO_LARGE and spans > 1:
                self.request_size = min(self.request_size, len(request) // 2)
                parts += reversed(_halves(request))
                continue
            if reply.kind is ReplyKind.ACCEPTED:
                lost = min(reply.rejected, spans)
                state = Dropped.PARTIAL_SUCCESS if lost else DELIVERED
            else:
                lost = spans
                state = Dropped.TOO_LARGE if reply.kind is ReplyKind.TOO_LARGE else Dropped.REFUSED
            outcome.counts[DELIVERED] += spans - lost
            outcome.counts[state] += lost
            if lost or reply.detail:
                outcome.problems[state] = self._problem(reply)
        return outcome

    def close(self) -> None:
        self.transport.close()

    def _post_until_answered(self, request: bytes, wait: Callable[[RetryableError], bool]) -> Reply | None:
        backoff = _FIRST_BACKOFF_S
        while (reply := self.transport.post(request)).kind in (ReplyKind.BUSY, ReplyKind.UNREACHABLE):
            # Ranks fail together, and must not all come back together.
            retry_after = min(reply.retry_after, _LONGEST_RETRY_AFTER_S) * self._random.uniform(1, 1.2)
            jittered = backoff * self._random.uniform(0.5, 1.5)
            if not wait(
                RetryableError(self._problem(reply), reply.kind is ReplyKind.BUSY, retry_after, jittered)
            ):
                return None
            backoff = min(2 * backoff, _LONGEST_BACKOFF_S)
        return reply

    def _problem(self, reply: Reply) -> str:
        detail = " ".join(self.endpoint.redacted(reply.detail).split())[:_LONGEST_DETAIL]
        detail = "".join(filter(str.isprintable, detail)) or "no reason given"
        wrong_port = (
            self.endpoint.port_hint() if reply.kind in (ReplyKind.UNREACHABLE, ReplyKind.REFUSED) else ""
        )
        advice = wrong_port or reply.advice
        return f"{detail}; {advice}" if advice else detail


def _new_transport(endpoint: Endpoint) -> Transport:
    """Imports all that sending may need. A fork during an import on another thread can hang the child."""
    for module in _NEEDED_LATER:
        # Plain success needs no protobuf, so an installation that breaks it can still deliver.
        with contextlib.suppress(Exception):
            importlib.import_module(module)
    if endpoint.protocol == GRPC:
        from otel_torch._export.otlp.grpc_transport import GrpcTransport

        return GrpcTransport(endpoint)
    from otel_torch._export.otlp.http_transport import HttpTransport

    return HttpTransport(endpoint)


def _halves(request: bytes) -> list[tuple[bytes, int]]:
    """Two requests, each with its number of spans."""
    from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

    halves = []
    for first in (True, False):
        data = TracesData.FromString(request)
        scopes = [scope for resource in data.resource_spans for scope in resource.scope_spans]
        before_cut = sum(len(scope.spans) for scope in scopes) // 2
        for scope in scopes:
            cut = min(before_cut, len(scope.spans))
            before_cut -= cut
            del scope.spans[slice(cut, None) if first else slice(cut)]
        used = [part for part in data.resource_spans if any(scope.spans for scope in part.scope_spans)]
        halves.append(
            (TracesData(resource_spans=used).SerializeToString(), sum(len(s.spans) for s in scopes))
        )
    return halves
