"""`ops=True`: where operator spans go, and that they change nothing."""

import threading

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import otel_torch
from tests.hooks.rpc.workers import HERE, outline, run_job
from tests.support.processes import wait_until


@pytest.fixture
def ops(exported):
    otel_torch.instrument(ops=True)
    yield exported
    otel_torch.uninstrument()
    assert not torch.autograd._profiler_enabled()


def names(spans):
    return [span.name for span in spans]


def test_they_are_off_by_default(exported):
    otel_torch.instrument()
    with otel_torch.span("block"):
        torch.ones(1)
    assert exported().trees() == ["block"]


def test_outermost_operators_lie_under_the_current_span(ops):
    x = torch.ones(2)
    with otel_torch.span("outer"):
        x + x
        with otel_torch.span("inner"):
            x.sum()
        x.neg()
    x.abs()
    spans = ops()
    assert spans.trees() == ["outer(aten::add, inner(aten::sum), aten::neg)"]
    for span in spans.of_kind("op"):
        assert span.parent.start <= span.start < span.end <= span.parent.end


def test_a_step_has_them_in_its_phases_and_between(ops):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in DataLoader(torch.ones(3, 2)):
        model(batch).square().sum().backward()
        optimizer.step()
    assert not torch.autograd._profiler_enabled()
    ranks = ops().of_kind("rank")
    assert len(ranks) == 3
    for rank in ranks:
        phases = {span.name: names(span.children) for span in rank.children}
        assert phases["forward"] == ["aten::linear"]
        assert "aten::stack" in phases["data"] and "aten::mm" in phases["backward"]
        assert "aten::add_" in phases["optimizer"]
        assert {"aten::square", "aten::sum"} <= set(phases)


def test_each_thread_has_its_own(ops):
    inside = threading.Barrier(2)

    def work(name):
        x = torch.ones(1)
        with otel_torch.span(name):
            inside.wait()
            getattr(x, name)()
            inside.wait()

    thread = threading.Thread(target=work, args=("sin",))
    thread.start()
    work("cos")
    thread.join()
    assert sorted(ops().trees()) == ["cos(aten::cos)", "sin(aten::sin)"]


def test_they_are_the_first_to_go_from_a_full_trace(ops):
    x = torch.ones(1)
    with otel_torch.step():
        for _ in range(10_500):
            x.neg_()
        with otel_torch.span("kept"):
            pass
    spans = ops()
    assert len(spans) <= 10_000 and spans.named("kept")
    assert len(spans.of_kind("op")) + spans.one("rank 0")["torch.left_out.spans"] == 10_500


def compute():
    """Among these are what a dispatch mode or a function mode would change."""
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    x = torch.randn(3, 5, 8, requires_grad=True)
    with otel_torch.span("compute"):
        (layer(x).square().sum() + x.prod(-1).sum() + x.cumprod(-1).sum()).backward()
        with torch.no_grad():
            return [x.grad, layer.eval()(x), torch.linalg.svdvals(x), torch.get_rng_state()]


def test_results_and_fused_paths_stay_the_same(exported):
    expected = compute()
    otel_torch.instrument(ops=True)
    assert all(map(torch.equal, compute(), expected))
    assert exported().named("aten::_transformer_encoder_layer_fwd")


def test_compiled_graphs_stay_the_same(exported):
    def graphs():
        torch.compiler.reset()
        found = []

        @torch.compile(backend=lambda graph, inputs: found.append(graph.code) or graph.forward)
        def function(x):
            with torch.profiler.record_function("range"):
                x = x.sin()
            torch._dynamo.graph_break()
            return x.cos()

        x = torch.ones(2)
        function(x)
        with otel_torch.span("again"):
            function(x)
        torch.compiler.reset()
        with otel_torch.span("compiling"):
            function(x)
        return found

    expected = graphs()
    otel_torch.instrument(ops=True)
    assert graphs() == expected and len(expected) == 4
    for name in ("again", "compiling"):
        children = exported().named(name)[-1].children
        assert names(span for span in children if span.kind == "op") == ["aten::sin", "aten::cos"]


def test_they_give_way_to_torchs_profiler(ops):
    x, profiler = torch.ones(1), torch.profiler.profile()
    with otel_torch.span("block"):
        x.sin()
        with torch.profiler.record_function("straddles the start"):
            profiler.start()
        with otel_torch.span("profiled"):
            x.cos()
        with torch.profiler.record_function("straddles the end"):
            profiler.stop()
            with otel_torch.span("after"):
                x.tan()
    assert "aten::cos" in names(profiler.events())
    assert ops().trees() == ["block(aten::sin, profiled, after(aten::tan))"]


def test_a_span_inside_backward_and_a_failure_do_no_harm(ops):
    def hook(gradient):
        with otel_torch.span("hook"):
            raise KeyError

    x = torch.ones(1, requires_grad=True)
    x.register_hook(hook)
    with pytest.raises(KeyError), otel_torch.step():
        (x * 2).backward()
    assert names(ops().one("backward").children) == ["aten::mul", "hook"]


def test_a_forked_child_does_not_go_on_recording(jobs):
    script = """
    import os, torch, otel_torch
    otel_torch.instrument(ops=True)
    with otel_torch.span("parent"):
        if (child := os.fork()) == 0:
            os._exit(torch.autograd._profiler_enabled())
    assert os.waitpid(child, 0)[1] == 0
    torch.nn.Linear(1, 1)(torch.ones(1))
    """
    assert "Leaked" not in jobs.run(script).stderr


@pytest.mark.skipif(not torch.distributed.rpc.is_available(), reason="this torch has no RPC")
def test_every_kind_of_call_works_while_operators_are_recorded(jobs):
    job = run_job(jobs, 3, HERE / "every_call.py", "012", env={"OTEL_TORCH_OPS": "true"})
    assert outline(job.spans.one("sync").children[0]) == ">add(add@1(aten::add))"
    assert job.results[0]["gradient"] == "tensor([2., 2.])"
    assert [name for name, outcome in job.results[0].items() if "Error" in outcome] == [
        "raises", "raises async", "raises nested", "raises remote", "raises later", "not sent", "timeout"
    ]  # fmt: skip


def test_a_span_that_never_ends_does_not_keep_its_operators(ops):
    x, calls = torch.ones(1), 0

    def work_until_some_have_left():
        nonlocal calls
        x.neg_()
        calls += 1
        return otel_torch.stats()["recorded"]

    with otel_torch.span("endless"):
        wait_until(work_until_some_have_left, timeout=60)
    assert len(ops().one("endless").children) == calls
