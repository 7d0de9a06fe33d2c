"""Asks a backend's HTTP API, and words its failures without the URL's secrets."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

import requests

from otel_torch._config.parsers import without_credentials
from otel_torch._report.readers.errors import GIVE_THE_QUERY_API, SourceError
from otel_torch._report.readers.files import json_values

_MOST_ANSWER_BYTES = 512 * 2**20


class BadRequest(SourceError):
    """The backend does not accept a parameter."""


class QueryApi:
    """Several threads may ask at once."""

    def __init__(self, url: str, headers: Mapping[str, str], timeout_s: float) -> None:
        self.url = without_credentials(url).partition("#")[0].rstrip("/")
        self._session, self._timeout_s = _Session(headers), timeout_s
        parts = urlsplit(url)
        if parts.username is not None and "authorization" not in self._session.headers:
            self._session.auth = unquote(parts.username), unquote(parts.password or "")

    def close(self) -> None:
        self._session.close()

    def get(self, path: str, parameters: Mapping[str, Any] | None = None) -> str | None:
        """None for 404, which is also how Jaeger says that it found nothing."""
        content = bytearray()
        try:
            with self._session.get(
                self.url + path, params=parameters, timeout=self._timeout_s, stream=True
            ) as answer:
                for chunk in answer.iter_content(2**20):
                    content += chunk
                    if len(content) > _MOST_ANSWER_BYTES:
                        cause = (
                            f"the answer is larger than {_MOST_ANSWER_BYTES >> 20} MiB; use a shorter --since"
                        )
                        raise SourceError(self.url + path, cause)
        except requests.exceptions.InvalidHeader:
            raise SourceError(
                "--headers", "a name or value is not allowed in HTTP; use plain ASCII"
            ) from None
        except (OSError, ValueError) as error:
            cause = f"no answer: {_first_cause(error)}"
            raise SourceError(self.url, f"{cause}; start the backend, or {GIVE_THE_QUERY_API}") from None
        if answer.ok:
            return content.decode(errors="replace")
        if (code := answer.status_code) == 404:
            return None
        said = " ".join(content[:200].decode(errors="replace").split())
        advice = f"see the backend's log, or {GIVE_THE_QUERY_API}"
        if code in (401, 403):
            advice = "pass credentials with --headers"
        failure = BadRequest if code == 400 else SourceError
        raise failure(self.url + path, f"HTTP {code} {answer.reason}: {said}; {advice}")

    def values(self, path: str, parameters: Mapping[str, Any] | None = None) -> list[Any]:
        """Jaeger may stream several JSON values in one answer."""
        try:
            return [value for _, value in json_values(self.get(path, parameters) or "")]
        except (ValueError, RecursionError):
            raise SourceError(self.url + path, f"the answer is not JSON; {GIVE_THE_QUERY_API}") from None


class _Session(requests.Session):
    """Any of the user's headers may be a secret, so none follows a redirect to another host."""

    def __init__(self, headers: Mapping[str, str]) -> None:
        super().__init__()
        self._secrets = list(headers)
        self.headers.update({"accept": "application/json", **headers})

    def rebuild_auth(self, prepared_request: requests.PreparedRequest, response: requests.Response) -> None:
        if urlsplit(response.url).netloc != urlsplit(prepared_request.url).netloc:
            for name in (*self._secrets, "authorization"):
                prepared_request.headers.pop(name, None)


def _first_cause(error: BaseException) -> BaseException:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return error
