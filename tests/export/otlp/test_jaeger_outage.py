"""Delivery to the real Jaeger."""

import pytest

from tests.export.batches import counts
from tests.support.otlp_server import PROTOCOLS
from tests.support.processes import wait_until

pytestmark = pytest.mark.backend

TRAINING = """
    import json, os, sys, time, torch, otel_torch
    otel_torch.instrument()
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    steps = 0

    def train_until(reached, word):
        global steps
        while not reached():
            model(torch.ones(4)).sum().backward()
            optimizer.step()
            steps += 1
            time.sleep(0.02)
        print(word, flush=True)

    def count(place):
        return otel_torch.stats()["destinations"]["otlp"][place]

    train_until(lambda: count("delivered"), "delivering")
    train_until(lambda: count("spooled") > 100, "spooling")
    train_until(lambda: os.path.exists("restarted") and not count("spooled"), "recovered")
    otel_torch.shutdown(60)
    print(json.dumps({"steps": steps, **otel_torch.stats()}))
    sys.exit(7)
"""


def endpoint_of(server, protocol):
    return server.grpc_endpoint if protocol == "grpc" else server.http_endpoint


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_every_span_is_in_jaeger_after_it_restarts_in_mid_run(jobs, jaeger, protocol, tmp_path):
    env = {"OTEL_TORCH_ENDPOINT": endpoint_of(jaeger, protocol), "OTEL_TORCH_PROTOCOL": protocol}
    job = jobs.start(TRAINING, env=env)
    wait_until(lambda: "delivering" in job.stdout or job.exited())
    jaeger.stop()
    wait_until(lambda: "spooling" in job.stdout or job.exited())
    jaeger.start()
    (tmp_path / "restarted").touch()
    result = job.wait(expect=7).result

    spans = jaeger.spans()
    # This one left at exit, after the job had printed its counts.
    assert spans.one("process")["torch.process.exit_code"] == 7
    assert counts(result, "otlp") == {"delivered": len(spans) - 1}
    assert [span["torch.step"] for span in spans.named("step")] == list(range(result["steps"]))
    assert jaeger.warnings() == []
    assert (job.stderr.count("cannot deliver"), job.stderr.count("answers again")) == (1, 1)
    assert not (tmp_path / "traces").exists()


def test_doctor_tells_jaegers_ports_apart(jobs, jaeger):
    def doctor(endpoint, protocol, expect):
        flags = ("--endpoint", endpoint, "--protocol", protocol)
        return jobs.command("otel-torch", "doctor", *flags, expect=expect).stdout

    assert "set the protocol to grpc" in doctor(jaeger.grpc_endpoint, "http/protobuf", 1)
    assert "set the protocol to http/protobuf" in doctor(jaeger.http_endpoint, "grpc", 1)
    assert "not an OTLP/HTTP receiver" in doctor(jaeger.query_url, "http/protobuf", 1)
    output = doctor(jaeger.http_endpoint, "http/protobuf", 0)
    assert jaeger.spans().one("doctor").trace_id in output
