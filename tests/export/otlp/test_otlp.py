"""OTLP against a receiver that fails, over HTTP and gRPC."""

import email.utils
import logging
import random
import socket
import time

import pytest

from tests.export.batches import counts, step, steps, within
from tests.support.otlp_server import HANG, PROTOCOLS, RESET, Answer, OtlpServer
from tests.support.processes import PATIENCE, free_port, wait_until


def test_spans_arrive_on_one_connection_and_leave_nothing_on_disk(deliver, server, tmp_path, caplog):
    delivery = deliver(**server.settings, headers={"X-Team": "vision"})
    for number in range(3):
        delivery.submit([step(number, spans=3)])
        assert delivery.flush(within())
    assert delivery.shutdown(within())
    assert server.spans().trees() == ["step(forward, forward)"] * 3
    assert counts(delivery.stats(), "otlp") == {"delivered": 9}
    assert len({request.peer for request in server.requests}) == 1
    assert server.requests[0].headers["x-team"] == "vision"
    assert list(tmp_path.iterdir()) == []
    assert caplog.messages == []


@pytest.mark.parametrize(
    "failure", [Answer(503), Answer(429, retry_after=0), RESET], ids=["503", "429", "reset"]
)
def test_passing_failures_are_retried_with_one_warning_and_one_on_recovery(deliver, server, failure, caplog):
    server.script = [failure] * 3
    state = random.getstate()
    delivery = deliver(**server.settings)
    delivery.submit(steps(4))
    assert delivery.flush(within())
    assert len(server.spans()) == 20
    assert counts(delivery.stats(), "otlp") == {"delivered": 20}
    outage, recovery = caplog.messages
    assert f"cannot deliver to {server.endpoint}" in outage
    assert "answers again" in recovery
    assert random.getstate() == state


def test_retry_after_is_obeyed_even_while_somebody_waits(deliver, server):
    server.script = [Answer(429, retry_after=1)]
    delivery = deliver(**server.settings)
    delivery.submit(steps(1))
    assert delivery.flush(within())
    first, second = server.requests
    assert second.time - first.time >= 1


def test_retry_after_may_be_a_date_or_nonsense(deliver, http_server):
    due = int(time.time()) + 2
    headers = ("soon", "nan", "-5", email.utils.formatdate(due, usegmt=True))
    http_server.script = [Answer(503, retry_after=header) for header in headers]
    delivery = deliver(**http_server.settings)
    delivery.submit(steps(1))
    assert delivery.flush(within())
    assert time.time() >= due


def test_a_backend_that_comes_and_goes_does_not_flood_the_log(deliver, http_server, caplog):
    delivery = deliver(**http_server.settings)
    for number in range(8):
        http_server.script = [Answer(503)]
        delivery.submit([step(number)])
        assert delivery.flush(within())
    assert len(caplog.messages) == 10


@pytest.mark.parametrize("status", [400, 401, 404, 500])
def test_a_refusal_is_counted_said_once_and_never_retried(deliver, server, status, caplog):
    server.script = [Answer(status, "first words"), Answer(status, "other words")]
    delivery = deliver(**server.settings)
    for number in range(3):
        delivery.submit([step(number)])
        assert not delivery.flush(within())
    assert len(server.requests) == 3
    assert counts(delivery.stats(), "otlp") == {"delivered": 5, "refused": 10}
    (warning,) = caplog.messages
    assert "first words" in warning
    assert ("credentials" in warning) == (status == 401)


def test_the_servers_message_is_shown_whole(deliver, server, caplog):
    server.script = [Answer(400, message := "limite dépassée: " + "x" * 150)]
    delivery = deliver(**server.settings)
    delivery.submit(steps(1))
    delivery.flush(within())
    assert f": {message})" in caplog.text


def test_grpc_exhaustion_without_retry_info_is_final(deliver):
    with OtlpServer("grpc") as server:
        server.script = [Answer(429, "quota")]
        delivery = deliver(**server.settings)
        delivery.submit(steps(1))
        assert not delivery.flush(within())
    assert counts(delivery.stats(), "otlp") == {"refused": 5}


def test_a_redirect_is_not_success(deliver, http_server, caplog):
    http_server.default = Answer(302)
    delivery = deliver(**http_server.settings)
    delivery.submit(steps(1))
    assert not delivery.flush(within())
    assert "redirects are not followed" in caplog.text


@pytest.mark.parametrize(
    ("rejected", "expected"),
    [(0, {"delivered": 10}), (3, {"delivered": 7, "partial_success": 3}), (99, {"partial_success": 10})],
)
def test_partial_success_counts_as_drops(deliver, server, rejected, expected, caplog):
    server.script = [Answer(rejected=rejected, message="too old")]
    delivery = deliver(**server.settings)
    delivery.submit(steps(2))
    assert delivery.flush(within()) == (rejected == 0)
    assert counts(delivery.stats(), "otlp") == expected
    assert len(server.requests) == 1
    assert "too old" in caplog.text


def test_a_request_that_is_too_large_is_split_and_later_ones_are_smaller(deliver, server):
    server.size_limit = 20_000
    delivery = deliver(**server.settings)
    delivery.submit([*steps(100), step(100, spans=2, noise=20_000)])
    assert not delivery.flush(within())
    assert counts(delivery.stats(), "otlp") == {"delivered": 501, "too_large": 1}
    assert len(server.spans()) == 501

    server.requests.clear()
    delivery.submit(steps(100))
    delivery.flush(within())
    assert server.accepted() == 500
    assert max(request.message.ByteSize() for request in server.requests) < 45_000


def test_large_spans_never_make_a_request_above_grpcs_limit(deliver, server):
    delivery = deliver(**server.settings)
    delivery.submit([step(0, spans=512, noise=10_000)])
    assert delivery.flush(within())
    assert {request.answer.status for request in server.requests} == {200}


def test_a_hung_request_times_out_and_is_repeated(deliver, server, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "1")
    server.script = [HANG]
    delivery = deliver(**server.settings)
    delivery.submit(steps(2))
    assert delivery.flush(within())
    assert counts(delivery.stats(), "otlp") == {"delivered": 10}
    assert "no answer in 1 s" in caplog.text


def test_a_closed_idle_connection_is_no_outage(deliver, http_server, caplog):
    delivery = deliver(**http_server.settings)
    for number in range(2):
        delivery.submit([step(number)])
        assert delivery.flush(within())
        http_server.stop()
        http_server.start()
    assert caplog.messages == []


def test_credentials_are_sent_and_never_logged(deliver, server, caplog):
    caplog.set_level(logging.DEBUG)
    server.script = [Answer(503, "who is s3cret-token?"), Answer(401, "bad Bearer s3cret-token, key qu3ry")]
    endpoint = server.endpoint.replace("//", "//me:passw0rd@") + "?key=qu3ry"
    delivery = deliver(endpoint=endpoint, protocol=server.protocol, headers="x-key=Bearer%20s3cret-token")
    delivery.submit(steps(1))
    delivery.flush(within())
    server.default = HANG
    delivery.submit(steps(1))
    delivery.shutdown(within(1))
    assert server.requests[0].headers["x-key"] == "Bearer s3cret-token"
    assert server.requests[0].headers["authorization"] == "Basic bWU6cGFzc3cwcmQ="
    wait_until(lambda: "otel-torch send" in caplog.text)
    assert not [secret for secret in ("s3cret", "passw0rd", "qu3ry") if secret in caplog.text]


@pytest.mark.parametrize("compression", ["gzip", "deflate"])
def test_the_standard_variables_set_up_the_default_destination(deliver, server, compression, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", server.endpoint)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", server.protocol)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "a=general")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_HEADERS", "a=for%20traces")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_COMPRESSION", compression)
    delivery = deliver()
    delivery.submit(steps(1))
    assert delivery.flush(within())
    (request,) = server.requests
    assert request.headers["a"] == "for traces"
    if server.protocol != "grpc":
        assert (request.path, request.headers["content-encoding"]) == ("/v1/traces", compression)


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("mutual", [False, True], ids=["tls", "mutual"])
def test_tls_delivers_only_with_the_right_certificates(
    deliver, certificates, protocol, mutual, monkeypatch, caplog
):
    variables = {"CERTIFICATE": certificates.authority}
    if mutual:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_CERTIFICATE", str(certificates.authority))
        variables = {
            "CLIENT_CERTIFICATE": certificates.client,
            "CLIENT_KEY": certificates.key(certificates.client),
        }
    with OtlpServer(protocol, certificates, mutual) as server:
        without = deliver(**server.settings, run_id="without")
        without.submit(steps(1))
        wait_until(lambda: "cannot deliver" in caplog.text)
        assert not without.shutdown(within())
        assert counts(without.stats(), "otlp") == {"spooled": 5}
        assert mutual or "OTEL_EXPORTER_OTLP_CERTIFICATE" in caplog.text
        assert server.requests == []

        for name, path in variables.items():
            monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", str(path))
        delivery = deliver(**server.settings)
        delivery.submit(steps(1))
        assert delivery.flush(within())
        assert len(server.spans()) == 10


def test_the_wrong_protocol_for_the_port_is_named(deliver, server, caplog):
    (wrong,) = set(PROTOCOLS) - {server.protocol}
    deliver(endpoint=server.endpoint, protocol=wrong).submit(steps(1))
    wait_until(lambda: caplog.messages)
    assert f"set the protocol to {server.protocol}" in caplog.text


def test_an_http_proxy_is_used_as_the_standard_variables_say(deliver, http_server, monkeypatch):
    monkeypatch.setenv("http_proxy", http_server.endpoint.replace("//", "//me:pass@"))
    monkeypatch.setenv("no_proxy", "example.invalid")
    delivery = deliver(endpoint=f"127.0.0.2:{http_server.port}")
    delivery.submit(steps(1))
    assert delivery.flush(within())
    (request,) = http_server.requests
    assert request.path == f"http://127.0.0.2:{http_server.port}/v1/traces"
    assert request.headers["proxy-authorization"] == "Basic bWU6cGFzcw=="


@pytest.fixture
def silent_proxy(monkeypatch):
    """A proxy for every protocol, which accepts connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(PATIENCE)
        for name in ("http_proxy", "https_proxy", "grpc_proxy"):
            monkeypatch.setenv(name, f"http://me:pass@127.0.0.1:{listener.getsockname()[1]}")
        for name in ("no_proxy", "no_grpc_proxy"):
            monkeypatch.setenv(name, "example.invalid")
        yield listener


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1"])
def test_this_machine_is_never_reached_through_a_proxy(deliver, server, silent_proxy, host):
    delivery = deliver(endpoint=f"{host}:{server.port}", protocol=server.protocol)
    delivery.submit(steps(1))
    assert delivery.flush(within(30))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_tls_to_another_host_is_tunnelled_through_the_proxy(deliver, silent_proxy, protocol):
    deliver(endpoint=f"https://127.0.0.2:{(port := free_port())}", protocol=protocol).submit(steps(1))
    connection, _ = silent_proxy.accept()
    with connection, connection.makefile() as request:
        first, *headers = iter(request.readline, "\n")
    assert first.startswith(f"CONNECT 127.0.0.2:{port} ")
    assert any(header.endswith(": Basic bWU6cGFzcw==\n") for header in headers)


def test_a_proxy_that_cannot_be_used_is_an_outage_that_hides_its_password(deliver, monkeypatch, caplog):
    monkeypatch.setenv("http_proxy", f"socks5://me:s3cret@127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "example.invalid")
    deliver(endpoint=f"127.0.0.2:{free_port()}").submit(steps(1))
    wait_until(lambda: "cannot deliver" in caplog.text)
    assert "socks5" in caplog.text
    assert "s3cret" not in caplog.text


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "OTEL_EXPORTER_OTLP_CERTIFICATE"])
def test_a_private_authority_is_trusted_by_either_variable(deliver, certificates, monkeypatch, variable):
    monkeypatch.setenv(variable, str(certificates.authority))
    with OtlpServer(tls=certificates) as server:
        delivery = deliver(**server.settings)
        delivery.submit(steps(1))
        assert delivery.flush(within(30))


@pytest.mark.parametrize("variable", ["CERTIFICATE", "CLIENT_CERTIFICATE"])
def test_a_missing_certificate_is_named(deliver, certificates, monkeypatch, variable, caplog):
    monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{variable}", "absent.pem")
    with OtlpServer(tls=certificates) as server:
        deliver(**server.settings).submit(steps(1))
        wait_until(lambda: caplog.messages)
    assert "No such file" in caplog.text
    assert f"OTEL_EXPORTER_OTLP_{variable}" in caplog.text
