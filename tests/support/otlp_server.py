"""An OTLP receiver on loopback, over HTTP or gRPC, that fails in the ways it is told to.

with OtlpServer("grpc") as server:
    server.script = [Answer(503), Answer(rejected=2)]   # the next requests
    server.default = HANG                               # all after those
"""

import functools
import gzip
import http.server
import socket
import ssl
import struct
import subprocess
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.json_format import MessageToDict
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

from tests.support.processes import free_port
from tests.support.traces import from_otlp_json

PROTOCOLS = ("http/protobuf", "grpc")
_GRPC_CODES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    404: "UNIMPLEMENTED",
    413: "RESOURCE_EXHAUSTED",
    429: "RESOURCE_EXHAUSTED",
    500: "INTERNAL",
    503: "UNAVAILABLE",
}


@dataclass(frozen=True)
class Answer:
    """An HTTP status, or over gRPC its counterpart."""

    status: int = 200
    message: str = ""
    retry_after: float | str | None = None
    rejected: int = 0  # the request's last spans
    fault: str = ""


OK = Answer()
HANG = Answer(503, fault="hang")  # until `recover` or `stop`
RESET = Answer(503, fault="reset")  # in the middle of the reply


@dataclass
class Request:
    time: float
    peer: str
    path: str
    headers: dict
    message: ExportTraceServiceRequest
    answer: Answer

    @property
    def spans(self):
        return [s for part in self.message.resource_spans for scope in part.scope_spans for s in scope.spans]


class Certificates:
    """A throwaway authority, with a certificate for a loopback server and one for a client."""

    def __init__(self, directory: Path):
        self.authority, self.server, self.client = (
            directory / f"{n}.pem" for n in ("ca", "server", "client")
        )
        self._issue(self.authority, "keyUsage=keyCertSign")
        signed = (
            "-CA",
            self.authority,
            "-CAkey",
            self.key(self.authority),
            "-addext",
            "basicConstraints=CA:FALSE",
        )
        self._issue(self.server, "subjectAltName=DNS:localhost,IP:127.0.0.1", *signed)
        self._issue(self.client, "extendedKeyUsage=clientAuth", *signed)

    @staticmethod
    def key(certificate):
        return certificate.with_suffix(".key")

    def _issue(self, path, extension, *more):
        new = ["openssl", "req", "-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
        names = ["-subj", f"/CN={path.stem}", "-out", path, "-keyout", self.key(path)]
        subprocess.run([*new, *names, "-addext", extension, *more], check=True, capture_output=True)


class OtlpServer:
    """Until `start`, and after `stop`, connections to its port are refused."""

    def __init__(self, protocol="http/protobuf", tls: Certificates | None = None, mutual=False):
        self.protocol, self.tls, self.mutual = protocol, tls, mutual
        self.port = free_port()
        self.endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self.script, self.default = [], OK
        self.size_limit = 4 << 20
        self.requests, self.metrics_requests = [], []
        self._recovered = threading.Event()
        self._listener = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    @property
    def settings(self):
        return {"endpoint": self.endpoint, "protocol": self.protocol}

    @property
    def env(self):
        return {f"OTEL_TORCH_{name.upper()}": value for name, value in self.settings.items()}

    def start(self):
        self._recovered = threading.Event()
        self._listener = (_GrpcListener if self.protocol == "grpc" else _HttpListener)(self)
        return self

    def stop(self):
        listener, self._listener = self._listener, None
        self._recovered.set()
        if listener:
            listener.stop()

    def recover(self):
        self.script, self.default = [], OK
        recovered, self._recovered = self._recovered, threading.Event()
        recovered.set()

    def accepted(self):
        """The number of spans acknowledged."""
        return sum(max(len(r.spans) - r.answer.rejected, 0) for r in self.requests if r.answer.status == 200)

    def spans(self):
        """The spans of the requests that succeeded. Fails if one came twice."""
        return from_otlp_json(as_otlp_json(r.message) for r in self.requests if r.answer.status == 200)

    def receive(self, peer, path, headers, body):
        recovered = self._recovered
        if len(body) > self.size_limit:
            answer = Answer(413, "received message larger than max")
        else:
            answer = self.script.pop(0) if self.script else self.default
        is_metrics = "metrics" in path
        message = (ExportMetricsServiceRequest if is_metrics else ExportTraceServiceRequest).FromString(body)
        received = self.metrics_requests if is_metrics else self.requests
        received.append(Request(time.monotonic(), peer, path, headers, message, answer))
        if answer.fault == "hang":
            recovered.wait()
        return answer


def as_otlp_json(message):
    document = MessageToDict(message, use_integers_for_enums=True)
    for part, printed_part in zip(message.resource_spans, document["resourceSpans"], strict=True):
        for scope, printed_scope in zip(part.scope_spans, printed_part["scopeSpans"], strict=True):
            for span, printed in zip(scope.spans, printed_scope.setdefault("spans", []), strict=True):
                printed["parentSpanId"] = span.parent_span_id.hex()
                for holder, out in [(span, printed), *zip(span.links, printed.get("links", []), strict=True)]:
                    out["traceId"], out["spanId"] = holder.trace_id.hex(), holder.span_id.hex()
    return document


def _success(answer):
    partial = {"rejected_spans": answer.rejected, "error_message": answer.message}
    return ExportTraceServiceResponse(partial_success=partial).SerializeToString()


class _HttpHandler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        length = int(self.headers["content-length"])
        if len(body := self.rfile.read(length)) < length:
            return
        body = {"gzip": gzip.decompress, "deflate": zlib.decompress}.get(
            self.headers["content-encoding"], bytes
        )(body)
        headers = {name.lower(): value for name, value in self.headers.items()}
        answer = self.server.owner.receive(str(self.client_address), self.path, headers, body)
        if answer.fault == "reset":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\n\x0a")
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
            return
        reply = (
            _success(answer) if answer.status == 200 else Status(message=answer.message).SerializeToString()
        )
        self.send_response(answer.status)
        if answer.retry_after is not None:
            self.send_header("Retry-After", str(answer.retry_after))
        self.send_header("Content-Type", "application/x-protobuf")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass


class _HttpListener(http.server.ThreadingHTTPServer):
    def __init__(self, owner):
        super().__init__(("127.0.0.1", owner.port), _HttpHandler)
        self.owner, self._connections = owner, []
        if tls := owner.tls:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tls.authority)
            context.load_cert_chain(tls.server, tls.key(tls.server))
            context.verify_mode = ssl.CERT_REQUIRED if owner.mutual else ssl.CERT_NONE
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def process_request(self, request, address):
        self._connections.append(request)
        super().process_request(request, address)

    def handle_error(self, *_):
        """Clients hang up and fail handshakes on purpose."""

    def stop(self):
        self.shutdown()
        self.server_close()
        for connection in self._connections:
            if connection.fileno() >= 0:
                try:
                    connection.shutdown(socket.SHUT_RDWR)
                except OSError:
                    connection.close()


class _GrpcListener:
    def __init__(self, owner):
        import grpc

        self._owner, self._codes = owner, grpc.StatusCode
        services = [
            grpc.method_handlers_generic_handler(
                f"opentelemetry.proto.collector.{name}",
                {"Export": grpc.unary_unary_rpc_method_handler(functools.partial(self._export, name))},
            )
            for name in ("trace.v1.TraceService", "metrics.v1.MetricsService")
        ]
        self._server = grpc.server(ThreadPoolExecutor(32), services)
        address = f"127.0.0.1:{owner.port}"
        if tls := owner.tls:
            pair = tls.key(tls.server).read_bytes(), tls.server.read_bytes()
            authority = tls.authority.read_bytes() if owner.mutual else None
            self._server.add_secure_port(
                address, grpc.ssl_server_credentials([pair], authority, owner.mutual)
            )
        else:
            self._server.add_insecure_port(address)
        self._server.start()

    def stop(self):
        self._server.stop(0).wait()

    def _export(self, service, body, context):
        answer = self._owner.receive(context.peer(), service, dict(context.invocation_metadata()), body)
        if answer.status == 200:
            return _success(answer)
        if answer.fault == "reset":
            context.send_initial_metadata(())
            context.cancel()
            return b""
        if answer.retry_after is not None:
            status = Status()
            status.details.add().Pack(RetryInfo(retry_delay={"seconds": int(answer.retry_after)}))
            context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
        return context.abort(self._codes[_GRPC_CODES[answer.status]], answer.message)
