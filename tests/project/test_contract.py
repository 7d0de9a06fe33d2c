"""What users' programs rely on. A release may add to these lists, and may change nothing in them.

Metrics are pinned by tests/export/metrics, and the report's JSON by test_stored.py.
"""

import ast
import inspect
import re
from pathlib import Path

import pytest

import otel_torch
from otel_torch._cli.main import main
from otel_torch._common import names
from otel_torch._config import parsers, settings
from tests.support.processes import ROOT

SETTINGS = """endpoint protocol headers directory max_disk tracer_provider exporter meter_provider
    service_name service_per_rank run_id sample_every ranks_per_trace clock stall_timeout stack_hz
    print_summary log_level metrics_endpoint""".split()
HOOK_SETTINGS = ["depth", "ops", "spans", "skip"]
OBJECTS = ["tracer_provider", "exporter", "meter_provider"]

SIGNATURES = {
    "configure": f"(*, {', '.join(f'{name}=None' for name in SETTINGS)})",
    "instrument": "(*, depth=None, ops=None, spans=None, skip=None)",
    "uninstrument": "()",
    "traced": "(name=None, attributes=None, *, device=None, memory=False)",
    "span": "(name, attributes=None, *, device=None, memory=False)",
    "step": "(number=None)",
    "set_step": "(number)",
    "record": "(values)",
    "Timer": "()",
    "Timer.start": "(self, name, *, device=None)",
    "Timer.stop": "(self, name)",
    "Timer.totals_ms": "(self)",
    "describe": "(model)",
    "summary": "()",
    "flush": "(timeout=5.0)",
    "shutdown": "(timeout=5.0)",
    "stats": "()",
    "load": "(source, *, run=None, steps=None)",
    "LogFilter": "(name='')",
}

FLAGS = {
    "run": [name.replace("_", "-") for name in [*SETTINGS, *HOOK_SETTINGS, "span"] if name not in OBJECTS],
    "demo": ["endpoint", "protocol", "headers", "directory", "steps", "fault"],
    "report": [
        "run",
        "steps",
        "json",
        "html",
        "perfetto",
        "csv",
        "parquet",
        "trace-url",
        "since",
        "headers",
        "fail-on",
    ],
    "watch": ["run", "json", "follow", "webhook", "trace-url", "since", "headers", "endpoint", "protocol"],
    "compare": ["json", "fail-above", "run-a", "run-b", "steps", "since", "headers"],
    "send": ["endpoint", "protocol", "headers"],
    "doctor": ["endpoint", "protocol", "headers", "directory", "gpu"],
}


def unannotated(function):
    signature = inspect.signature(function)
    parameters = [one.replace(annotation=one.empty) for one in signature.parameters.values()]
    return str(inspect.Signature(parameters))


def test_public_names_and_signatures():
    assert set(otel_torch.__all__) == {name.partition(".")[0] for name in SIGNATURES} | {"__version__"}
    assert {name: unannotated(eval(name, vars(otel_torch))) for name in SIGNATURES} == SIGNATURES


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert set(re.findall(r"--([a-z-]+)", capsys.readouterr().out)) >= set(FLAGS[command])


def test_variables_defaults_and_hook_names():
    variables = {option.variable for option in (*settings.OPTIONS, *settings.HOOK_OPTIONS) if option.help}
    assert variables == {
        f"OTEL_TORCH_{name.upper()}" for name in SETTINGS + HOOK_SETTINGS if name not in OBJECTS
    }
    assert {name: value for name, value in vars(settings.Settings()).items() if value is not None} == {
        "max_disk": 5 * 10**9,
        "service_per_rank": False,
        "sample_every": 1,
        "ranks_per_trace": 32,
        "clock": "auto",
        "stall_timeout": 120,
        "stack_hz": 20,
        "print_summary": True,
        "default_directory": Path.cwd() / "traces",
    }
    hooks = """data forward backward optimizer graph collectives rpc setup gc compile checkpoint loader_start
        profiler loss loader_workers deepspeed ray generate trl"""
    assert set(parsers.HOOK_NAMES) == set(hooks.split())


def constants(holder):
    return {value for name, value in vars(holder).items() if name.isupper()}


def test_span_and_attribute_names():
    lines = Path(__file__).with_name("names.txt").read_text().splitlines()
    groups = [names.Kind, names.Phase, names.Cause, names.Kept, names.Timing, names.Fallback]
    groups += [names.Outcome, names.Generation]
    values = {f"{group.__name__.lower()}: {value}" for group in groups for value in constants(group)}
    assert constants(names) | values == set(lines)


def test_every_attribute_is_in_the_manual_and_none_is_a_prefix_of_another():
    attributes, manual = constants(names) - {names.SCOPE}, (ROOT / "docs/reference/spans.md").read_text()
    assert [name for name in attributes if f"`{name}`" not in manual] == []
    assert [name for name in attributes if any(other.startswith(f"{name}.") for other in attributes)] == []


@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_callbacks(framework):
    """From the source, since the frameworks need not be installed."""
    module = ast.parse((ROOT / "otel_torch" / "integrations" / f"{framework}.py").read_text())
    (callback,) = (node for node in module.body if getattr(node, "name", "") == "OtelTorchCallback")
    (constructor,) = (node for node in callback.body if getattr(node, "name", "") == "__init__")
    assert [argument.arg for argument in constructor.args.kwonlyargs] == ["summary_interval"]
