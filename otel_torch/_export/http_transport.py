"""OTLP over HTTP, on one kept-alive connection.

The stock exporter hides partial success, takes a redirect for success and retries on a clock of its own, so
this uses `http.client`.
"""

from __future__ import annotations

import contextlib
import email.utils
import http.client
import math
import os
import re
import ssl
import time
import urllib.request
import zlib
from urllib.parse import quote, urlsplit

from otel_torch._export.endpoint import Endpoint, basic_authorization
from otel_torch._export.transport import CREDENTIALS_ADVICE, TLS_ADVICE, USER_AGENT, Reply, Verdict, accepted

_RETRYABLE = (429, 502, 503, 504)
_LONGEST_RESPONSE = 4 << 20
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_NOT_OTLP = "this is not an OTLP/HTTP receiver; those usually listen on port 4318"
_OTHER_PROTOCOL = "if this port is for gRPC, set the protocol to grpc; if for TLS, use https://"
_ADVICE = {401: CREDENTIALS_ADVICE, 403: CREDENTIALS_ADVICE, 404: _NOT_OTLP, 405: _NOT_OTLP}


class HttpTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._target = quote(endpoint.path + (endpoint.query and f"?{endpoint.query}"), safe="%/?&=:+,;@")
        self._headers = {
            "user-agent": USER_AGENT,
            **endpoint.headers,
            "content-type": "application/x-protobuf",
        }
        if endpoint.compression in _WINDOW_BITS:
            self._headers["content-encoding"] = endpoint.compression
        self._connection: http.client.HTTPConnection | None = None
        self._has_answered = False

    def post(self, request: bytes) -> Reply:
        if bits := _WINDOW_BITS.get(self._endpoint.compression):
            packer = zlib.compressobj(1, wbits=bits)
            request = packer.compress(request) + packer.flush()
        try:
            if self._connection and self._connection.sock:
                # A server may close an idle connection at any time. That is no outage.
                with contextlib.suppress(ConnectionError, ssl.SSLEOFError):
                    return self._exchange(request)
                self.close()
            return self._exchange(request)
        except (OSError, http.client.HTTPException, UnicodeError) as error:
            self.close()
            return self._unreachable(error)

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def abandon(self) -> None:
        # Not close(): that takes the lock of a response that the parent may have been reading.
        if self._connection and self._connection.sock and (descriptor := self._connection.sock.detach()) >= 0:
            os.close(descriptor)

    def _exchange(self, request: bytes) -> Reply:
        connection = self._connection = self._connection or self._new_connection()
        if not connection.sock:
            connection.connect()
        # A server may answer, with 413 above all, and hang up before it has read the request.
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):
            connection.request("POST", self._target, request, self._headers)
        response = connection.getresponse()
        self._has_answered = True
        body = response.read(_LONGEST_RESPONSE)
        if response.length and len(body) < _LONGEST_RESPONSE:
            raise http.client.IncompleteRead(b"")
        if not response.isclosed() or response.status == 413:
            self.close()
        return _reply(response, body)

    def _new_connection(self) -> http.client.HTTPConnection:
        endpoint = self._endpoint
        host, port = endpoint.host, endpoint.port
        proxy = urllib.request.getproxies().get("https" if endpoint.secure else "http")
        if proxy and (
            host in ("localhost", "127.0.0.1", "::1") or urllib.request.proxy_bypass(endpoint.address)
        ):
            proxy = None
        credentials = {}
        if proxy:
            parts = urlsplit(proxy if "://" in proxy else f"//{proxy}")
            host, port = parts.hostname or "", parts.port or 80
            credentials = basic_authorization("proxy-authorization", parts)
        if endpoint.secure:
            context = _tls_context(endpoint)
            connection = http.client.HTTPSConnection(host, port, timeout=endpoint.timeout, context=context)
            if proxy:
                connection.set_tunnel(endpoint.host, endpoint.port, credentials)
            return connection
        if proxy:
            self._target = f"http://{endpoint.address}{self._target}"
            self._headers |= credentials
        return http.client.HTTPConnection(host, port, timeout=endpoint.timeout)

    def _unreachable(self, error: Exception) -> Reply:
        if isinstance(error, TimeoutError):
            return Reply(Verdict.UNREACHABLE, f"no answer in {self._endpoint.timeout:g} s")
        detail = getattr(error, "strerror", None) or str(error) or type(error).__name__
        hung_up = isinstance(error, ConnectionResetError) and not self._has_answered
        if isinstance(error, http.client.BadStatusLine) and not isinstance(error, ConnectionError):
            return Reply(Verdict.UNREACHABLE, "the answer is not HTTP/1", _OTHER_PROTOCOL)
        if not self._endpoint.secure:
            return Reply(Verdict.UNREACHABLE, detail, _OTHER_PROTOCOL if hung_up else "")
        about_tls = hung_up or isinstance(error, (ssl.SSLError, FileNotFoundError, PermissionError))
        return Reply(Verdict.UNREACHABLE, detail, TLS_ADVICE if about_tls else "")


def _tls_context(endpoint: Endpoint) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=endpoint.certificate)
    if not endpoint.certificate and not context.cert_store_stats()["x509_ca"]:
        # Slim images have no store of their own. The stock exporter brings this one.
        with contextlib.suppress(ImportError):
            import certifi

            context.load_verify_locations(certifi.where())
    if endpoint.client_certificate:
        # With no password given, OpenSSL would ask for one on the terminal.
        context.load_cert_chain(endpoint.client_certificate, endpoint.client_key, password="")
    return context


def _reply(response: http.client.HTTPResponse, body: bytes) -> Reply:
    status = response.status
    web_page = response.getheader("content-type", "").startswith("text/html")
    if 200 <= status < 300:
        # Jaeger's UI, for one, answers every path with its front page.
        if web_page and body.lstrip().startswith(b"<"):
            return Reply(Verdict.UNREACHABLE, "the answer is a web page", _NOT_OTLP)
        return accepted(body)
    detail = f"HTTP {status} {response.reason}"
    if body and not web_page:
        # The body is text, or a google.rpc.Status whose only text is its message.
        words = re.findall(rb"[ -~]{4,}", re.sub(rb"(?s)^(\x08.)?\x12[\x80-\xff]?.", b"", body))
        detail = f"{detail}: {b' '.join(words).decode()}"
    if status in _RETRYABLE:
        return Reply(Verdict.BUSY, detail, retry_after=_retry_after(response.getheader("retry-after", "")))
    if status == 413:
        return Reply(Verdict.TOO_LARGE, detail)
    advice = "redirects are not followed; set the endpoint to the final URL" if status < 400 else ""
    return Reply(Verdict.REFUSED, detail, _ADVICE.get(status, advice))


def _retry_after(header: str) -> float:
    """Seconds, from a number or a date."""
    with contextlib.suppress(ValueError):
        return max(float(header), 0) if math.isfinite(float(header)) else 0
    with contextlib.suppress(ValueError, OverflowError):
        return max(email.utils.parsedate_to_datetime(header).timestamp() - time.time(), 0)
    return 0
