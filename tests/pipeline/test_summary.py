import re
import time

import pytest
import torch

import otel_torch
from tests.support.training import Learner


def test_figures_agree_with_the_spans(instrumented):
    Learner().train(20)
    spans, table = instrumented(), otel_torch.summary().as_dict()

    for name in ("data", "forward", "backward", "optimizer"):
        times = sorted(span.ms for span in spans.named(name))
        assert table[f"{name}/calls"] == 20
        assert table[f"{name}/total_ms"] == table[f"{name}/self_ms"] == pytest.approx(sum(times))
        assert table[f"{name}/p50_ms"] == pytest.approx(times[9], rel=0.011)
        assert table[f"{name}/p99_ms"] == pytest.approx(times[19], rel=0.011)
    in_phases = sum(span.ms for span in spans.of_kind("phase"))
    assert table["no_span/total_ms"] == pytest.approx(table["step/total_ms"] - in_phases)
    assert table["step/share"] == pytest.approx(1)
    assert table["forward/Sequential/calls"] == 20
    assert all(type(value) in (int, float) for value in table.values())


def test_unseen_phase_is_not_zero_and_names_stay_text(exported):
    with otel_torch.step(), otel_torch.span("<b>\x1b[2J"):
        pass
    summary = otel_torch.summary()
    assert re.search(r"^backward +not seen$", str(summary), re.MULTILINE)
    assert "backward/calls" not in summary.as_dict()
    assert "<b>\\x1b[2J" in str(summary)
    assert "&lt;b&gt;" in summary._repr_html_()


def test_table_stays_small_whatever_the_names(exported):
    for index in range(2000):
        with otel_torch.span(f"item {index}"):
            pass
    exported()
    rows = otel_torch.summary().rows
    assert len(rows) <= 501
    assert sum(row.calls for row in rows) == 2000
    assert len(str(otel_torch.summary()).splitlines()) < 50


def test_shares_are_of_training_time(instrumented):
    learner = Learner()
    with otel_torch.span("download"):
        time.sleep(0.3)
    with otel_torch.span("whole"):
        time.sleep(0.1)
        for number in range(3):
            with otel_torch.step():
                learner.learn(torch.ones(2, 4))
            with otel_torch.span("log"):
                time.sleep(0.01 if number < 2 else 0.1)
    spans, table = instrumented(), otel_torch.summary().as_dict()
    steps = spans.of_kind("step")
    training_ms = (steps[-1].end - steps[0].start) / 1e6
    assert table["step/share"] == pytest.approx(table["step/total_ms"] / training_ms, rel=0.01)
    assert table["log/share"] == pytest.approx(
        sum(s.ms for s in spans.named("log")[:2]) / training_ms, rel=0.01
    )
    assert (table["download/share"], table["whole/share"]) == (0, pytest.approx(1))
