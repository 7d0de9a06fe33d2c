import logging

import pytest

import otel_torch
from otel_torch._common import faults
from otel_torch._config.settings import settings_from
from tests.support.otlp_server import OtlpServer
from tests.support.traces import read_directory


@pytest.fixture(autouse=True)
def stopped():
    yield
    otel_torch.uninstrument()
    otel_torch.shutdown()


def emit(name="work"):
    with otel_torch.span(name):
        pass
    assert otel_torch.flush(60)


def test_importing_has_no_effect(jobs):
    script = """
        import atexit, json, logging, signal, sys, threading
        from opentelemetry import trace
        import otel_torch
        with otel_torch.span("idle"):
            pass
        print(json.dumps([
            [name for name in ("torch", "grpc", "numpy") if name in sys.modules],
            threading.active_count(),
            logging.getLogger("otel_torch").handlers,
            signal.getsignal(signal.SIGTERM) == signal.SIG_DFL,
            type(trace.get_tracer_provider()).__name__,
        ]))
    """
    assert jobs.run(script, fresh=True).result == [[], 1, [], True, "ProxyTracerProvider"]


@pytest.mark.parametrize(
    ("setting", "value", "accepts"),
    [
        ("endpoint", "localhost:port", "host:port"),
        ("endpoint", "ftp://user:secret@localhost", "host:port"),
        ("protocol", "thrift", "http/protobuf or grpc"),
        ("headers", "secret", "name=value"),
        ("max_disk", "lots", "a size"),
        ("sample_every", 0, "a whole number from 1"),
        ("sample_every", 2.5, "a whole number from 1"),
        ("ranks_per_trace", True, "a whole number from 1"),
        ("clock", "sundial", "auto, cuda or host"),
        ("stall_timeout", float("nan"), "seconds above 0"),
        ("stall_timeout", "5 months", "a time such as 5m"),
        ("stall_timeout", "0m", "seconds above 0"),
        ("stall_timeout", "-5m", "seconds above 0"),
        ("print_summary", "perhaps", "true or false"),
        ("log_level", "LOUD", "a logging level"),
        ("exporter", "console", "a SpanExporter"),
        ("run_id", " ", "a name"),
    ],
)
def test_wrong_argument_raises(setting, value, accepts):
    with pytest.raises((TypeError, ValueError), match=f"^{setting} accepts .*{accepts}") as raised:
        otel_torch.configure(**{setting: value})
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("wrong", [{"depth": -1}, {"spans": ["get_batch"]}, {"skip": ["everything"]}])
def test_wrong_hook_argument_raises(wrong):
    with pytest.raises(ValueError, match=f"^{next(iter(wrong))} accepts"):
        otel_torch.instrument(**wrong)


def test_wrong_variable_warns_and_is_ignored(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("OTEL_TORCH_SAMPLE_EVERY", "often")
    monkeypatch.setenv("OTEL_TORCH_DIRECTORY", str(tmp_path))
    otel_torch.configure(print_summary=False)
    emit(), emit()
    assert len(read_directory(tmp_path)) == 2
    (message,) = caplog.messages
    assert "OTEL_TORCH_SAMPLE_EVERY accepts a whole number from 1, not 'often'" in message


@pytest.mark.parametrize("given", ["argument", "ours", "standard", "resource"])
def test_first_source_of_a_setting_wins(monkeypatch, tmp_path, given):
    variables = [
        ("OTEL_RESOURCE_ATTRIBUTES", "service.name=resource,team=vision"),
        ("OTEL_SERVICE_NAME", "standard"),
        ("OTEL_TORCH_SERVICE_NAME", "ours"),
    ]
    for name, value in variables[: {"resource": 1, "standard": 2}.get(given)]:
        monkeypatch.setenv(name, value)
    name = "argument" if given == "argument" else None
    otel_torch.configure(directory=tmp_path, service_name=name, service_per_rank=True, print_summary=False)
    emit()
    resource = read_directory(tmp_path).one("work").resource
    assert (resource["service.name"], resource["team"]) == (f"{given}-rank0", "vision")
    assert {"host.name", "service.instance.id", "process.pid"} <= resource.keys()


def test_sdk_disabled_turns_everything_off(monkeypatch, tmp_path):
    import torch

    call = torch.nn.Module.__call__
    monkeypatch.setenv("OTEL_SDK_DISABLED", "TRUE")
    otel_torch.configure(directory=tmp_path)
    otel_torch.instrument()
    with otel_torch.span("work") as span:
        assert not span.is_recording()
    assert torch.nn.Module.__call__ is call
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("value", "warnings"), [("1", 1), ("yes", 1), ("False", 0), ("", 0)])
def test_only_true_disables_and_a_wrong_value_warns_once(monkeypatch, tmp_path, caplog, value, warnings):
    faults.forget()
    monkeypatch.setenv("OTEL_SDK_DISABLED", value)
    otel_torch.configure(directory=tmp_path, run_id=tmp_path.name, print_summary=False)
    emit()
    assert read_directory(tmp_path).trees() == ["work"]
    assert caplog.text.count("OTEL_SDK_DISABLED accepts true or false") == warnings


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [
        ("90", 90),
        ("90s", 90),
        (" 5m ", 300),
        ("1.5 h", 5400),
        ("1h30m", 5400),
        ("2d", 172_800),
        ("500ms", 0.5),
        ("1e3", 1000),
        ("inf", float("inf")),
    ],
)
def test_a_duration_is_seconds_or_has_units(monkeypatch, typed, seconds):
    assert settings_from({"stall_timeout": typed}).stall_timeout == seconds
    monkeypatch.setenv("OTEL_TORCH_STALL_TIMEOUT", typed)
    assert settings_from({}).stall_timeout == seconds


def test_the_resource_names_us_as_its_sdk(tmp_path):
    otel_torch.configure(directory=tmp_path, print_summary=False)
    emit()
    resource = read_directory(tmp_path).one("work").resource
    sdk = [resource[f"telemetry.sdk.{key}"] for key in ("name", "language", "version")]
    assert sdk == ["otel_torch", "python", otel_torch.__version__]


def test_configuring_again_goes_on_with_the_run_or_starts_another(tmp_path):
    for folder, run_id in [("a", "first"), ("b", "first"), ("c", "second")]:
        otel_torch.configure(directory=tmp_path / folder, run_id=run_id, print_summary=False)
        with otel_torch.step():
            pass
    assert otel_torch.summary().as_dict()["step/calls"] == 1
    assert otel_torch.shutdown(60)

    steps = [read_directory(tmp_path / folder).one("step") for folder in "abc"]
    assert [(step["torch.run.id"], step["torch.step"]) for step in steps] == [
        ("first", 0),
        ("first", 1),
        ("second", 0),
    ]
    assert len({step.trace_id for step in steps}) == 3


def test_cuda_clock_without_a_device_warns_once_and_uses_the_hosts(tmp_path, caplog):
    otel_torch.configure(directory=tmp_path, clock="cuda", print_summary=False)
    emit(), emit()
    assert [span["torch.clock"] for span in read_directory(tmp_path)] == ["host", "host"]
    (message,) = caplog.messages
    assert "not using cuda:0" in message


def test_log_level_adds_one_handler_with_the_rank(tmp_path, capsys):
    for _ in range(2):
        otel_torch.configure(directory=tmp_path, log_level="info", print_summary=False)
    logging.getLogger("otel_torch").info("hello")
    otel_torch.configure(directory=tmp_path, print_summary=False)
    assert capsys.readouterr().err.count("[rank 0] INFO hello") == 1
    assert not logging.getLogger("otel_torch").handlers


def test_child_started_after_a_change_of_directory_writes_beside_its_parent(jobs):
    script = """
        import multiprocessing, os, otel_torch
        otel_torch.configure()
        os.mkdir("elsewhere"), os.chdir("elsewhere")
        child = multiprocessing.get_context("fork").Process(target=otel_torch.traced("child")(lambda: None))
        child.start(), child.join()
    """
    jobs.run(script)
    assert read_directory(jobs.directory / "traces").trees() == ["child"]


def test_spans_are_delivered_though_protobuf_is_broken(jobs):
    script = """
        import sys
        sys.modules["google.protobuf"] = None
        import otel_torch
        otel_torch.configure(directory="traces", endpoint=sys.argv[1])
        with otel_torch.span("work"):
            pass
        assert otel_torch.flush(60)
    """
    with OtlpServer("http/protobuf") as server:
        jobs.run(script, server.endpoint, fresh=True)
        assert server.spans().trees() == read_directory(jobs.directory / "traces").trees() == ["work"]


@pytest.mark.parametrize(("name", "is_known"), [("OTEL_TORCH_COMPILED", True), ("OTEL_TORCH_COMPILE", False)])
def test_retired_variable_is_accepted_and_does_nothing(jobs, name, is_known):
    command = ("otel-torch", "doctor", "--clock", "host", "--directory", "traces")
    doctor = jobs.command(*command, env={name: "0"}, expect=0 if is_known else 1)
    assert (f"{name} is not a setting" not in doctor.stdout + doctor.stderr) == is_known
