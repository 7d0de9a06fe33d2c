"""OTLP over HTTP, on one kept-alive connection.

The stock exporter hides partial success, takes a redirect for success and retries on a schedule of its own.
So this uses urllib3 directly, which also costs less CPU for each request than `requests` does.
"""

from __future__ import annotations

import contextlib
import email.utils
import http.client
import logging
import math
import ssl
import time
import urllib.request
import zlib
from contextvars import ContextVar
from typing import Any
from urllib.parse import urlsplit

import certifi
import urllib3
from urllib3.exceptions import HTTPError, ProtocolError

from otel_torch._export.otlp.endpoint import Endpoint, basic_authorization
from otel_torch._export.otlp.transport import (
    CREDENTIALS_ADVICE,
    TLS_ADVICE,
    USER_AGENT,
    Reply,
    ReplyKind,
    accepted,
)

_RETRYABLE = (429, 502, 503, 504)
_LONGEST_RESPONSE = 4 << 20
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_PROTOBUF = "application/x-protobuf"
_NOT_OTLP = "this is not an OTLP/HTTP receiver; those usually listen on port 4318"
_OTHER_PROTOCOL = "if this port is for gRPC, set the protocol to grpc; if for TLS, use https://"
_ADVICE = {401: CREDENTIALS_ADVICE, 403: CREDENTIALS_ADVICE, 404: _NOT_OTLP, 405: _NOT_OTLP}

# urllib3 logs the URL of every request at DEBUG, and a query may hold a credential.
_sending = ContextVar("otel_torch.sending", default=False)
logging.getLogger("urllib3.connectionpool").addFilter(lambda _: not _sending.get())


class HttpTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._url = endpoint.url + (endpoint.query and f"?{endpoint.query}")
        self._headers = {"user-agent": USER_AGENT, **endpoint.headers, "content-type": _PROTOBUF}
        if endpoint.compression in _WINDOW_BITS:
            self._headers["content-encoding"] = endpoint.compression
        self._pool: urllib3.PoolManager | None = None
        self._has_answered = False
        self._connected = False

    def post(self, request: bytes) -> Reply:
        if bits := _WINDOW_BITS.get(self._endpoint.compression):
            compressor = zlib.compressobj(1, wbits=bits)
            request = compressor.compress(request) + compressor.flush()
        token = _sending.set(True)
        try:
            if self._connected:
                # A server may close an idle connection just as we use it. That is not an outage.
                with contextlib.suppress(ProtocolError, urllib3.exceptions.SSLError):
                    return self._exchange(request)
            return self._exchange(request)
        except (HTTPError, OSError, ValueError) as error:
            return self._unreachable(_root_cause(error))
        finally:
            _sending.reset(token)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.clear()

    def abandon(self) -> None:
        """The child makes a transport of its own, and never uses this one."""

    def _exchange(self, request: bytes) -> Reply:
        if self._pool is None:
            self._pool = _new_pool(self._endpoint)
        self._connected = False
        response = self._pool.urlopen(
            "POST", self._url, body=request, headers=self._headers, redirect=False, preload_content=False
        )
        self._has_answered = True
        body = response.read(_LONGEST_RESPONSE, decode_content=False)
        cut_short = response.length_remaining and len(body) < _LONGEST_RESPONSE
        # After 413 the server may not have read the whole request, so the connection cannot be used again.
        self._connected = response.closed and not cut_short and response.status != 413
        if not self._connected:
            response.close()
            self.close()
        if cut_short:
            return Reply(ReplyKind.UNREACHABLE, "the answer was cut short")
        return _reply(response, body)

    def _unreachable(self, error: BaseException) -> Reply:
        if isinstance(error, TimeoutError):
            return Reply(ReplyKind.UNREACHABLE, f"no answer in {self._endpoint.timeout:g} s")
        detail = getattr(error, "strerror", None) or str(error) or type(error).__name__
        hung_up = isinstance(error, ConnectionResetError) and not self._has_answered
        if isinstance(error, http.client.BadStatusLine) and not isinstance(error, ConnectionError):
            return Reply(ReplyKind.UNREACHABLE, "the answer is not HTTP/1", _OTHER_PROTOCOL)
        if not self._endpoint.secure:
            return Reply(ReplyKind.UNREACHABLE, detail, _OTHER_PROTOCOL if hung_up else "")
        about_tls = hung_up or isinstance(error, (ssl.SSLError, FileNotFoundError, PermissionError))
        return Reply(ReplyKind.UNREACHABLE, detail, TLS_ADVICE if about_tls else "")


def _new_pool(endpoint: Endpoint) -> urllib3.PoolManager:
    system = ssl.get_default_verify_paths()
    options: dict[str, Any] = {
        "timeout": endpoint.timeout,
        "retries": False,
        # Slim images have no certificates of their own.
        "ca_certs": endpoint.certificate or system.cafile or certifi.where(),
        "ca_cert_dir": None if endpoint.certificate else system.capath,
        "cert_file": endpoint.client_certificate,
        "key_file": endpoint.client_key,
        # With no password given, OpenSSL would ask for one on the terminal.
        "key_password": "",
    }
    proxy = urllib.request.getproxies().get("https" if endpoint.secure else "http")
    if not proxy or endpoint.is_local or urllib.request.proxy_bypass(endpoint.address):
        return urllib3.PoolManager(**options)
    url = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
    # Without the password, so that no error message can quote it.
    address = f"{url.scheme}://{url.netloc.rpartition('@')[2]}"
    return urllib3.ProxyManager(
        address, proxy_headers=basic_authorization("proxy-authorization", url), **options
    )


def _root_cause(error: BaseException) -> BaseException:
    """urllib3 wraps the error of the socket or of TLS, which says best what is wrong."""
    while isinstance(error, HTTPError) and (cause := error.__cause__ or error.__context__):
        error = cause
    return error


def _reply(response: urllib3.BaseHTTPResponse, body: bytes) -> Reply:
    status, content_type = response.status, response.headers.get("content-type", "")
    web_page = content_type.startswith("text/html")
    if 200 <= status < 300:
        # Jaeger's UI, for one, answers every path with its front page.
        if web_page and body.lstrip().startswith(b"<"):
            return Reply(ReplyKind.UNREACHABLE, "the answer is a web page", _NOT_OTLP)
        return accepted(body)
    detail = f"HTTP {status} {response.reason}"
    if body and not web_page:
        detail = f"{detail}: {_error_message(body, content_type)}"
    if status in _RETRYABLE:
        return Reply(
            ReplyKind.BUSY, detail, retry_after=_retry_after(response.headers.get("retry-after", ""))
        )
    if status == 413:
        return Reply(ReplyKind.TOO_LARGE, detail)
    advice = "redirects are not followed; set the endpoint to the final URL" if status < 400 else ""
    return Reply(ReplyKind.REFUSED, detail, _ADVICE.get(status, advice))


def _error_message(body: bytes, content_type: str) -> str:
    """An OTLP receiver answers with a `google.rpc.Status`. A proxy in front of it answers with text."""
    if "protobuf" in content_type:
        # The request must still be retried if the body is damaged, or protobuf's installation is.
        with contextlib.suppress(Exception):
            from google.rpc.status_pb2 import Status

            return str(Status.FromString(body).message)
    return body.decode(errors="replace")


def _retry_after(header: str) -> float:
    """Seconds, from a number or a date."""
    with contextlib.suppress(ValueError):
        return max(float(header), 0) if math.isfinite(float(header)) else 0
    with contextlib.suppress(ValueError, OverflowError):
        return max(email.utils.parsedate_to_datetime(header).timestamp() - time.time(), 0)
    return 0
