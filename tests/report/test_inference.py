import pytest

from tests.report.by_hand import Trace


def test_requests_have_percentiles_and_tokens_a_second(report, tmp_path):
    trace = Trace()
    for n in range(100):
        values = {"gen_ai.usage.input_tokens": 7, "gen_ai.usage.output_tokens": 10}
        values["gen_ai.response.time_to_first_chunk"] = 0.0005
        # Two at a time, with idle time between them.
        start = n // 2 * 1000
        trace.add("generation", "generate", start, start + n + 1, values, trace=n + 1)
    trace.add("generation", "generate", 0, 0.1, error="ValueError", trace=500)
    trace.write(tmp_path)
    found = report(tmp_path)
    assert found["inference"] == {
        "requests": 101,
        "failed": 1,
        "requests_per_s": pytest.approx(101 / 49.1),
        "latency_ms": {"p50": 50, "p90": 90, "p99": 99},
        "time_to_first_token_ms": {"p50": 0.5, "p90": 0.5, "p99": 0.5},
        "input_tokens": 700,
        "output_tokens": 1000,
        "tokens_per_s": pytest.approx(1000 / 2.55),
    }
    assert "101 requests (1 failed), typically 50.0 ms each (99.0 ms at p99)" in found["verdict"]


def test_without_generate_a_models_calls_are_the_requests(report, tmp_path):
    trace = Trace()
    trace.add("phase", "forward", 0, 4, {"torch.sample_every": 10})
    trace.add("phase", "forward", 10, 100, {"torch.calls": 9, "torch.busy_ns": 18_000_000})
    trace.write(tmp_path)
    found = report(tmp_path)["inference"]
    assert (found["requests"], found["latency_ms"]) == (10, {"p50": 2, "p90": 2, "p99": 4})
    assert found["tokens_per_s"] is found["requests_per_s"] is None


def test_a_decoding_loop_of_ones_own_is_one_request_if_it_is_named_generate(report, tmp_path):
    trace = Trace()
    trace.add("user", "generate", 0, 30)
    for token in range(3):
        trace.add("phase", "forward", 10 * token, 10 * token + 9)
    trace.write(tmp_path)
    found = report(tmp_path)["inference"]
    assert (found["requests"], found["latency_ms"]["p50"]) == (1, 30)


def test_a_run_that_began_to_train_is_no_inference(report, tmp_path):
    trace = Trace()
    trace.add("phase", "forward", 0, 4)
    trace.add("phase", "backward", 4, 8)
    trace.write(tmp_path)
    assert report(tmp_path)["inference"] is None
