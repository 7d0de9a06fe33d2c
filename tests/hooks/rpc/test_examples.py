import json
import re

import pytest

from tests.hooks.rpc.workers import EXAMPLES, SERVER, descendants, distributed_update, outline
from tests.support.processes import free_port
from tests.support.traces import read_directory

PATH = "rpc_async#slow_async_add(worker1 -> worker2)#remote_op: rpc_async#slow_add(worker2 -> worker3)"


def run_example(jobs, name, *arguments, **variables):
    env = {"MASTER_PORT": free_port(), **variables}
    return jobs.run(EXAMPLES / name, "--start-method", "fork", *arguments, env=env)


def only_run(jobs):
    (run,) = (jobs.directory / "traces").iterdir()
    return read_directory(run)


def check_nested_add(spans):
    (root,) = (span for span in spans.of_kind("rpc") if span.parent is None)
    assert outline(root) == ">slow_async_add(slow_async_add@2(>slow_add(slow_add@3(aten::add))))"
    *calls, add = root, *descendants(root)
    assert [span["torch.node.id"] for span in (*calls, add)] == [1, 2, 2, 3, 3]
    assert [span["torch.rank"] for span in calls] == [1, 2, 2, 3]
    assert all(span.ms >= 1000 for span in calls)
    assert calls[-1].start + 10**9 <= add.start <= add.end <= calls[-1].end
    for span in (calls[-1], add):
        assert (span["torch.rpc.path"], span["torch.rpc.depth"]) == (PATH, 2)
        assert span["torch.rpc.parent_span_id"] == calls[2].span_id


@pytest.mark.parametrize("threads", [16, 1])
def test_nested_calls_are_one_trace(jobs, threads):
    assert run_example(jobs, "nested_rpc.py", "--threads", threads).result == [2, 2]
    check_nested_add(only_run(jobs))


@pytest.mark.backend
def test_nested_calls_are_one_trace_in_jaeger(jobs, jaeger):
    env = {"MASTER_PORT": free_port(), "OTEL_EXPORTER_OTLP_ENDPOINT": jaeger.http_endpoint}
    jobs.run(EXAMPLES / "nested_rpc.py", env=env, fresh=True)
    check_nested_add(jaeger.spans())
    assert not jaeger.warnings()
    assert len(jaeger.search("nested_rpc", tags=json.dumps({"torch.rpc.path": PATH}))) == 1


def test_the_parameter_servers_trainers_have_steps(jobs):
    assert len(run_example(jobs, "parameter_server.py", "--steps", 4).result) == 2
    spans = only_run(jobs)
    predict = ">ParameterServer.predict(ParameterServer.predict@0(forward))"
    update = distributed_update(0)
    servers = {span["torch.rank"]: span for span in spans.named("train") if span.span_kind == SERVER}
    ranks = spans.of_kind("rank")
    assert sorted((span["torch.rank"], span["torch.step"]) for span in ranks) == [
        (rank, step) for rank in (1, 2) for step in range(4)
    ]
    for span in ranks:
        server = servers[span["torch.rank"]]
        assert outline(span) == f"{span.name}(data, {predict}, loss, backward, {update})"
        assert span.links == [(server.trace_id, server.span_id)]
        assert span.parent.children == [span]


def test_each_trainer_prints_its_remote_calls_by_node(jobs):
    stderr = run_example(jobs, "parameter_server.py", "--steps", 4).stderr
    assert sorted(re.findall(r"otel-torch, rank (\d)", stderr)) == ["0", "1", "2"]
    spans = only_run(jobs)
    to_server = [s for s in spans.of_kind("rpc") if s.span_kind != SERVER and s["torch.rank"] == 1]
    (callee,) = {span["torch.rpc.callee"] for span in to_server}
    assert re.findall(rf"remote calls by node\n  {callee} +(\d+)", stderr) == [str(len(to_server))] * 2
