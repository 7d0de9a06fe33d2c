"""`torch.compile` makes the same graphs with tracing on, and its steps are still found."""

import pytest
import torch

import otel_torch
from tests.support.processes import Jobs
from tests.support.traces import read_directory
from tests.support.training import STEP, Learner

SCRIPT = """
    import json, sys
    import torch
    from torch import nn
    from torch._dynamo.utils import counters
    import otel_torch
    from tests.support.training import loader

    RESUMES_INSIDE_A_SPAN = torch.__version__ >= "2.14"
    graphs = []

    def backend(module, inputs):
        graphs.append([str(node.target) for node in module.graph.nodes])
        return module.forward

    class Block(nn.Module):
        def __init__(self, breaks):
            super().__init__()
            self.linear, self.breaks = nn.Linear(4, 4), breaks

        @otel_torch.traced("block")
        def forward(self, value):
            with otel_torch.span("inner") as span:
                span.set_attribute("width", 4)
                value = self.linear(value)
                if self.breaks and RESUMES_INSIDE_A_SPAN:
                    torch._dynamo.graph_break()
            if self.breaks:
                torch._dynamo.graph_break()
            return value.relu()

    def whole(fullgraph):
        model = nn.Sequential(*(Block(not fullgraph) for _ in range(3)))
        optimizer = torch.optim.AdamW(model.parameters())
        return torch.compile(model, backend=backend, fullgraph=fullgraph), optimizer.step

    def by_block():
        model = nn.Sequential(*(Block(False) for _ in range(10)))
        for block in model:
            block.compile(backend=backend, fullgraph=True)
        return model, torch.optim.AdamW(model.parameters()).step

    def update(in_function):
        model = nn.Linear(4, 4)
        optimizer = torch.optim.AdamW(model.parameters())
        step = (lambda: optimizer.step()) if in_function else optimizer.step
        return model, torch.compile(step, backend=backend)

    CASES = {
        "fullgraph": lambda: whole(True),
        "breaks": lambda: whole(False),
        "by block": by_block,
        "optimizer": lambda: update(False),
        "optimizer in a function": lambda: update(True),
    }
    results = {}
    for name, build in CASES.items():
        torch._dynamo.reset(), counters.clear(), graphs.clear(), torch.manual_seed(0)
        if sys.argv[1] == "on":
            otel_torch.configure(directory=name, run_id=name, print_summary=False)
            otel_torch.instrument(skip=["gc", "compile"])
        (model, step), losses = build(), []
        for index, batch in enumerate(loader(4)):
            loss = model(batch).sum()
            loss.backward()
            step()
            losses.append(loss.item().hex())
            if index == 2:
                otel_torch.shutdown()
        results[name] = [losses, graphs[:], dict(counters["frames"]), sum(counters["graph_break"].values())]

    # A backend may return the graph as a module, which is part of the compiled function and no forward.
    otel_torch.configure(directory=f"function {sys.argv[1]}", run_id="function", print_summary=False)
    with otel_torch.span("call"):
        torch.compile(lambda x: x.sin() + 1, backend=lambda module, _: module)(torch.ones(1))
    otel_torch.shutdown()

    # They share one wrapper's code, which must not count against the limit on recompilations.
    for index in range(12):
        scope = {}
        exec(f"def function(x): return x + {index}", scope)
        torch.compile(otel_torch.traced(scope["function"]), backend="eager", fullgraph=True)(torch.ones(1))
    print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    jobs = Jobs(tmp_path_factory.mktemp("compiled"))
    try:
        off, on = jobs.start(SCRIPT, "off"), jobs.start(SCRIPT, "on")
        return off.wait().result, on.wait().result, jobs.directory
    finally:
        jobs.close()


@pytest.mark.parametrize("case", ["fullgraph", "breaks", "by block", "optimizer", "optimizer in a function"])
def test_same_graphs_and_right_steps(runs, case):
    off, on, directory = runs
    assert on[case] == off[case]
    assert on[case][1], "nothing was compiled"
    ranks = read_directory(directory / case).of_kind("rank")
    phases = [[span.name for span in rank.children] for rank in ranks]
    assert phases == [["data", "forward", "backward", "optimizer"]] * 3


def test_a_compiled_graph_is_no_forward(runs):
    assert read_directory(runs[2] / "function on").trees() == ["call"]


def test_hooks_added_after_the_first_compiled_call(exported):
    learner = Learner()
    learner.model = torch.compile(learner.model, backend="eager")
    learner.train(1)
    otel_torch.instrument(skip=["gc", "compile"])
    learner.train(2)
    assert exported().trees() == [STEP] * 2
