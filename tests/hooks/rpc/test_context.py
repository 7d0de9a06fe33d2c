"""What travels with a call and into its callbacks, and what must not."""

import pytest

from tests.hooks.rpc.workers import HERE, SERVER, below, descendants, outline


@pytest.fixture(scope="module")
def job(shared_job):
    return shared_job(3, HERE / "contexts.py")


def test_a_thousand_concurrent_nested_calls_have_no_wrong_parent(job):
    assert job.results[0]["numbers"] == list(range(1000))
    requests = job.spans.named("request")
    assert len(requests) == 1000
    for request in requests:
        assert outline(request) == "request(>relay(relay@1(>numbered(numbered@2), after)))"
        numbers = [span["number"] for span in descendants(request) if "number" in span.attributes]
        assert numbers == [request["number"]] * 3


def test_callbacks_run_where_they_were_added(job):
    waiter = job.spans.one("waiter")
    assert sorted(map(outline, waiter.children)) == [
        ">wait_at_gate(wait_at_gate@1(let through))",
        "done",
        "then",
        "then again",
    ]
    assert below(job.spans, "opener") == ">open_gate(open_gate@1(opened))"
    assert job.spans.one("let through")["torch.rpc.path"] == "rpc_async#wait_at_gate(w0 -> w1)"


def test_w3c_context_and_baggage_pass_every_hop_and_do_not_linger(job):
    seen, following = job.results[0]["w3c"], job.results[0]["next"]
    assert seen["traceparent"].startswith(f"00-{'a' * 32}-") and seen["traceparent"].endswith("-01")
    assert (seen["tracestate"], seen["baggage"]) == ("v=1", "who=me")
    assert list(following) == ["traceparent"] and "a" * 32 not in following["traceparent"]


def test_the_callers_sampling_decision_holds(job):
    seen = job.results[0]["unsampled"]["traceparent"]
    assert seen.startswith(f"00-{'c' * 32}-") and seen.endswith("-00")
    assert not [span for span in job.spans if span.trace_id == "c" * 32]


def test_a_long_path_keeps_its_end_and_the_depth_stays_exact(job):
    last = descendants(job.spans.one("deep"))[-1]
    path = last["torch.rpc.path"]
    assert (last.name, last["torch.rpc.depth"], len(path)) == ("looked", 42, 1024)
    assert path.startswith("…") and path.endswith("#remote_op: rpc_async#look(w2 -> w0)")


def test_the_chain_goes_on_under_the_applications_span(job):
    assert job.spans.one("beyond theirs")["torch.rpc.depth"] == 2


def test_a_malformed_or_oversized_context_is_ignored(job):
    assert job.results[0]["raw"] == ["raw"] * 11
    servers = [span.parent for span in job.spans.named("raw")]
    assert [(span.span_kind, span.parent_id) for span in servers] == [(SERVER, "")] * 11
    assert job.logs[1].count("malformed or oversized") == 1
    assert list(job.results[0]["large baggage"]) == ["traceparent"]


def test_nothing_is_added_to_another_picklers_bytes(job):
    assert below(job.spans, "own pickler") == ">numbered"


def test_a_callee_that_has_stopped_tracing_serves_as_ever(job):
    assert (job.results[0]["tracing off"], below(job.spans, "tracing off")) == ("unseen", ">mark")
    assert (job.results[0]["hooks off"], below(job.spans, "hooks off")) == (-2, ">numbered")
