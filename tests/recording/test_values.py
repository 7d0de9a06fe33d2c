"""`record()`, and which step gets each number."""

import gc
import math
import threading
import weakref

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import otel_torch
from tests import simcuda
from tests.support.device_jobs import DeviceJobs
from tests.support.training import Learner, loader


def values(spans, name):
    return [span.attributes.get(name) for span in spans.of_kind("rank")]


def test_totals_add_up_and_other_names_keep_their_last_value(instrumented):
    learner = Learner()
    for index, batch in enumerate(loader(6)):
        otel_torch.record({"tokens": 10 + index, "samples": torch.tensor(2), "flops": 2**62, "index": index})
        learner.backward(batch)
        if index % 2:
            learner.optimizer.step()
            otel_torch.record({"loss": index / 2})
    spans = instrumented()
    assert values(spans, "torch.tokens") == [21, 25, 29]
    assert values(spans, "torch.samples") == [4, 4, 4]
    assert values(spans, "torch.flops") == [2.0**63] * 3
    assert values(spans, "torch.recorded.index") == [1, 3, 5]
    assert values(spans, "torch.loss") == [0.5, 1.5, 2.5]


def test_a_loop_with_no_loader_may_record_at_its_top_and_at_its_bottom(instrumented):
    learner = Learner()
    for index in range(4):
        otel_torch.record({"tokens": index})
        learner.learn(torch.ones(4))
        otel_torch.record({"samples": index})
    spans = instrumented()
    assert values(spans, "torch.tokens") == values(spans, "torch.samples") == [0, 1, 2, 3]


def test_marked_steps_and_other_threads(exported):
    for index in range(3):
        with otel_torch.step():
            otel_torch.record({"tokens": index})
            thread = threading.Thread(target=otel_torch.record, args=[{"tokens": 10}])
            thread.start()
            thread.join()
    assert values(exported(), "torch.tokens") == [10, 11, 12]


def test_a_number_after_an_evaluation_goes_on_it(instrumented):
    learner = Learner()
    learner.train(2)
    learner.evaluate(loader(2))
    otel_torch.record({"accuracy": 0.5})
    learner.train(1)
    assert values(instrumented(), "torch.recorded.accuracy") == [None, None, 0.5, None]


def test_a_flush_in_the_middle_of_a_step_loses_nothing(instrumented):
    learner = Learner()
    for batch in loader(3):
        otel_torch.record({"tokens": 1})
        learner.backward(batch)
        otel_torch.flush()
        otel_torch.record({"tokens": 1})
        learner.optimizer.step()
    assert values(instrumented(), "torch.tokens") == [2, 2, 2]


def test_kinds_of_number(exported):
    dtypes = "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8".split()
    given = {name: torch.tensor([[3]], dtype=getattr(torch, name)) for name in dtypes}
    given |= {"view": torch.arange(5.0)[3], "scalar": np.float32(3), "array": np.array([3]), "int": 3}
    with otel_torch.step():
        otel_torch.record({**given, "nan": torch.tensor(math.nan)})
    rank = exported().one("rank 0")
    assert {name: rank[f"torch.recorded.{name}"] for name in given} == dict.fromkeys(given, 3)
    assert rank["torch.recorded.nan"] == "NaN"


def test_what_is_no_number_is_left_out_with_a_warning(exported, caplog):
    with FakeTensorMode():
        fake = torch.ones(())
    bad = {"text": "3", "many": torch.ones(2), "fake": fake, "meta": torch.ones((), device="meta")}
    bad |= {"sparse": torch.ones(1).to_sparse(), "complex": torch.tensor(1j), "huge": 10**400}
    with otel_torch.step():
        otel_torch.record({**bad, 7: 1, "none": None, "good": 1})
        torch.func.grad(lambda x: (otel_torch.record({"wrapped": x}), x)[1])(torch.ones(()))
    assert [key for key in exported().one("rank 0").attributes if "recorded" in key] == [
        "torch.recorded.good"
    ]
    assert all(f"leaves out {name!r}" in caplog.text for name in bad)
    with pytest.raises(TypeError, match="mapping of names to numbers, not float"):
        otel_torch.record(0.5)


def test_no_tensor_is_kept_and_no_graph_is_broken(exported):
    @torch.compile(backend="eager", fullgraph=True)
    def compiled(x):
        otel_torch.record({"inside": x.sum()})
        return x.sum()

    gc.collect()
    with otel_torch.step():
        compiled(torch.ones(2))
        loss = torch.ones(2, requires_grad=True).sum()
        otel_torch.record({"loss": loss})
        reference = weakref.ref(loss)
        del loss
        assert reference() is None


@pytest.mark.simulator
def test_device_tensors_are_read_without_waiting_or_spoiling_a_capture(jobs):
    script = """
        import torch, torch.distributed as dist, otel_torch
        from torch.distributed.tensor import DTensor, Partial, Replicate, init_device_mesh
        from tests.simcuda import controls

        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        mesh = init_device_mesh("cuda", (1,))
        otel_torch.configure()
        loss, tokens = torch.tensor(1.5, dtype=torch.bfloat16).cuda(), torch.tensor(2**40 + 1).to("cuda:1")
        whole, share = (DTensor.from_local(loss, mesh, [how]) for how in (Replicate(), Partial()))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            otel_torch.record({"captured": loss.add(1)})
        controls.kernel(60 * 10**9)
        before = controls.state.host_syncs, torch.cuda.memory_stats()["allocation.all.allocated"]
        for _ in range(2):
            with otel_torch.step():
                graph.replay()
                otel_torch.record({"loss": loss, "tokens": tokens, "whole": whole, "share": share})
        assert (controls.state.host_syncs, torch.cuda.memory_stats()["allocation.all.allocated"]) == before
        assert torch.cuda.current_device() == 0
        controls.drain()
    """
    spans = DeviceJobs(jobs, simcuda.preload())(script).spans
    assert values(spans, "torch.loss") == values(spans, "torch.recorded.whole") == [1.5, 1.5]
    assert values(spans, "torch.tokens") == [2**40 + 1] * 2
    assert values(spans, "torch.recorded.share") == values(spans, "torch.recorded.captured") == [None, None]
