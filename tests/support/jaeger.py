"""A real Jaeger v2, run from deploy/jaeger/config.yaml, and a reader for its query API.

It acknowledges spans only once they are stored, so after a flush they can be read at once.
"""

import json
import urllib.error
import urllib.parse
import urllib.request

import pytest

from tests.backends import programs
from tests.backends.server import Server, free_address
from tests.support.processes import PATIENCE
from tests.support.traces import from_otlp_json

# The API has no paging, and wants both ends of a time range.
_EVERYTHING = {
    "query.start_time_min": "2000-01-01T00:00:00Z",
    "query.start_time_max": "2100-01-01T00:00:00Z",
    "query.num_traces": 1_000_000,
}


class Jaeger(Server):
    def __init__(self, directory):
        address = free_address()
        self.query_url = f"http://{address}"
        query = {"http": {"endpoint": address}, "grpc": {"endpoint": free_address()}}
        if programs.JAEGER_UI.exists():
            query["ui"] = {"assets_path": str(programs.JAEGER_UI)}
        config = programs.DEPLOY / "jaeger" / "config.yaml"
        super().__init__(programs.JAEGER, config, directory, {"extensions": {"jaeger_query": query}})

    def ask(self, path, parameters=(), body=None):
        """The query API's answer, or None if it found nothing."""
        url = f"{self.query_url}{path}?{urllib.parse.urlencode(parameters)}"
        try:
            with urllib.request.urlopen(url, body, timeout=PATIENCE) as answer:
                return json.load(answer)
        except urllib.error.HTTPError as error:
            with error:
                assert error.code == 404, f"{url}: {error.code} {error.read().decode()}"
            return None

    def services(self):
        return sorted(self.ask("/api/v3/services").get("services") or [])

    def spans(self, service=None):
        """Every span of the traces that `service` is in, or of all traces, as stored.

        This store keeps arrays as JSON text.
        """
        traces = {}
        for name in [service] if service else self.services():
            query = {"query.service_name": name, "query.raw_traces": "true", **_EVERYTHING}
            if answer := self.ask("/api/v3/traces", query):
                traces |= _by_trace(answer["result"])
        return from_otlp_json([{"resourceSpans": [part for parts in traces.values() for part in parts]}])

    def search(self, service, **parameters):
        """Traces as the UI gets them. `parameters` are its form's: operation, tags, minDuration."""
        everything = {"start": 1, "end": 2**52, "limit": _EVERYTHING["query.num_traces"]}
        return self.ask("/api/traces", {"service": service, **everything, **parameters})["data"]

    def warnings(self, service=None):
        """What the UI would show as warnings, such as a missing parent or a span id used twice."""
        return [
            warning
            for name in ([service] if service else self.services())
            for trace in self.search(name)
            for holder in (trace, *trace["spans"])
            for warning in holder["warnings"] or []
        ]


def _by_trace(document):
    """Jaeger puts no two traces under one resource."""
    traces = {}
    for part in document["resourceSpans"]:
        traces.setdefault(part["scopeSpans"][0]["spans"][0]["traceId"], []).append(part)
    return traces


@pytest.fixture
def jaeger(tmp_path_factory):
    programs.required(programs.JAEGER)
    server = Jaeger(tmp_path_factory.mktemp("jaeger"))
    try:
        yield server.start()
    finally:
        server.kill()
