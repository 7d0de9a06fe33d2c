import pytest

from otel_torch import _faults
from otel_torch._export.delivery import Delivery
from otel_torch._settings import settings_from
from tests.export.batches import within
from tests.support.otlp_server import PROTOCOLS, Certificates, OtlpServer


@pytest.fixture
def deliver(tmp_path, monkeypatch):
    """Makes deliveries from `configure`'s arguments, in the test's own working directory."""
    monkeypatch.chdir(tmp_path)
    _faults.forget()
    made = []

    def make(**arguments):
        made.append(Delivery(settings_from(arguments)))
        return made[-1]

    yield make
    for delivery in made:
        delivery.shutdown(within(0.2))
    assert not _faults.fault_counts()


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
