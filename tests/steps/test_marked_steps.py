"""Steps that the user marks with `step()`, and what may come between two of them."""

import threading

import pytest
import torch

import otel_torch
from tests.support.traces import read_directory
from tests.support.training import STEP, Learner, loader, numbers

EMPTY = "step(rank 0)"

pytestmark = pytest.mark.usefixtures("no_current_span")


def take_steps(count):
    for _ in range(count):
        with otel_torch.step():
            pass


def test_step_by_hand_adopts_its_batch_and_ends_detection(instrumented):
    learner = Learner()
    for batch in loader(2):
        with otel_torch.step(7) as span:
            span.set_attribute("tokens", 8)
            learner.learn(batch)
            learner.learn(batch)
    learner.learn(torch.ones(2, 4))
    with otel_torch.step(), otel_torch.step():
        pass

    spans = instrumented()
    twice = "step(rank 0(data, forward, backward, optimizer, forward, backward, optimizer))"
    assert spans.trees() == [twice, twice, "forward", "backward", "optimizer", "step(rank 0)"]
    assert numbers(spans) == [7, 7, 8]
    assert len({span.trace_id for span in spans.of_kind("step")}) == 3
    assert spans.of_kind("rank")[0]["tokens"] == 8
    assert spans.of_kind("rank")[0].start == spans.named("data")[0].start


def test_only_the_steps_under_a_callers_span_link_to_it(exported, application):
    tracer, theirs = application
    take_steps(2)
    with tracer.start_as_current_span("epoch"):
        take_steps(2)
    take_steps(2)

    spans, epoch = exported(), theirs().one("epoch")
    assert spans.trees() == [EMPTY] * 6
    link = [(epoch.trace_id, epoch.span_id)]
    assert [span.links for span in spans.of_kind("step")] == [[], [], link, link, [], []]


def test_an_evaluation_and_a_fetch_after_plain_steps_find_their_places(instrumented):
    learner = Learner()
    take_steps(2)
    learner.evaluate(loader(2))
    take_steps(2)
    for batch in loader(1):
        with otel_torch.step():
            learner.learn(batch)
    take_steps(2)

    spans = instrumented()
    evaluation = "eval(rank 0(data, forward, data, forward))"
    assert spans.trees() == [EMPTY, EMPTY, evaluation, EMPTY, EMPTY, STEP, EMPTY, EMPTY]
    assert numbers(spans) == list(range(7))


def test_numbers_count_on_from_any_that_is_given(exported):
    take_steps(2)
    with otel_torch.step(10):
        pass
    take_steps(1)
    otel_torch.set_step(20)
    take_steps(1)
    with otel_torch.step():
        otel_torch.set_step(30)
    take_steps(1)
    assert numbers(exported()) == [0, 1, 10, 11, 20, 30, 31]


def test_threads_share_one_count(exported):
    threads = [threading.Thread(target=take_steps, args=(200,)) for _ in range(2)]
    take_steps(2)
    for thread in threads:
        thread.start()
    take_steps(200)
    for thread in threads:
        thread.join()

    spans = exported()
    assert sorted(numbers(spans)) == list(range(602))
    assert len({span.trace_id for span in spans}) == 602


def test_a_shutdown_inside_a_step_ends_it_once_and_the_next_run_starts_afresh(exported, tmp_path):
    take_steps(2)
    with otel_torch.step():
        assert otel_torch.shutdown(60)
    otel_torch.configure(directory=tmp_path / "second", print_summary=False)
    take_steps(2)

    assert exported().trees() == [EMPTY] * 3
    assert numbers(read_directory(tmp_path / "second")) == [0, 1]
