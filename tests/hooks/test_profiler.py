import json
from collections import Counter

import pytest
import torch
from torch.profiler import ProfilerActivity, profile, schedule

import otel_torch

pytestmark = pytest.mark.filterwarnings("ignore:.*[Pp]rofiler")

PHASES = ("data", "forward", "backward", "optimizer")
STEP = "step(rank 0(data, forward, penalty, backward, optimizer))"


def recording(**options):
    return profile(activities=[ProfilerActivity.CPU], **options)


@otel_torch.traced
def penalty():
    return torch.ones(2).norm()


def test_our_spans_are_in_its_timeline_and_ours_is_unchanged(instrumented, train, tmp_path):
    train(1, penalty)
    with recording() as profiler:
        train(2, penalty)
    train(1, penalty)

    profiler.export_chrome_trace(str(tmp_path / "timeline.json"))
    names = Counter(
        event.get("name") for event in json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    )
    # The third fetch is the one that finds the loader empty.
    assert [names[name] for name in (*PHASES, "penalty")] == [3, 2, 2, 2, 2]
    assert {event.cpu_parent.name for event in profiler.events() if event.name == "aten::linear"} == {
        "forward"
    }
    assert instrumented().trees() == [STEP] * 4


def test_it_records_the_same_operators(instrumented, train):
    def operators():
        with recording() as profiler:
            train(2)
        return Counter(event.name for event in profiler.events() if event.name not in PHASES)

    train(1)
    traced = operators()
    otel_torch.uninstrument()
    assert traced == operators()


def test_spans_may_enclose_the_end_of_a_recording(instrumented, train):
    cycles = []

    def count(profiler):
        cycles.append(Counter(event.name for event in profiler.events())["backward"])

    every_step = schedule(wait=0, warmup=0, active=1, repeat=4)
    with recording(schedule=every_step, on_trace_ready=count) as profiler, otel_torch.span("epoch"):
        train(5, otel_torch.traced("penalty")(profiler.step))
    assert cycles == [0, 1, 1, 1]
    assert sorted(instrumented().trees()) == ["epoch", *[STEP] * 5]


def test_hooks_may_come_and_go_during_a_recording(exported):
    with recording() as profiler:
        otel_torch.instrument()
        with otel_torch.span("seen"):
            otel_torch.uninstrument()
        with otel_torch.span("unseen"):
            pass
    assert {"seen", "unseen"} & {event.name for event in profiler.events()} == {"seen"}
