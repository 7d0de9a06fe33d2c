"""Real loops whose steps only later events show, and the promise that looking at a run changes nothing."""

import logging
import logging.handlers
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from opentelemetry import trace
from torch import nn

import otel_torch
from tests.steps import generated
from tests.support.processes import wait_until
from tests.support.traces import read_directory
from tests.support.training import STEP, Learner, loader, numbers

BATCH = torch.ones(2, 4)

pytestmark = pytest.mark.usefixtures("no_current_span")


@pytest.mark.parametrize("stage", [1, 3])
def test_an_update_for_each_parameter_group_is_one_step(instrumented, stage):
    """ZeRO's first stages leave one group in the optimizer at a time. Its third empties the others."""
    model = nn.Linear(4, 1)
    optimizer = torch.optim.AdamW([{"params": [model.weight]}, {"params": [model.bias]}])
    groups = optimizer.param_groups
    for batch in loader(3):
        model(batch).sum().backward()
        for group, parameter in zip(groups, model.parameters(), strict=True):
            if stage == 1:
                optimizer.param_groups = [group]
            else:
                for other in groups:
                    other["params"] = [parameter] if other is group else []
            optimizer.step()
    spans = instrumented()
    assert spans.trees() == ["step(rank 0(data, forward, backward, optimizer, optimizer))"] * 3
    assert numbers(spans) == [0, 1, 2]


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_gradients_set_by_hand_make_a_step_for_each_update(instrumented, kind):
    weight = torch.ones(2, requires_grad=True)
    optimizer = kind([weight], lr=0.1)
    for _ in range(3):
        weight.grad = torch.ones(2)
        optimizer.step()
    spans = instrumented()
    assert (spans.trees(), numbers(spans)) == (["step(rank 0(optimizer))"] * 3, [0, 1, 2])


def test_saving_a_stateless_optimizer_in_the_middle_of_a_run_is_no_step(instrumented):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    learner = Learner()
    for batch in loader(3):
        learner.learn(batch)
        get_optimizer_state_dict(learner.model, learner.optimizer)
    assert instrumented().trees() == [STEP] * 3


def get_batch():
    return BATCH


@pytest.mark.parametrize("named", [True, False])
def test_each_of_nanogpts_evaluations_is_one_whole_trace(exported, named):
    otel_torch.instrument(spans=[f"{__name__}:get_batch=data"] * named, skip=["gc"])
    learner, batch = Learner(), get_batch()
    for index in range(4):
        if index % 2 == 0:
            learner.evaluate(get_batch() for _ in range(3))
        loss = learner.model(batch).sum()
        batch = get_batch()
        loss.backward()
        learner.optimizer.step()

    spans = exported()
    forwards = [(rank["torch.pass"], rank.tree().count("forward")) for rank in spans.of_kind("rank")]
    assert forwards == [("eval", 3), ("step", 1), ("step", 1)] * 2
    assert len(spans.trees()) == 6


def test_a_long_first_rollout_belongs_to_step_0(instrumented):
    learner, reference, batches = Learner(), Learner(), iter(loader(4))
    for index in range(2):
        batch = next(batches) + next(batches)
        with torch.no_grad():
            learner.model(batch)
            time.sleep(0 if index else 4)  # longer than the spans of a process that only serves would wait
        reference.evaluate([batch])
        learner.learn(batch)
    assert (
        instrumented().trees()
        == ["step(rank 0(data, data, forward, forward, forward, backward, optimizer))"] * 2
    )


def test_a_backward_started_on_the_engine_itself_has_its_span(instrumented):
    learner = Learner()
    for batch in loader(2):
        output = learner.model(batch)
        torch.autograd.Variable._execution_engine.run_backward(
            tensors=(output,),
            grad_tensors=(torch.ones_like(output),),
            keep_graph=False,
            create_graph=False,
            inputs=(),
            allow_unreachable=True,
            accumulate_grad=True,
        )
        learner.optimizer.step()
    assert instrumented().trees() == [STEP] * 2


CRASHING = """
    import sys, threading, torch, otel_torch
    from tests.support.training import Learner, loader

    where, way = sys.argv[1:]

    def fail_in(place):
        if place == where and index == 2:
            raise MemoryError(place)

    def collate(rows):
        global index
        index = next(fetches)
        fail_in("fetch")
        return torch.stack(rows)

    def behind_a_progress_bar(batches):
        try:
            for batch in batches:
                yield batch
        finally:
            pass

    def learn(learner, batch):
        fail_in("before forward")
        learner.backward(batch)
        fail_in("before update")
        learner.optimizer.step()
        fail_in("after update")

    def trainer(learner, batches):
        for batch in batches:
            learn(learner, batch)
            yield None

    def train():
        learner, batches = Learner(), loader(5, collate_fn=collate)
        sources = {"wrapped": behind_a_progress_bar(batches), "generator": trainer(learner, batches)}
        try:
            for batch in sources.pop(way, batches):
                if batch is not None:
                    learn(learner, batch)
                if index == 2:
                    break
        finally:
            with otel_torch.span("clean up"):
                otel_torch.stats()
            if way in ("flush", "summary", "shutdown"):
                getattr(otel_torch, way)()
        fail_in("after the loop")

    fetches = iter(range(5))
    otel_torch.configure(directory="traces", sample_every=100)
    otel_torch.instrument(skip=["gc"])
    if way == "child":
        torch.multiprocessing.start_processes(lambda rank: train(), start_method="fork")
    elif way == "thread":
        threading.Thread(target=train).start()
    else:
        if way == "pytest imported":
            import pytest
        train()
"""


@pytest.mark.parametrize(
    ("where", "way"),
    [
        *((where, "plain") for where in ("fetch", "before forward", "before update", "after update")),
        *(("after update", way) for way in ("wrapped", "generator", "child", "thread", "pytest imported")),
        *(("after update", way) for way in ("flush", "summary", "shutdown")),
    ],
)
def test_an_uncaught_exception_anywhere_in_a_step_fails_that_step(jobs, where, way):
    jobs.run(CRASHING, where, way, expect=0 if way == "thread" else 1)
    steps = read_directory(jobs.directory / "traces").of_kind("step")
    assert [(step["torch.step"], step.error) for step in steps if step.error] == [
        (2, f"MemoryError: {where}")
    ]


@pytest.mark.parametrize("way", ["plain", "wrapped", "generator"])
def test_an_uncaught_exception_after_a_break_fails_no_step(jobs, way):
    jobs.run(CRASHING, "after the loop", way, expect=1)
    spans = read_directory(jobs.directory / "traces")
    assert spans.of_kind("step") and not [span for span in spans if span.error]


def test_training_again_inside_an_except_block_fails_no_step(instrumented):
    learner = Learner()
    try:
        raise MemoryError("the first batch size was too large")
    except MemoryError:
        for batch in loader(2):
            learner.learn(batch)
            otel_torch.summary()
    spans = instrumented()
    assert (spans.trees(), [span for span in spans if span.error]) == ([STEP] * 2, [])


def test_spans_stay_in_their_step_after_a_span_round_the_fetch_has_ended(instrumented):
    learner, batches = Learner(), iter(loader(3))
    with otel_torch.span("train"):
        for _ in range(3):
            with otel_torch.span("load"):
                batch = next(batches)
            learner.backward(batch)
            with otel_torch.span("clip"):
                pass
            learner.optimizer.step()
    spans = instrumented()
    assert [span.attributes.get("torch.step") for span in spans.named("clip")] == [0, 1, 2]


def test_a_server_that_has_an_optimizer_sends_each_request_without_a_flush(instrumented, application):
    learner, (tracer, requests) = Learner(), application
    for _ in range(3):
        with tracer.start_as_current_span("request"):
            learner.model.eval()(BATCH)
    wait_until(lambda: otel_torch.stats()["recorded"] == 3, timeout=30)
    assert {span.trace_id for span in instrumented()} == {span.trace_id for span in requests()}


def test_a_signal_handler_can_shut_us_down_while_a_log_record_is_being_given_its_ids(jobs):
    script = """
        import logging, os, signal, sys, otel_torch
        from tests.support.training import Learner

        def interrupt_the_reader(frame, event, _):
            if frame.f_code.co_name == "feed":
                sys.setprofile(None)
                signal.raise_signal(signal.SIGTERM)

        signal.signal(signal.SIGTERM, lambda *_: os._exit(0 if otel_torch.shutdown(30) else 2))
        otel_torch.configure(directory="traces")
        otel_torch.instrument(skip=["gc"])
        learner = Learner()
        learner.model.register_forward_hook(lambda *_: ask())
        ask = lambda: None
        learner.train(3)
        sys.setprofile(interrupt_the_reader)
        ask = lambda: otel_torch.LogFilter().filter(logging.makeLogRecord({}))
        learner.train(100)
        sys.exit("the reader was never interrupted")
    """
    jobs.run(script)
    assert len(read_directory(jobs.directory / "traces").named("optimizer")) >= 3


def logger():
    log = logging.Logger("application")
    log.addHandler(logging.handlers.BufferingHandler(10_000))
    log.addFilter(otel_torch.LogFilter())
    return log


def test_a_thread_that_runs_a_model_and_logs_takes_no_steps_number(instrumented):
    learner, sampler, log = Learner(), Learner(), logger()
    with ThreadPoolExecutor(1) as pool:
        for batch in loader(3):
            learner.learn(batch)
            pool.submit(lambda: (sampler.model(BATCH), log.info("sampled"))).result()
    assert numbers(instrumented()) == [0, 1, 2]


def test_a_log_record_inside_a_span_has_its_id_and_leaves_it_in_its_evaluation(instrumented):
    learner, log = Learner(), logger()
    learner.train(1)
    for batch in loader(2):
        with otel_torch.span("score"):
            log.info("scoring")
            learner.evaluate([batch])
    spans = instrumented()
    assert spans.trees() == [STEP, "eval(rank 0(data, score(forward), data, score(forward)))"]
    logged = [record.span_id for record in log.handlers[0].buffer]
    assert logged == [span.span_id for span in spans.named("score")]


def traced_run(directory, seed, between):
    otel_torch.configure(directory=directory, run_id=directory.name, print_summary=False)
    otel_torch.instrument(skip=["gc"])
    try:
        generated.run(seed, between)
    finally:
        otel_torch.uninstrument()
        assert otel_torch.shutdown(60)
    spans = read_directory(directory)
    return spans.trees(), numbers(spans)


@pytest.mark.parametrize("seed", range(25))
def test_neither_log_records_nor_how_the_log_is_cut_into_batches_change_a_trace(tmp_path, seed):
    log, dice, counts = logger(), random.Random(seed), []

    def look():
        if dice.random() < 0.3:
            counts.append(otel_torch.stats()["recorded"])  # the pipeline reads the log up to here
        if dice.random() < 0.7:
            log.info("looking")

    assert traced_run(tmp_path / "looked", seed, look) == traced_run(tmp_path / "alone", seed, lambda: None)
    assert counts == sorted(counts)


def test_a_wrong_guess_misplaces_only_the_askers_own_span(instrumented):
    def ask(rows):
        with otel_torch.span("decode"):
            assert trace.get_current_span().get_span_context().is_valid
        return torch.stack(rows)

    learner = Learner()
    learner.train(1)
    learner.evaluate(loader(3, collate_fn=ask))
    learner.train(1)
    spans = instrumented()
    assert [rank["torch.pass"] for rank in spans.of_kind("rank")] == ["step", "eval", "step"]
    assert spans.one("eval").tree().count("forward") == 3
    assert all(span.parent for span in spans if span.parent_id)


def test_recorded_never_falls_whatever_is_left_out(exported, tmp_path):
    otel_torch.configure(directory=tmp_path / "traces", sample_every=3, print_summary=False)
    otel_torch.instrument(skip=["gc"])
    learner, counts = Learner(), []
    for batch in loader(7):
        learner.evaluate([batch] * 40)
        counts.append(otel_torch.stats()["recorded"])
        learner.learn(batch)
        counts.append(otel_torch.stats()["recorded"])
    assert counts == sorted(counts)
    assert counts[-1] <= len(exported()) == otel_torch.stats()["recorded"]
