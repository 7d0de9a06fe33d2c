"""Asks a backend's HTTP API, and words its failures without the URL's secrets."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import unquote, urlencode, urlsplit
from urllib.request import Request, urlopen

from otel_torch._analysis.files import SourceError, json_values
from otel_torch._values import without_credentials

_TIMEOUT_S = 120
_MOST_ANSWER_BYTES = 512 * 2**20


class QueryApi:
    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        self.url = without_credentials(url).partition("#")[0].rstrip("/")
        self._headers = {"accept": "application/json", **headers}
        if (parts := urlsplit(url)).username is not None:
            login = unquote(f"{parts.username}:{parts.password or ''}").encode()
            self._headers.setdefault("authorization", f"Basic {base64.b64encode(login).decode()}")

    def get(self, path: str, parameters: Mapping[str, object] | None = None) -> str | None:
        """None for 404, which is also how Jaeger says that it found nothing."""
        request = Request(self.url + path + (f"?{urlencode(parameters)}" if parameters else ""))
        for name, value in self._headers.items():
            request.add_unredirected_header(name, value)
        try:
            with urlopen(request, timeout=_TIMEOUT_S) as answer:
                content: bytes = answer.read(_MOST_ANSWER_BYTES + 1)
        except HTTPError as error:
            with error:
                if error.code == 404:
                    return None
                said = error.read(200).decode(errors="replace").strip()
            advice = "; pass credentials with --headers" if error.code in (401, 403) else ""
            raise SourceError(self.url + path, f"HTTP {error.code} {error.reason}: {said}{advice}") from None
        except (OSError, HTTPException, ValueError) as error:
            raise SourceError(self.url, f"no answer: {getattr(error, 'reason', error)}") from None
        if len(content) > _MOST_ANSWER_BYTES:
            raise SourceError(self.url + path, f"the answer is larger than {_MOST_ANSWER_BYTES >> 20} MiB")
        return content.decode(errors="replace")

    def values(self, path: str, parameters: Mapping[str, object] | None = None) -> list[Any]:
        """Jaeger may stream several JSON values in one answer."""
        try:
            return [value for _, value in json_values(self.get(path, parameters) or "")]
        except (ValueError, RecursionError):
            raise SourceError(self.url + path, "the answer is not JSON") from None
