"""The reply to one OTLP request, in the same form for HTTP and gRPC."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Protocol

from otel_torch._common.version import __version__

USER_AGENT = f"otel-torch/{__version__}"


class ReplyKind(enum.Enum):
    ACCEPTED = enum.auto()
    BUSY = enum.auto()  # the server asked for a retry
    UNREACHABLE = enum.auto()  # no answer came
    TOO_LARGE = enum.auto()
    REFUSED = enum.auto()  # OTLP forbids a retry


@dataclass(frozen=True)
class Reply:
    kind: ReplyKind
    detail: str = ""  # may quote the server
    advice: str = ""
    rejected: int = 0
    retry_after: float = 0


class Transport(Protocol):
    """One connection, used by one thread."""

    def post(self, request: bytes) -> Reply: ...

    def close(self) -> None: ...

    def abandon(self) -> None:
        """Called in a forked child. Nothing may be sent on the parent's connection, even to close it."""


CREDENTIALS_ADVICE = "check the credentials in `headers` or OTEL_EXPORTER_OTLP_HEADERS"
TLS_ADVICE = (
    "check that the endpoint speaks TLS, and OTEL_EXPORTER_OTLP_CERTIFICATE, "
    "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY"
)


def accepted(response: bytes) -> Reply:
    """The reply for a successful response, which may still reject some of the spans."""
    # Nearly every response is one of these two.
    if response in (b"", b"\x0a\x00"):
        return Reply(ReplyKind.ACCEPTED)
    from google.protobuf.message import DecodeError
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

    try:
        partial = ExportTraceServiceResponse.FromString(response).partial_success
    except DecodeError:
        return Reply(ReplyKind.ACCEPTED)
    return Reply(ReplyKind.ACCEPTED, partial.error_message, rejected=max(partial.rejected_spans, 0))
