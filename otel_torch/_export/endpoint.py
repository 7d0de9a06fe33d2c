"""Where and how OTLP is sent: our settings first, then the standard variables."""

from __future__ import annotations

import base64
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar
from urllib.parse import SplitResult, unquote, urlsplit

from otel_torch import _values
from otel_torch._faults import warn_once
from otel_torch._settings import Option, Settings

GRPC, HTTP = "grpc", "http/protobuf"
TRACES_PATH = "/v1/traces"
_PORTS = {GRPC: 4317, HTTP: 4318}
_PREFIXES = ("OTEL_EXPORTER_OTLP_TRACES_", "OTEL_EXPORTER_OTLP_")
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

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def url(self) -> str:
        """Without credentials, so it may be shown."""
        return f"{'https' if self.secure else 'http'}://{self.address}{self.path}"

    def redacted(self, text: str) -> str:
        """Text from the server, which may quote our credentials back at us."""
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


def standard_endpoint() -> str | None:
    return _standard("ENDPOINT", _values.endpoint, "host:port or an http(s) URL")


def resolve_endpoint(settings: Settings, protocol: str | None = None) -> Endpoint:
    """With no endpoint set anywhere, this is OTLP's default on localhost."""
    typed = settings.endpoint or standard_endpoint() or "localhost"
    parts = urlsplit(typed if "://" in typed else f"//{typed}")
    protocol = (
        settings.protocol
        or (GRPC if parts.scheme == "grpc" else protocol)
        or _standard("PROTOCOL", _values.protocol, "http/protobuf or grpc")
        or HTTP
    )
    certificate, client_certificate, client_key = (
        _standard(name, os.path.abspath, "a path")
        for name in ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY")
    )
    secure = parts.scheme == "https" or (not parts.scheme and (parts.port == 443 or bool(certificate)))
    if protocol == GRPC and not parts.scheme:
        insecure = _standard("INSECURE", _values.switch, "true or false")
        # To the SDK, a standard variable without a scheme means TLS.
        by_default = secure or (not settings.endpoint and typed != "localhost")
        secure = by_default if insecure is None else not insecure
    exact = not settings.endpoint and typed == os.environ.get(f"{_PREFIXES[0]}ENDPOINT", "").strip()
    timeout = _standard("TIMEOUT", _values.seconds, "seconds above 0") or _DEFAULT_TIMEOUT_S
    compression = _standard("COMPRESSION", _values.one_of("gzip", "deflate", "none"), "gzip, deflate or none")
    return Endpoint(
        protocol=protocol,
        secure=secure,
        host=parts.hostname or "",
        port=parts.port or {"http": 80, "https": 443}.get(parts.scheme, _PORTS[protocol]),
        path="" if protocol == GRPC else _path(parts.path, exact),
        query=parts.query,
        headers={**basic_authorization("authorization", parts), **_headers(settings)},
        timeout=min(timeout, _LONGEST_TIMEOUT_S),
        compression=compression or "none",
        certificate=certificate,
        client_certificate=client_certificate,
        client_key=client_key,
    )


def basic_authorization(header: str, url: SplitResult) -> dict[str, str]:
    if url.username is None:
        return {}
    pair = unquote(f"{url.username}:{url.password or ''}")
    return {header: f"Basic {base64.b64encode(pair.encode()).decode()}"}


def _path(typed: str, exact: bool) -> str:
    if exact:
        return typed or "/"
    return typed.rstrip("/").removesuffix(TRACES_PATH) + TRACES_PATH


def _headers(settings: Settings) -> Mapping[str, str]:
    if settings.headers is not None:
        return settings.headers
    return _standard("HEADERS", _values.headers, "name=value,name=value") or {}


def _standard(name: str, parse: Callable[[str], _T], accepts: str) -> _T | None:
    """The variable for traces, or else the general one. A wrong one warns and is ignored."""
    option = Option(name, parse, accepts, secret=name == "HEADERS")
    for variable in (prefix + name for prefix in _PREFIXES):
        if text := os.environ.get(variable, "").strip():
            try:
                value: _T = option.read(text, variable)
            except (TypeError, ValueError) as error:
                warn_once("%s; ignoring it", error)
            else:
                return value
    return None
