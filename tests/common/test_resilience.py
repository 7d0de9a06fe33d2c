"""Interrupts, signals, pickles and processes that go on for ever."""

import _thread
import asyncio
import functools
import gc
import sys
import threading

import pytest
import torch

import otel_torch
from tests.support.processes import wait_until
from tests.support.traces import read_directory
from tests.support.training import STEP, Learner, loader, numbers


def alive(class_name):
    return sum(type(thing).__name__ == class_name for thing in gc.get_objects())


def test_a_kept_span_object_can_be_used_again_and_inside_itself(exported):
    kept = otel_torch.span("kept", {"given": 1})
    with kept as outer:
        outer.set_attribute("outer", True)
        with kept:
            pass
    with kept:
        pass
    spans = exported()
    assert spans.trees() == ["kept(kept)", "kept"]
    assert [(span["given"], "outer" in span.attributes) for span in spans] == [
        (1, True),
        (1, False),
        (1, False),
    ]


def at_each_call_of_ours(learner, interruption):
    """Takes steps, running `interruption` in the first call of ours, then in the second, and so on."""
    for position in range(10_000):
        calls = iter(range(position, -1, -1))

        def watch(frame, event, _, calls=calls):
            if event == "call" and "/otel_torch/" in frame.f_code.co_filename and next(calls, None) == 0:
                interruption()

        batches = iter(loader(2))
        sys.setprofile(watch)
        try:
            learner.learn(next(batches))
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        if next(calls, None) is not None:
            return position
        yield


def test_ctrl_c_anywhere_leaves_tracing_working(instrumented):
    def interrupt():
        raise KeyboardInterrupt

    learner, rounds = Learner(), 0
    learner.train(1)
    for rounds, _ in enumerate(at_each_call_of_ours(learner, interrupt), 1):
        learner.train(1)
        before = otel_torch.summary().as_dict()["step/calls"]
        learner.train(1)
        assert otel_torch.summary().as_dict()["step/calls"] == before + 1, rounds
    assert rounds > 30
    assert instrumented().trees()[-1] == STEP


class MarkingLearner(Learner):
    def learn(self, batch):
        with otel_torch.step():
            super().learn(batch)


@pytest.mark.parametrize(
    ("tracing", "kind"),
    [("instrumented", Learner), ("instrumented", MarkingLearner), ("exported", MarkingLearner)],
)
def test_a_signal_handler_can_flush_anywhere(request, no_current_span, tracing, kind):
    exported = request.getfixturevalue(tracing)
    learner, flushed = kind(), []
    learner.train(1)
    steps = len(list(at_each_call_of_ours(learner, lambda: flushed.append(otel_torch.flush(30))))) + 2
    assert flushed == [True] * (steps - 2)
    assert numbers(exported()) == list(range(steps))


def test_summary_between_two_updates_does_not_split_the_step(instrumented):
    generator, critic = Learner(), Learner()
    for index, batch in enumerate(loader(3)):
        critic.learn(batch)
        if index:
            otel_torch.summary()
        generator.learn(batch)
    assert len(instrumented().of_kind("step")) == 3


@pytest.mark.parametrize("break_after_fetch", [False, True])
def test_leaving_the_loader_ends_the_last_step(instrumented, application, break_after_fetch):
    tracer, theirs = application
    learner = Learner()
    for index, batch in enumerate(loader(5)):
        if index == 2:
            break
        learner.learn(batch)
        if index == 1 and not break_after_fetch:
            break
    with tracer.start_as_current_span("request"):
        learner.evaluate([batch])

    spans = instrumented()
    assert spans.trees() == [STEP, STEP, *["data"] * break_after_fetch, "forward"]
    assert (theirs().one("request").parent_id, spans[-1].parent_id) == ("", theirs().one("request").span_id)


def test_a_server_that_calls_backward_keeps_nothing_for_each_request(instrumented):
    learner = Learner()
    learner.train(1)
    for index in range(300):
        with otel_torch.span("explain"):
            learner.backward(torch.ones(2, 4))
        if index % 100 == 98:
            assert otel_torch.flush(60)
    assert alive("LoopEvent") < 20


def test_a_callback_that_schedules_itself_keeps_no_chain(exported):
    async def main():
        done, count = asyncio.Event(), iter(range(12_000))

        @otel_torch.traced("tick")
        def tick():
            if next(count, None) is None:
                with pytest.raises(KeyError), otel_torch.span("last"):
                    raise KeyError
                assert otel_torch.flush(60)
                done.set()
            else:
                asyncio.get_running_loop().call_soon(tick)

        tick()
        await done.wait()

    asyncio.run(main())
    spans = exported()
    assert spans.one("last").parent is not None
    assert len(spans) + otel_torch.stats()["left_out"]["span_limit"] == 12_002


def test_threads_that_python_did_not_start_leave_nothing(instrumented):
    learner, done = Learner(), threading.Semaphore(0)
    before = alive("Loop")
    for _ in range(30):
        _thread.start_new_thread(lambda: (learner.evaluate([torch.ones(4)]), done.release()), ())
        done.acquire()
    assert len(instrumented().named("forward")) == 30
    wait_until(lambda: gc.collect() >= 0 and alive("Loop") <= before + 1, timeout=30)


def test_pickling_by_value_needs_nothing_of_ours(jobs):
    script = """
        import cloudpickle, torch, otel_torch
        otel_torch.instrument(spans=["__main__:get_batch=data"])

        class Mine(torch.optim.Optimizer):
            def step(self):
                return "stepped"

        def get_batch():
            return "batch"

        @otel_torch.traced
        def decorated():
            return "decorated"

        pickled = cloudpickle.dumps(Mine([torch.ones(1)], {}))
        assert b"otel_torch" not in pickled
        copies = [cloudpickle.loads(cloudpickle.dumps(function)) for function in (get_batch, decorated)]
        print(cloudpickle.loads(pickled).step(), *(copy() for copy in copies))
    """
    assert jobs.run(script).stdout == "stepped batch decorated\n"
    assert read_directory(jobs.directory / "traces").named("decorated")


@functools.lru_cache
def load():
    return 1


augment = torch.nn.Identity()


def test_naming_what_is_not_a_plain_function_breaks_nothing(exported, caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, "mine", sys.modules[__name__])
    otel_torch.instrument(spans=["mine:load", "mine:augment"])
    load.cache_clear()
    assert (load(), augment.training) == (1, True)
    assert exported().trees() == ["load"]
    assert caplog.messages == ["otel-torch: mine:augment is not a function, so it has no spans"]
