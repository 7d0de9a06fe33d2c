"""Where and how OTLP is sent: our settings first, then the standard variables."""

from __future__ import annotations

import base64
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar
from urllib.parse import SplitResult, unquote, urlsplit

from otel_torch._config import parsers
from otel_torch._config.settings import Option, Settings

GRPC, HTTP = "grpc", "http/protobuf"
TRACES, METRICS = "traces", "metrics"
TRACES_PATH = f"/v1/{TRACES}"
_PORTS = {GRPC: 4317, HTTP: 4318}
_PREFIX = "OTEL_EXPORTER_OTLP_"
_DEFAULT_TIMEOUT_S = 10.0
# Sockets and gRPC refuse an infinite timeout.
_LONGEST_TIMEOUT_S = 86_400.0

_T = TypeVar("_T")


@dataclass(frozen=True)
class Endpoint:
    protocol: str
    secure: bool
    host: str
    port: int
    path: str  # empty for gRPC
    query: str = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)
    timeout: float
    compression: str
    certificate: str | None
    client_certificate: str | None
    client_key: str | None
    signal: str = TRACES

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_local(self) -> bool:
        """True for this machine, which is never reached through a proxy."""
        return self.host in ("localhost", "127.0.0.1", "::1")

    @property
    def url(self) -> str:
        """The URL without credentials or query, so that it may be shown."""
        return f"{'https' if self.secure else 'http'}://{self.address}{self.path}"

    def redacted(self, text: str) -> str:
        """Hide our credentials in text from the server, which may quote them."""
        values = [*self.headers.values(), *(pair.partition("=")[2] for pair in self.query.split("&"))]
        secrets = {part for value in values for part in (value, unquote(value), *value.split()[1:])}
        for secret in sorted(secrets, key=len, reverse=True):
            # Shorter values, such as a tenant's number, would match all over the text.
            if len(secret) > 3:
                text = text.replace(secret, "***")
        return text

    def port_hint(self) -> str:
        """Advice if the port is the one that the other protocol uses, or nothing."""
        other = HTTP if self.protocol == GRPC else GRPC
        if self.port != _PORTS[other]:
            return ""
        return (
            f"port {self.port} is usually for {other}, but the protocol is {self.protocol}: "
            f"use port {_PORTS[self.protocol]}, or set the protocol to {other}"
        )


def standard_endpoint(signal: str = TRACES) -> str | None:
    return _standard(signal, "ENDPOINT", parsers.endpoint, "host:port or an http(s) URL")


def resolve_endpoint(settings: Settings, protocol: str | None = None, signal: str = TRACES) -> Endpoint:
    """With no endpoint set anywhere, this is OTLP's default on localhost."""
    typed = settings.endpoint or standard_endpoint(signal) or "localhost"
    parts = urlsplit(typed if "://" in typed else f"//{typed}")
    protocol = (
        settings.protocol
        or (GRPC if parts.scheme == "grpc" else protocol)
        or _standard(signal, "PROTOCOL", parsers.protocol, "http/protobuf or grpc")
        or HTTP
    )
    certificate, client_certificate, client_key = (
        _standard(signal, name, os.path.abspath, "a path")
        for name in ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY")
    )
    secure = parts.scheme == "https" or (not parts.scheme and (parts.port == 443 or bool(certificate)))
    if protocol == GRPC and not parts.scheme:
        insecure = _standard(signal, "INSECURE", parsers.switch, "true or false")
        # To the SDK, a standard variable without a scheme means TLS.
        by_default = secure or (not settings.endpoint and typed != "localhost")
        secure = by_default if insecure is None else not insecure
    exact = not settings.endpoint and typed == os.environ.get(_variables(signal, "ENDPOINT")[0], "").strip()
    timeout = _standard(signal, "TIMEOUT", parsers.seconds, "seconds above 0") or _DEFAULT_TIMEOUT_S
    compression = _standard(
        signal, "COMPRESSION", parsers.one_of("gzip", "deflate", "none"), "gzip, deflate or none"
    )
    return Endpoint(
        protocol=protocol,
        secure=secure,
        host=parts.hostname or "",
        port=parts.port or {"http": 80, "https": 443}.get(parts.scheme, _PORTS[protocol]),
        path="" if protocol == GRPC else _path(parts.path, exact, signal),
        query=parts.query,
        headers={**basic_authorization("authorization", parts), **_headers(settings, signal)},
        timeout=min(timeout, _LONGEST_TIMEOUT_S),
        compression=compression or "none",
        certificate=certificate,
        client_certificate=client_certificate,
        client_key=client_key,
        signal=signal,
    )


def resolve_metrics_endpoint(settings: Settings) -> Endpoint | None:
    """The general variable alone asks for no metrics, since it often names a store of traces only."""
    exporters = os.environ.get("OTEL_METRICS_EXPORTER", "").lower().replace(",", " ").split()
    is_named = bool(os.environ.get(_variables(METRICS, "ENDPOINT")[0], "").strip())
    if not (settings.metrics_endpoint or "otlp" in exporters or (is_named and not exporters)):
        return None
    own = replace(settings, endpoint=settings.metrics_endpoint)
    # Our `headers` and `protocol` describe the server that spans go to. Its credentials go to no other.
    shared = resolve_endpoint(own, signal=METRICS)
    if (settings.endpoint or standard_endpoint()) and shared.address != resolve_endpoint(settings).address:
        return resolve_endpoint(replace(own, protocol=None, headers=None), signal=METRICS)
    return shared


def basic_authorization(header: str, url: SplitResult) -> dict[str, str]:
    if url.username is None:
        return {}
    pair = unquote(f"{url.username}:{url.password or ''}")
    return {header: f"Basic {base64.b64encode(pair.encode()).decode()}"}


def _path(typed: str, exact: bool, signal: str) -> str:
    if exact:
        return typed or "/"
    return typed.rstrip("/").removesuffix(f"/v1/{signal}") + f"/v1/{signal}"


def _headers(settings: Settings, signal: str) -> Mapping[str, str]:
    if settings.headers is not None:
        return settings.headers
    return _standard(signal, "HEADERS", parsers.headers, "name=value,name=value") or {}


def _variables(signal: str, name: str) -> tuple[str, str]:
    return f"{_PREFIX}{signal.upper()}_{name}", _PREFIX + name


def _standard(signal: str, name: str, parse: Callable[[str], _T], accepts: str) -> _T | None:
    """The signal's own variable, or else the general one. A wrong one warns and is ignored."""
    option = Option(name, parse, accepts, secret=name == "HEADERS")
    for variable in _variables(signal, name):
        value: _T | None = option.from_variable(variable)
        if value is not None:
            return value
    return None
