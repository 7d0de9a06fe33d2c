"""Trains beside each tool that inspects Python frames or captures a model, and prints what the tools saw.

Arguments: `untraced`, `tool first` or `tool second`, then the settings of `instrument()` as JSON.
"""

import contextlib
import cProfile
import functools
import io
import json
import pdb
import pstats
import sys
import warnings
from collections import Counter

import coverage
import torch
from torch.profiler import ProfilerActivity, _ExperimentalConfig, profile

import otel_torch
from tests.hooks import training

STEPS = 2
BATCH = torch.ones(3, 4)


@contextlib.contextmanager
def torch_profiler(model, seen, **options):
    with profile(activities=[ProfilerActivity.CPU], **options) as profiler:
        yield model
    profiler.export_chrome_trace("timeline.json")
    with open("timeline.json") as timeline:
        names = [event.get("name", "") for event in json.load(timeline)["traceEvents"]]
    seen.update(Counter(name for name in names if name.startswith(("aten::", "nn.Module: "))))


@contextlib.contextmanager
def c_profile(model, seen):
    with cProfile.Profile() as profiler:
        yield model
    for (file, line, function), (_, calls, *_) in pstats.Stats(profiler).stats.items():
        if file == training.__file__ and function == "forward":
            seen[line] = calls


@contextlib.contextmanager
def line_coverage(model, seen):
    measurement = coverage.Coverage(data_file=None, config_file=False)
    with measurement.collect():
        yield model
    seen["lines"] = sorted(measurement.get_data().lines(training.__file__))


@contextlib.contextmanager
def debugger(model, seen):
    """Stops in each block's forward, and prints the arguments of every frame up to the training loop."""
    each_stop = ["p 'stopped', tuple(x.shape)", "where", *["up", "args"] * 8, "continue"]
    commands = [f"break {training.__file__}:{training.Block.forward.__code__.co_firstlineno + 1}", "continue"]
    output = io.StringIO()
    script = io.StringIO("\n".join(commands + each_stop * 2 * STEPS))
    session = pdb.Pdb(stdin=script, stdout=output, nosigint=True, readrc=False)
    session.set_trace()
    yield model
    session.clear_all_breaks()
    sys.settrace(None)
    seen["stops"] = output.getvalue().count("('stopped', (3, 4))")


def describe(graph):
    return [
        [str(node.target), [path for path, _ in node.meta.get("nn_module_stack", {}).values()]]
        for node in graph.nodes
    ]


@contextlib.contextmanager
def fx(model, seen):
    captured = torch.fx.symbolic_trace(model)
    seen["graph"] = describe(captured.graph)
    yield captured


@contextlib.contextmanager
def export(model, seen, strict):
    program = torch.export.export(model, (BATCH,), strict=strict)
    seen["graph"] = describe(program.graph)
    yield program.module()


@contextlib.contextmanager
def jit_trace(model, seen):
    captured = torch.jit.trace(model, BATCH, check_trace=False)
    seen["graph"] = [[node.kind(), node.scopeName()] for node in captured.inlined_graph.nodes()]
    yield captured


TOOLS = {
    # First, because the first profile with stacks decides how all later ones recognise a module call.
    "profiler with stacks": functools.partial(torch_profiler, with_stack=True),
    "profiler": torch_profiler,
    "profiler with every option": functools.partial(
        torch_profiler,
        with_stack=True,
        with_modules=True,
        with_flops=True,
        record_shapes=True,
        profile_memory=True,
        experimental_config=_ExperimentalConfig(verbose=True),
    ),
    "cProfile": c_profile,
    "coverage": line_coverage,
    "pdb": debugger,
    "fx": fx,
    "export": functools.partial(export, strict=False),
    "strict export": functools.partial(export, strict=True),
}
if hasattr(torch.jit, "trace"):  # it is gone in torch 2.16
    TOOLS["jit.trace"] = jit_trace


def train_beside(tool, order, settings):
    torch.manual_seed(0)
    seen = {}
    if order == "tool second":
        otel_torch.instrument(**settings)
    with tool(training.Transformer(), seen) as model:
        if order == "tool first":
            otel_torch.instrument(**settings)
        losses = training.train(model, [BATCH] * STEPS)
    otel_torch.uninstrument()
    return {"seen": seen, "losses": losses}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    order, settings = sys.argv[1], {"skip": ["gc"], **json.loads(sys.argv[2])}
    results = {name: train_beside(tool, order, settings) for name, tool in TOOLS.items()}
    results["profiler after uninstrument"] = train_beside(TOOLS["profiler with stacks"], "untraced", {})
    print(json.dumps(results))
