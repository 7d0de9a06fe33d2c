import os
import secrets
from unittest import mock

import pytest
from hypothesis import settings
from opentelemetry import context
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.id_generator import IdGenerator

from tests.support.processes import Jobs
from tests.support.traces import from_sdk, read_directory

pytest_plugins = ["tests.support.jaeger", "tests.support.browser"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith(("OTEL_", "SLURM_", "TRACEPARENT"))]:
    del os.environ[name]
os.environ["_OTEL_TORCH_RAISE_FAULTS"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped")


def pytest_ignore_collect(collection_path, config):
    """A machine with a GPU need not have the packages that the other tests import."""
    if config.option.markexpr == "gpu" and collection_path.name.startswith("test_"):
        return collection_path.parent.name != "gpu" or None
    return None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"skipped under --no-skips: {report.longrepr}"
    return report


@pytest.fixture
def jobs(tmp_path):
    jobs = Jobs(tmp_path)
    yield jobs
    jobs.close()


@pytest.fixture
def exported(tmp_path):
    """Traces this process into files. Calling it flushes and gives the spans so far."""
    import otel_torch

    directory = tmp_path / "traces"
    otel_torch.configure(directory=directory, run_id=tmp_path.name, print_summary=False)

    def read():
        assert otel_torch.flush(60)
        return read_directory(directory)

    yield read
    faults = otel_torch.stats()["faults"]
    otel_torch.uninstrument()
    otel_torch.shutdown()
    assert not faults


@pytest.fixture
def instrumented(exported):
    """Like `exported`, with the hooks in torch. Pauses, which come when they will, are left out."""
    import otel_torch

    otel_torch.instrument(skip=["gc", "compile", "loader_start"])
    return exported


@pytest.fixture
def no_current_span():
    """A detected loop's last span stays current after its test, and steps under one take the longer way."""
    token = context.attach(context.Context())
    yield
    context.detach(token)


class UnseededIds(IdGenerator):
    """Hypothesis seeds `random`, from which the SDK's own generator draws."""

    def generate_span_id(self):
        return secrets.randbits(64)

    def generate_trace_id(self):
        return secrets.randbits(128)


@pytest.fixture
def application():
    """An application's own tracer, and a function that gives its spans."""
    provider, exporter = (
        TracerProvider(shutdown_on_exit=False, id_generator=UnseededIds()),
        InMemorySpanExporter(),
    )
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider.get_tracer("application"), lambda: from_sdk(exporter.get_finished_spans())


@pytest.fixture(autouse=True)
def environment_restored():
    """A command that is run in this process turns its flags into variables."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def train():
    """Runs `steps` steps of one small model, and calls `inside` before each backward."""
    import torch

    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def train(steps, inside=lambda: None):
        for batch in torch.utils.data.DataLoader(torch.ones(steps, 4)):
            loss = model(batch).sum()
            inside()
            loss.backward()
            optimizer.step()

    return train
