"""OTLP over gRPC. Importing this module loads gRPC, so it is imported only when that is the protocol."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status

from otel_torch._export.otlp.endpoint import METRICS, TRACES, Endpoint
from otel_torch._export.otlp.transport import (
    CREDENTIALS_ADVICE,
    TLS_ADVICE,
    USER_AGENT,
    Reply,
    ReplyKind,
    accepted,
)

_METHODS = {
    TRACES: "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
    METRICS: "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
}
_RETRYABLE = ("CANCELLED", "DEADLINE_EXCEEDED", "ABORTED", "OUT_OF_RANGE", "UNAVAILABLE", "DATA_LOSS")
_COMPRESSION = {"gzip": grpc.Compression.Gzip, "deflate": grpc.Compression.Deflate}
_OPTIONS = (
    ("grpc.primary_user_agent", USER_AGENT),
    # Otherwise a new channel inherits the old one's wait before reconnecting, which grows to two minutes.
    ("grpc.use_local_subchannel_pool", 1),
)
# gRPC has no status codes for these, so we look at the message.
_TOO_LARGE = re.compile("larger than|too large|too big", re.IGNORECASE)
_NO_CONNECTION = re.compile("failed to connect|resol|socket closed|connection reset", re.IGNORECASE)
_NOT_HTTP2 = re.compile("http1|parsing HTTP/2", re.IGNORECASE)
_ABOUT_TLS = re.compile("ssl|tls|handshake", re.IGNORECASE)
_ADVICE = {
    "UNAUTHENTICATED": CREDENTIALS_ADVICE,
    "PERMISSION_DENIED": CREDENTIALS_ADVICE,
    "UNIMPLEMENTED": "this is not an OTLP/gRPC receiver; those usually listen on port 4317",
}

# A forked child must not even destroy its parent's channel.
_inherited: list[object] = []


class GrpcTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._metadata = tuple(endpoint.headers.items())
        self._channel: Any = None

    def post(self, request: bytes) -> Reply:
        try:
            self._channel = self._channel or self._new_channel()
        except OSError as error:
            return Reply(ReplyKind.UNREACHABLE, f"{error.filename}: {error.strerror}", TLS_ADVICE)
        export = self._channel.unary_unary(_METHODS[self._endpoint.signal])
        try:
            return accepted(export(request, timeout=self._endpoint.timeout, metadata=self._metadata))
        except grpc.RpcError as error:
            reply = self._failure(error)
        if reply.kind is ReplyKind.UNREACHABLE:
            self.close()
        return reply

    def close(self) -> None:
        channel, self._channel = self._channel, None
        if channel:
            channel.close()

    def abandon(self) -> None:
        _inherited.append(self)

    def _new_channel(self) -> Any:
        endpoint = self._endpoint
        compression = _COMPRESSION.get(endpoint.compression)
        options = (*_OPTIONS, ("grpc.enable_http_proxy", int(not endpoint.is_local)))
        if not endpoint.secure:
            return grpc.insecure_channel(endpoint.address, options, compression)
        paths = (
            endpoint.certificate,
            endpoint.client_key or endpoint.client_certificate,
            endpoint.client_certificate,
        )
        credentials = grpc.ssl_channel_credentials(*(path and Path(path).read_bytes() for path in paths))
        return grpc.secure_channel(endpoint.address, credentials, options, compression)

    def _failure(self, error: Any) -> Reply:
        code, message = error.code().name, error.details() or ""
        detail, delay = f"{code}: {message}", _retry_delay(error)
        if code == "DEADLINE_EXCEEDED":
            return Reply(ReplyKind.UNREACHABLE, f"no answer in {self._endpoint.timeout:g} s")
        if code == "UNAVAILABLE" and delay is None and _NO_CONNECTION.search(message):
            if _NOT_HTTP2.search(message):
                return Reply(
                    ReplyKind.UNREACHABLE, detail, "it speaks HTTP/1: set the protocol to http/protobuf"
                )
            return Reply(ReplyKind.UNREACHABLE, detail, TLS_ADVICE if _ABOUT_TLS.search(message) else "")
        if code in _RETRYABLE or (code == "RESOURCE_EXHAUSTED" and delay is not None):
            return Reply(ReplyKind.BUSY, detail, retry_after=delay or 0)
        if code == "RESOURCE_EXHAUSTED" and _TOO_LARGE.search(message):
            return Reply(ReplyKind.TOO_LARGE, detail)
        return Reply(ReplyKind.REFUSED, detail, _ADVICE.get(code, ""))


def _retry_delay(error: Any) -> float | None:
    """The seconds in the server's RetryInfo, which Go servers pack into the status and others send alone."""
    trailers = dict(error.trailing_metadata() or ())
    packed, alone = trailers.get("grpc-status-details-bin"), trailers.get("google.rpc.retryinfo-bin")
    if packed is None and alone is None:
        return None
    try:
        details = Status.FromString(packed or b"").details
        info = next((detail.value for detail in details if detail.Is(RetryInfo.DESCRIPTOR)), alone)
        return None if info is None else float(RetryInfo.FromString(info).retry_delay.ToNanoseconds() / 1e9)
    except (DecodeError, ValueError):
        return None
