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
        self.metrics_address = free_address()
        exporters = {"prometheus": {"endpoint": self.metrics_address}}
        overlay = {"extensions": {"jaeger_query": query}, "exporters": exporters}
        super().__init__(programs.JAEGER, config, directory, overlay)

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

    def spans(self, service=None, raw=True):
        """Every span of the traces that `service` is in, or of all traces.

        `raw` gives them as stored, which for an array is as JSON text.
        """
        traces = {}
        for name in [service] if service else self.services():
            query = {"query.service_name": name, "query.raw_traces": json.dumps(raw), **_EVERYTHING}
            if answer := self.ask("/api/v3/traces", query):
                traces |= _by_trace(answer["result"])
        return from_otlp_json([{"resourceSpans": [part for parts in traces.values() for part in parts]}])

    def trace(self, trace_id):
        answer = self.ask(f"/api/v3/traces/{trace_id}", {"raw_traces": "true"})
        return from_otlp_json([answer["result"]] if answer else [])

    def search(self, service, **parameters):
        """Traces as the UI gets them. `parameters` are its form's: operation, tags, minDuration."""
        everything = {"start": 1, "end": 2**52, "limit": _EVERYTHING["query.num_traces"]}
        return self.ask("/api/traces", {"service": service, **everything, **parameters})["data"]

    def warnings(self, service=None):
        """What Jaeger objects to, such as a missing parent, or a child outside a parent from another host.

        This asks the v3 API, which tells hosts apart by `host.name`, as every API of the Jaeger in
        docker-compose.yml does. This release's older API takes any two spans for two hosts.
        """
        spans = self.spans(service, raw=False)
        return [warning for span in spans for warning in span.attributes.get("@jaeger@warnings", [])]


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
