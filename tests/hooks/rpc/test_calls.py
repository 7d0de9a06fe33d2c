"""Every kind of call: its spans, and that its outcome is what it is without us."""

import pytest

from tests.hooks.rpc.workers import CLIENT, HAS_TORCHSCRIPT, HERE, SERVER, below

SCRIPT = HERE / "every_call.py"
MADE = ">Counter(Counter@1)"
OUTLINES = {
    "sync": ">add(add@1)",
    "async": ">add(add@1)",
    "remote": ">add(add@1), >to_here",
    "to self": ">add(add@0), >add(add@0), >to_here",
    "partial": ">add(add@1)",
    "nested": ">pass_on(pass_on@1(>add(add@2)))",
    "builtin": ">aten::add, >aten::mul, >to_here",
    "script": ">doubled, >doubled, >to_here",
    "sync proxy": f"{MADE}, >Counter.plus(Counter.plus@1)",
    "async proxy": f"{MADE}, >Counter.plus(Counter.plus@1)",
    "remote proxy": f"{MADE}, >Counter.plus(Counter.plus@1), >to_here",
    "nested proxy": f"{MADE}, >Counter.plus_elsewhere(Counter.plus_elsewhere@1(>add(add@2)))",
    "module": ">RemoteModule.__init__(RemoteModule.__init__@1), "
    "forward(>RemoteModule.forward(RemoteModule.forward@1)), >RemoteModule.forward(RemoteModule.forward@1)",
    "scripted module": ">RemoteModule.__init__(RemoteModule.__init__@1), >RemoteModule.forward",
    "raises": ">fail!(fail@1!)",
    "raises async": ">fail!(fail@1!)",
    "raises nested": ">pass_on!(pass_on@1!(>fail!(fail@2!)))",
    "raises remote": ">fail(fail@1!), >to_here!",
    "not sent": ">aten::add!",
    "timeout": ">wait_for_release!(wait_for_release@1), >release(release@1)",
}


@pytest.fixture(scope="module")
def traced(shared_job):
    return shared_job(3, SCRIPT, "012")


@pytest.fixture(scope="module")
def untraced(shared_job):
    return shared_job(3, SCRIPT, "nobody")


@pytest.mark.parametrize("case", [case for case in OUTLINES if HAS_TORCHSCRIPT or "script" not in case])
def test_each_kind_of_call_has_its_spans(traced, case):
    assert below(traced.spans, case) == OUTLINES[case]


def test_results_and_errors_are_those_of_an_untraced_run(traced, untraced):
    assert traced.results[0] == untraced.results[0]
    assert "no such row" in untraced.results[0]["raises"]
    assert not HAS_TORCHSCRIPT or untraced.results[0]["script a backward"] == "True"


def test_both_ends_describe_the_call(traced):
    for case, mode in {"sync": "rpc_sync", "async": "rpc_async", "remote": "rpc_remote"}.items():
        client = traced.spans.one(case).children[0]
        (server,) = client.children
        call = {
            "rpc.system.name": "pytorch",
            "rpc.method": "add",
            "torch.kind": "rpc",
            "torch.rpc.mode": mode,
            "torch.rpc.caller": "w0",
            "torch.rpc.callee": "w1",
        }
        chain = {
            "torch.rpc.path": f"{mode}#add(w0 -> w1)",
            "torch.rpc.depth": 1,
            "torch.rpc.parent_span_id": client.span_id,
        }
        assert (client.span_kind, server.span_kind) == (CLIENT, SERVER)
        assert client.attributes.items() >= {**call, "torch.rank": 0, "torch.node.id": 0}.items()
        assert server.attributes.items() >= {**call, **chain, "torch.rank": 1, "torch.node.id": 1}.items()


def test_a_server_span_has_the_exception(traced):
    (server,) = traced.spans.one("raises").children[0].children
    assert (server.error, server["error.type"]) == ("KeyError: 'no such row'", "KeyError")
    assert 'raise KeyError("no such row")' in server.events[0][1]["exception.stacktrace"]


def test_a_failed_future_marks_the_client_only_if_torch_raises_there(traced):
    raised = "" if traced.results[0]["raises later"] == "ValueError('later')" else "!"
    assert below(traced.spans, "raises later") == f">fail_later{raised}(fail_later@1!)"


def test_torchs_housekeeping_has_no_spans(traced):
    assert not [span.name for span in traced.spans.of_kind("rpc") if span.name.startswith("_")]


def test_a_backward_that_was_imported_by_name_is_a_phase(traced):
    assert traced.spans.one("backward").kind == "phase"


def test_a_worker_without_the_package_serves_and_calls_as_ever(shared_job, untraced):
    job = shared_job(3, SCRIPT, "02")
    assert job.results[0] == untraced.results[0]
    assert below(job.spans, "nested") == ">pass_on"
    served = [span for span in job.spans.of_kind("rpc") if span["torch.node.id"] == 2]
    assert [(span.name, span.parent_id) for span in served] == [("add", ""), ("add", ""), ("fail", "")]
    assert served[0]["torch.rpc.path"] == "rpc#add(unknown -> w2)"
