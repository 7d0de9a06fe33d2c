import pytest

from otel_torch._common import faults
from otel_torch._config.settings import settings_from
from otel_torch._export.fanout import ExportFanout
from tests.export.batches import within
from tests.support.otlp_server import PROTOCOLS, Certificates, OtlpServer


@pytest.fixture
def deliver(tmp_path, monkeypatch):
    """Makes deliveries from `configure`'s arguments, in the test's own working directory."""
    monkeypatch.chdir(tmp_path)
    faults.forget()
    made = []

    def make(**arguments):
        made.append(ExportFanout(settings_from(arguments)))
        return made[-1]

    yield make
    for delivery in made:
        delivery.shutdown(within(0.2))
    assert not faults.fault_counts()


@pytest.fixture(params=PROTOCOLS, ids=["http", "grpc"])
def server(request):
    with OtlpServer(request.param) as started:
        yield started


@pytest.fixture
def http_server():
    with OtlpServer() as started:
        yield started


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"))
