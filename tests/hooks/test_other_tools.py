"""Profilers, debuggers and graph capture see the same program with tracing on as with it off."""

import json
from pathlib import Path

import pytest

from tests.support.processes import Jobs

SCRIPT = Path(__file__).with_name("other_tools.py")


@pytest.fixture(scope="module")
def untraced(tmp_path_factory):
    return Jobs(tmp_path_factory.mktemp("untraced")).run(SCRIPT, "untraced", "{}").result


def test_each_tool_sees_the_model(untraced):
    assert all(result["seen"] for result in untraced.values())
    assert untraced["profiler with stacks"]["seen"]["nn.Module: Block_1"] == 2
    assert untraced["pdb"]["seen"] == {"stops": 4}


@pytest.mark.parametrize("settings", [{}, {"depth": 1}, {"ops": True}], ids=["default", "depth", "ops"])
@pytest.mark.parametrize("order", ["tool first", "tool second"])
def test_tools_and_losses_are_unchanged_and_steps_are_traced(untraced, traced_job, order, settings):
    process, spans = traced_job(SCRIPT, order, json.dumps(settings))
    assert process.result == untraced

    traced_steps = 2 * (len(untraced) - 1)
    for phase in ("forward", "backward", "optimizer"):
        assert len(spans.of_kind("phase").named(phase)) == traced_steps, phase
    assert bool(spans.of_kind("module")) == ("depth" in settings)
    assert bool(spans.of_kind("op")) == ("ops" in settings)


def test_a_profiler_that_is_started_from_native_code_finds_the_module(traced_job):
    """On-demand profiling starts that way, so it takes our wrapper for `Module.__call__`."""
    script = """
        import sys, torch, otel_torch
        start = torch.autograd.profiler._enable_profiler
        otel_torch.instrument(depth=int(sys.argv[1]))
        torch.autograd.profiler._enable_profiler = start
        with torch.profiler.profile(with_stack=True) as profiler:
            torch.nn.Linear(4, 1)(torch.ones(4))
        profiler.export_chrome_trace("timeline.json")
        print(open("timeline.json").read().count('"nn.Module: Linear_0"'))
    """
    assert [traced_job(script, depth)[0].result for depth in (0, 1)] == [1, 1]
