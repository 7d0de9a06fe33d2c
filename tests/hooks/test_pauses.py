import gc
import threading
import time

import pytest
import torch
from torch import nn

import otel_torch
from otel_torch import _runtime
from tests.hooks.training import instrument, loader, train

STEP = "data, forward, backward, optimizer"


class SlowGarbage:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        time.sleep(0.02)


def collect_slowly():
    SlowGarbage()
    gc.collect(0)


def collect_on_another_thread():
    thread = threading.Thread(target=collect_slowly)
    thread.start()
    thread.join()


@pytest.fixture
def collections(exported):
    """Gives the spans of the collections that the test asked for."""
    otel_torch.instrument()
    gc.collect(0)
    gc.disable()
    yield lambda: exported().named("gc")
    gc.enable()


@pytest.mark.parametrize("collect", [collect_slowly, collect_on_another_thread])
def test_a_slow_collection_on_any_thread_is_in_the_phase_that_it_held_up(collections, collect):
    model = nn.Linear(4, 2)
    model.register_forward_hook(lambda *_: collect())
    train(model, loader(2))

    spans = collections()
    assert [(span.parent.name, span["torch.step"]) for span in spans] == [("forward", 0), ("forward", 1)]
    assert (spans[0]["torch.pause.cause"], spans[0]["torch.pause.detail"]) == ("gc", "generation 0")
    assert spans[0].ms >= 20


def test_a_collection_between_phases_or_epochs_is_in_the_step(collections):
    def batches():
        for batch in loader(1):
            yield batch
            collect_on_another_thread()
        collect_slowly()
        yield from loader(1)

    train(nn.Linear(4, 2), batches())
    assert [span.parent.tree() for span in collections()] == [f"rank 0({STEP}, gc)", f"rank 0(gc, {STEP})"]


def test_quick_collections_and_those_outside_every_span_are_left_out(collections):
    collect_slowly()
    with otel_torch.span("work"):
        for _ in range(200):
            gc.collect(0)
    # A busy machine may suspend us in a few of them.
    assert len(collections()) < 10
    assert all(span.parent for span in collections())


def test_a_collection_needs_no_lock(collections):
    with otel_torch.step(), _runtime._run.reader.locked():
        collect_on_another_thread()
    assert len(collections()) == 1


def test_the_collector_is_left_as_it_was(exported):
    before = list(gc.callbacks)
    otel_torch.instrument()
    otel_torch.uninstrument()
    assert gc.callbacks == before


def test_compiling_and_recompiling_with_the_reason(exported):
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * 2

    instrument()
    torch.compiler.reset()
    model = torch.compile(Scaled(4, 2), backend="aot_eager", dynamic=False, fullgraph=True)
    train(model, [torch.ones(3, 4), torch.ones(3, 4), torch.ones(5, 4)])

    pauses = [span for span in exported().of_kind("pause") if span.parent.name == "forward"]
    assert [(span.name, span["torch.step"]) for span in pauses] == [("compile", 0), ("recompile", 2)]
    assert {span["torch.pause.cause"] for span in pauses} == {"compile"}
    where = f"forward at test_pauses.py:{Scaled.forward.__code__.co_firstlineno}"
    assert pauses[0]["torch.pause.detail"] == where
    reason = "tensor 'x' size mismatch at index 0. expected 3, actual 5"
    assert pauses[1]["torch.pause.detail"] == f"{where}: {reason}"
    late = exported().named("backward")[0].children
    assert [span["torch.pause.detail"] for span in late] == ["the backward graph"]


def test_a_frame_that_dynamo_gives_up_is_no_error(exported):
    def breaks_in_a_loop(x):
        for _ in range(2):
            x = x + 1
            torch._dynamo.graph_break()
        return x

    instrument()
    torch.compile(breaks_in_a_loop, backend="eager")(torch.ones(1))
    spans = exported().named("compile")
    assert spans
    assert not any(span.error for span in spans)


def test_a_loaders_iterator_can_be_made_with_a_keyword(traced_job):
    script = """
        from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter
        from tests.hooks.training import instrument, loader

        instrument()
        assert len(list(_MultiProcessingDataLoaderIter(loader=loader(2, num_workers=1)))) == 2
    """
    _, spans = traced_job(script)
    assert spans.named("loader_start")


def test_a_loader_starting_its_workers(traced_job):
    script = """
        import torch
        from tests.hooks.training import instrument, loader, train

        def epochs():
            fresh, persistent = loader(1, num_workers=2), loader(1, num_workers=1, persistent_workers=True)
            for batches in (fresh, fresh, persistent, persistent):
                yield from batches

        def run():
            torch.manual_seed(0)
            return train(torch.nn.Linear(4, 2), epochs()), torch.rand(1).item()

        plain = run()
        instrument()
        assert run() == plain
    """
    _, spans = traced_job(script)
    assert spans.trees() == [
        "loader_start",
        f"step(rank 0({STEP}))",
        *[f"step(rank 0(loader_start, {STEP}))"] * 3,
    ]
    details = [span["torch.pause.detail"] for span in spans.named("loader_start")]
    assert details == ["2 workers", "2 workers", "1 worker", "1 persistent worker"]
