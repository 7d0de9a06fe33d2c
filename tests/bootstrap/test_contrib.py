"""Under the real `opentelemetry-instrument`, beside instrumentations from OpenTelemetry's contrib."""

import json
import sys

import pytest

from tests.integrations.support import needs, outline, top_of
from tests.support.otlp_server import OtlpServer

pytestmark = needs(
    "flask",
    "opentelemetry.distro",
    "opentelemetry.instrumentation.flask",
    "opentelemetry.instrumentation.logging",
    "opentelemetry.instrumentation.requests",
)

# One process trains, and calls its own web server, which serves another model.
SCRIPT = """
    import logging, threading
    import flask, requests, torch
    from werkzeug.serving import make_server

    served, app = torch.nn.Linear(4, 1).eval(), flask.Flask("scorer")

    @app.get("/score")
    def score():
        with torch.no_grad():
            return str(served(torch.ones(4)).item())

    @app.get("/reward")
    def reward():
        return "1"

    server = make_server("127.0.0.1", 0, app)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.port}"

    requests.get(f"{url}/score").raise_for_status()
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in torch.utils.data.DataLoader(torch.ones(3, 4)):
        loss = model(batch).sum() * float(requests.get(f"{url}/reward").text)
        logging.getLogger("training").warning("scored")
        loss.backward()
        optimizer.step()
    requests.get(f"{url}/score").raise_for_status()
    server.shutdown()
"""


def documents(text):
    """What the console exporters printed."""
    decoder, text = json.JSONDecoder(), text.strip()
    while text:
        document, end = decoder.raw_decode(text)
        yield document
        text = text[end:].lstrip()


@pytest.fixture
def instrument(jobs):
    def instrument(**env):
        with OtlpServer() as server:
            env = {
                "OTEL_EXPORTER_OTLP_ENDPOINT": server.endpoint,
                "OTEL_EXPORTER_OTLP_PROTOCOL": server.protocol,
                "OTEL_SERVICE_NAME": "trainer",
                "OTEL_METRICS_EXPORTER": "console",
                "OTEL_LOGS_EXPORTER": "console",
                "NO_PROXY": "127.0.0.1",
                **env,
            }
            process = jobs.command("opentelemetry-instrument", sys.executable, jobs.write(SCRIPT), env=env)
            assert not (jobs.directory / "traces").exists()
            return server.spans(), list(documents(process.stdout))

    return instrument


def test_one_command_gives_traces_logs_and_metrics(instrument):
    spans, printed = instrument()
    assert {span.resource["service.name"] for span in spans} == {"trainer"}
    ours = type(spans)(span for span in spans if span.kind)
    assert outline(ours) == ["0: d F B O", "1: d F B O", "2: d F B O", "stray forward", "stray forward"]

    # An HTTP call inside a step is the step's child, on both sides.
    rewards = spans.named("GET /reward")
    assert [(span.parent.name, span.parent.parent["torch.step"]) for span in rewards] == [
        ("GET", n) for n in range(3)
    ]

    # A model behind a request is the request's child, before training and after it.
    requests = spans.named("GET /score")
    assert [request.parent.tree() for request in requests] == ["GET(GET /score(forward))"] * 2
    assert [top_of(request) for request in requests] == [None, None]

    logged = [document["trace_id"] for document in printed if document.get("body") == "scored"]
    assert logged == [f"0x{step.trace_id}" for step in spans.of_kind("step")]

    last = [document for document in printed if "resource_metrics" in document][-1]
    metrics = {
        m["name"]: m for scope in last["resource_metrics"][0]["scope_metrics"] for m in scope["metrics"]
    }
    assert metrics["torch.step.duration"]["data"]["data_points"][0]["count"] == 3
    assert metrics["otel_torch.spans.delivered"]["data"]["data_points"][0]["value"] == len(ours)


def test_the_standard_variable_turns_us_off(instrument):
    spans, _ = instrument(OTEL_PYTHON_DISABLED_INSTRUMENTATIONS="torch")
    assert {span.name for span in spans} == {"GET", "GET /score", "GET /reward"}
