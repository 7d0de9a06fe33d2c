"""How endpoints are read. Nothing here connects to one."""

import pytest

from otel_torch._common import faults
from otel_torch._config.settings import settings_from
from otel_torch._export.otlp.endpoint import resolve_endpoint


@pytest.fixture
def resolve(monkeypatch):
    faults.forget()

    def resolved(variables=None, **arguments):
        for name, value in (variables or {}).items():
            monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", value)
        return resolve_endpoint(settings_from(arguments))

    return resolved


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("localhost:4318", "http://localhost:4318/v1/traces"),
        ("localhost", "http://localhost:4318/v1/traces"),
        (" HTTP://Jaeger:4318/ ", "http://jaeger:4318/v1/traces"),
        ("jaeger:4318/v1/traces", "http://jaeger:4318/v1/traces"),
        ("http://jaeger:4318/v1/traces/", "http://jaeger:4318/v1/traces"),
        ("https://me:secret@example.com/otlp?key=secret", "https://example.com:443/otlp/v1/traces"),
        ("example.com:443", "https://example.com:443/v1/traces"),
        ("[::1]:4318", "http://[::1]:4318/v1/traces"),
        ("grpc://jaeger", "http://jaeger:4317"),
    ],
)
def test_an_endpoint_works_as_people_type_it(resolve, typed, url):
    assert resolve(endpoint=typed).url == url


@pytest.mark.parametrize(
    ("variables", "url"),
    [
        ({"ENDPOINT": "http://a:1/base/"}, "http://a:1/base/v1/traces"),
        ({"ENDPOINT": "http://a:1", "TRACES_ENDPOINT": "http://b:2/as/given"}, "http://b:2/as/given"),
        ({"TRACES_ENDPOINT": "http://b:2"}, "http://b:2/"),
        ({"ENDPOINT": "http://a:1", "TRACES_ENDPOINT": ""}, "http://a:1/v1/traces"),
        ({"ENDPOINT": "a:1", "PROTOCOL": "grpc"}, "https://a:1"),
        ({"ENDPOINT": "a:1", "TRACES_PROTOCOL": "grpc", "INSECURE": "true"}, "http://a:1"),
        ({"PROTOCOL": "grpc"}, "http://localhost:4317"),
    ],
)
def test_standard_variables_mean_what_they_mean_to_the_sdk(resolve, variables, url):
    assert resolve(variables).url == url


def test_our_settings_come_before_the_standard_variables(resolve):
    variables = {"TRACES_ENDPOINT": "http://b:2/x", "PROTOCOL": "http/protobuf", "HEADERS": "a=1"}
    endpoint = resolve(variables, endpoint="jaeger", protocol="grpc", headers={"b": "2"})
    assert (endpoint.url, endpoint.protocol, endpoint.headers) == ("http://jaeger:4317", "grpc", {"b": "2"})


def test_a_wrong_variable_warns_and_is_ignored(resolve, caplog):
    wrong = {"PROTOCOL": "http/json", "TIMEOUT": "soon", "COMPRESSION": "zstd", "HEADERS": "Bearer secret"}
    endpoint = resolve(wrong | {"ENDPOINT": "ftp://me:secret@host"})
    assert endpoint == resolve(dict.fromkeys([*wrong, "ENDPOINT"], ""))
    assert all(f"OTEL_EXPORTER_OTLP_{name} accepts" in caplog.text for name in [*wrong, "ENDPOINT"])
    assert "secret" not in caplog.text


@pytest.mark.parametrize(
    ("typed", "protocol", "advice"),
    [("a:4317", None, "use port 4318, or set the protocol to grpc"), ("a:4318", "grpc", "use port 4317")],
)
def test_the_other_protocols_port_gets_advice(resolve, typed, protocol, advice):
    assert advice in resolve(endpoint=typed, protocol=protocol).port_hint()
    assert resolve(endpoint="a", protocol=protocol).port_hint() == ""
