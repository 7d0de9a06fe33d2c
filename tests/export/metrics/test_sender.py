"""Metrics sent by OTLP, with no provider of the application's."""

import pytest

from otel_torch._config.settings import Settings
from otel_torch._export.otlp.endpoint import resolve_metrics_endpoint
from tests.support.otlp_server import HANG, PROTOCOLS, OtlpServer
from tests.support.processes import wait_until

LOOP = """
    import random, time, torch, otel_torch
    otel_torch.instrument()
    random.seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = torch.utils.data.DataLoader(torch.ones(4, 2), num_workers={workers})
    for epoch in range(3):
        for batch in loader:
            model(batch).sum().backward()
            optimizer.step()
        otel_torch.flush()
    assert random.random() == random.Random(0).random()
"""
OFTEN = {"OTEL_METRIC_EXPORT_INTERVAL": "20", "OTEL_TORCH_RUN_ID": "run"}


def points(request):
    """By the metric's name."""
    (part,) = request.message.resource_metrics
    metrics = (metric for scope in part.scope_metrics for metric in scope.metrics)
    return {metric.name: getattr(metric, metric.WhichOneof("data")).data_points for metric in metrics}


def flags(server, name):
    return [points(request)[name][0].as_int for request in server.metrics_requests]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_every_step_is_counted_by_the_training_process_alone(jobs, protocol):
    with OtlpServer(protocol) as server:
        env = {"OTEL_TORCH_METRICS_ENDPOINT": server.endpoint, "OTEL_TORCH_PROTOCOL": protocol}
        jobs.run(LOOP.format(workers=1), env={**env, **OFTEN, "OTEL_TORCH_SAMPLE_EVERY": 5})

    last = server.metrics_requests[-1]
    (steps,) = points(last)["torch.step.duration"]
    assert steps.count == 12
    assert {item.key for item in steps.attributes} == {"torch.rank", "torch.run.id"}
    assert flags(server, "torch.running") == [1] * (len(server.metrics_requests) - 1) + [0]
    resource = {item.key: item.value for item in last.message.resource_metrics[0].resource.attributes}
    assert resource["service.instance.id"].string_value == "run/0"
    assert not resource.keys() & {"process.pid", "torch.run.attempt"}
    assert server.requests == []


def test_stall_is_flagged_while_it_lasts(jobs):
    script = """
        import os, time, otel_torch
        otel_torch.configure(stall_timeout=0.3)
        for number in range(3):
            with otel_torch.step():
                while number == 1 and not os.path.exists("go"):
                    time.sleep(0.01)
    """
    with OtlpServer() as server:
        env = {"OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": f"{server.endpoint}/my/metrics", **OFTEN}
        job = jobs.start(script, env=env)
        wait_until(lambda: 1 in flags(server, "torch.stalled"))
        (jobs.directory / "go").touch()
        job.wait()
    assert (flags(server, "torch.stalled")[-1], server.metrics_requests[-1].path) == (0, "/my/metrics")


def test_server_that_is_away_or_hangs_does_no_harm(jobs):
    server = OtlpServer()
    env = {"OTEL_TORCH_METRICS_ENDPOINT": f"{server.endpoint}?key=hidden", **OFTEN}
    job = jobs.run(LOOP.format(workers=0), env=env)
    assert (job.stderr.count("cannot send metrics"), "hidden" in job.stderr) == (1, False)
    with server:
        server.default = HANG
        jobs.run(LOOP.format(workers=0), env={**env, "OTEL_EXPORTER_OTLP_TIMEOUT": "3600"})


@pytest.mark.parametrize(("variable", "sends"), [("EXPORTER_OTLP", False), ("TORCH", True)])
def test_applications_provider_gets_them_too_and_the_standard_variable_sends_no_copy(jobs, variable, sends):
    script = """
        import otel_torch
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader
        reader = InMemoryMetricReader()
        otel_torch.configure(meter_provider=MeterProvider([reader]))
        with otel_torch.step():
            pass
        otel_torch.shutdown()
        assert "torch.step.duration" in reader.get_metrics_data().to_json()
    """
    with OtlpServer() as server:
        jobs.run(script, env={f"OTEL_{variable}_METRICS_ENDPOINT": f"{server.endpoint}/v1/metrics"})
    assert bool(server.metrics_requests) == sends


@pytest.mark.parametrize(
    ("variables", "url"),
    [
        ({"EXPORTER_OTLP_ENDPOINT": "http://a:1"}, None),
        ({"EXPORTER_OTLP_ENDPOINT": "http://a:1", "METRICS_EXPORTER": "otlp"}, "http://a:1/v1/metrics"),
        ({"EXPORTER_OTLP_METRICS_ENDPOINT": "http://b:2/in"}, "http://b:2/in"),
        ({"EXPORTER_OTLP_METRICS_ENDPOINT": "http://b:2/in", "METRICS_EXPORTER": "none"}, None),
        (
            {"EXPORTER_OTLP_TRACES_ENDPOINT": "http://a:1", "METRICS_EXPORTER": "otlp"},
            "http://localhost:4318/v1/metrics",
        ),
    ],
)
def test_standard_variables(monkeypatch, variables, url):
    for name, value in variables.items():
        monkeypatch.setenv(f"OTEL_{name}", value)
    assert getattr(resolve_metrics_endpoint(Settings()), "url", None) == url


@pytest.mark.parametrize(("host", "headers"), [("a:1", {"key": "secret"}), ("b:9090/api/v1/otlp", {})])
def test_credentials_for_spans_go_to_no_other_server(host, headers):
    settings = Settings(endpoint="a:1", headers={"key": "secret"}, metrics_endpoint=host)
    endpoint = resolve_metrics_endpoint(settings)
    assert (endpoint.url, endpoint.headers) == (f"http://{host}/v1/metrics", headers)
