"""Steps in a job that trains by RPC, and phases in handlers."""

import pytest

from tests.hooks.rpc.workers import HERE, SERVER, descendants, distributed_update, outline
from tests.support.traces import Spans


@pytest.fixture(scope="module")
def runs(shared_job):
    spans = shared_job(2, HERE / "trainers.py").spans
    return lambda name: Spans(span for span in spans if span.resource["torch.run.id"] == name)


def steps(spans):
    return {span.attributes.get("torch.step"): outline(span) for span in spans.of_kind("rank")}


def server_span(spans, name):
    (span,) = (span for span in spans.named(name) if span.span_kind == SERVER)
    return span


@pytest.mark.parametrize(("run", "data"), [("rpc", ""), ("rpc-loader", "data, ")])
def test_each_call_lies_in_its_step(runs, run, data):
    update = distributed_update(1)
    step = f"rank 0({data}ask(>predict(predict@1(forward))), backward, {update}, >log(log@1))"
    assert steps(runs(run)) == dict.fromkeys(range(3), step)
    assert runs(run).named("optimizer")[0]["torch.optimizer.class"] == "DistributedOptimizer"


@pytest.mark.parametrize(
    ("run", "call"),
    [
        ("server-steps", ">one_step(one_step@1(forward, backward, apply(optimizer)))"),
        ("server-applies", ">apply_gradients(apply_gradients@1(optimizer, optimizer))"),
    ],
)
def test_a_parameter_servers_update_stays_in_its_callers_trace(runs, run, call):
    assert steps(runs(run)) == dict.fromkeys(range(3), f"rank 0({call})")
    for span in runs(run).named("optimizer"):
        assert (span["torch.node.id"], span["torch.rpc.depth"]) == (1, 1)
        assert span["torch.rpc.path"].endswith("(w0 -> w1)")


@pytest.mark.parametrize(
    ("run", "function", "step"),
    [
        ("handler", "local_loop", "forward, backward, optimizer"),
        ("handler-loader", "local_loop", "data, forward, backward, optimizer"),
        ("handler-closure", "closure_loop", "data, optimizer(forward, backward)"),
        ("handler-marked", "marked_loop", ">log(log@0)"),
    ],
)
def test_a_loop_in_a_handler_has_steps_linked_to_the_server_span(runs, run, function, step):
    spans = runs(run)
    server = server_span(spans, function)
    assert steps(spans) == dict.fromkeys(range(3), f"rank 1({step})")
    assert outline(server) == f"{function}@1"
    assert len({span.trace_id for span in (server, *spans.of_kind("rank"))}) == 4
    for rank in spans.of_kind("rank"):
        assert rank.links == [(server.trace_id, server.span_id)]
        assert {span["torch.rpc.path"] for span in (rank, *rank.children)} == {server["torch.rpc.path"]}
    assert outline(server_span(spans, "predict")) == "predict@1(forward)"


def test_a_first_iteration_whose_ids_are_out_stays_under_the_server_span(runs):
    spans, step = runs("handler-logs"), "data, forward, backward, >log(log@0), optimizer"
    assert outline(server_span(spans, "local_loop")) == f"local_loop@1({step})"
    assert steps(spans) == dict.fromkeys((1, 2), f"rank 1({step})")
    served = [
        span for rank in spans.of_kind("rank") for span in descendants(rank) if span.span_kind == SERVER
    ]
    assert [span["torch.rpc.depth"] for span in served] == [2, 2]
