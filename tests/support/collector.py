"""Real OpenTelemetry Collectors, run from the configs in deploy/collector."""

import re
import urllib.request

import pytest

from tests.backends import programs
from tests.backends.server import Server
from tests.support.processes import PATIENCE, free_port

_NEXT_HOP = {"agent": "GATEWAY_ENDPOINT", "gateway": "BACKEND_ENDPOINT"}


class Collector(Server):
    """An `agent` or a `gateway` that forwards to the server `to`."""

    def __init__(self, role, to, directory):
        self._metrics_port = free_port()
        config = programs.DEPLOY / "collector" / f"{role}.yaml"
        env = {_NEXT_HOP[role]: to.http_endpoint, "METRICS_PORT": self._metrics_port}
        super().__init__(programs.COLLECTOR, config, directory, **env)

    def queued(self):
        """How many spans it has taken and not yet passed on."""
        url = f"http://127.0.0.1:{self._metrics_port}/metrics"
        with urllib.request.urlopen(url, timeout=PATIENCE) as answer:
            (size,) = re.findall(r"^otelcol_exporter_queue_size\S* (\S+)$", answer.read().decode(), re.M)
        return int(float(size))


@pytest.fixture
def collectors(tmp_path_factory):
    """Starts a Collector for each call, as in `collectors("gateway", to=jaeger)`."""
    programs.required(programs.COLLECTOR)
    made = []

    def start(role, to):
        made.append(Collector(role, to, tmp_path_factory.mktemp(role)))
        return made[-1].start()

    yield start
    for collector in made:
        collector.kill()
