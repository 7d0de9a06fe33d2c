import logging
import re

import pytest
import torch
from torch import nn

import otel_torch
from tests.hooks.training import Transformer, instrument, loader, train
from tests.support.processes import wait_until
from tests.support.traces import read_directory

STEP = "step(rank 0(data, forward, backward, optimizer))"


def on_meta(blocks=2):
    with torch.device("meta"):
        return Transformer(blocks)


def timings(log):
    return [
        re.sub(r"\d+\.\d{3} s", "T", line) for line in re.findall(r"rank \d+: \w+ (?:took|failed) .*", log)
    ]


def test_both_ways_off_the_meta_device(exported, caplog):
    weights = Transformer().state_dict()
    instrument()
    caplog.set_level(logging.INFO, "otel_torch")
    on_meta().to_empty(device="cpu")
    model = on_meta()
    model.load_state_dict(weights, assign=True)
    # None of these materialises anything.
    model.load_state_dict(weights, assign=True)
    Transformer().to_empty(device="cpu")
    on_meta().to_empty(device="meta")
    train(model, loader(1))

    spans = exported()
    assert spans.trees() == ["setup(materialize, materialize)", STEP]
    root = spans.one("setup")
    assert root.end == root.children[-1].end
    assert {span.kind for span in [root, *root.children]} == {"setup"}
    assert root.children[0]["torch.module.class"] == "Transformer"
    assert timings(caplog.text) == ["rank 0: materialize took T in 2 calls"]


def test_set_up_after_training_is_another_trace_and_links_to_its_caller(exported):
    instrument()
    train(on_meta().to_empty(device="cpu"), loader(1))
    with otel_torch.span("next trial"):
        on_meta().to_empty(device="cpu")
    otel_torch.shutdown()

    spans = exported()
    assert spans.trees() == ["setup(materialize)", STEP, "next trial", "setup(materialize)"]
    caller = spans.one("next trial")
    assert spans.named("materialize")[1].links == [(caller.trace_id, caller.span_id)]


def test_a_very_long_series_is_added_up(exported):
    instrument()
    for _ in range(600):
        nn.Linear(1, 1, device="meta").to_empty(device="cpu")
    otel_torch.shutdown()
    root = exported().one("setup")
    assert (len(root.children), root["torch.left_out.spans"]) == (512, 88)


def test_waiting_between_parts_is_no_stall(exported, tmp_path):
    otel_torch.configure(directory=tmp_path / "traces", run_id=tmp_path.name, stall_timeout=0.001)
    model = nn.Linear(1, 1, device="meta")
    instrument()
    model.to_empty(device="cpu")
    # A span leaves an open trace only after many looks for a stall.
    wait_until(lambda: read_directory(tmp_path / "traces").named("materialize"))
    assert not [span for span in exported().named("stall") if not span.parent or span.parent.name == "setup"]


def test_a_failure_is_marked_and_raised(exported, caplog):
    instrument()
    caplog.set_level(logging.INFO, "otel_torch")
    with pytest.raises(ValueError, match="RANK"):
        torch.distributed.init_process_group("gloo")
    assert "RANK" in exported().one("init_process_group").error
    assert timings(caplog.text) == ["rank 0: init_process_group failed after T"]


def test_ddp(traced_job):
    script = """
        import torch, otel_torch
        from torch.distributed import destroy_process_group, init_process_group
        from torch.nn.parallel import DistributedDataParallel
        from tests.hooks.training import Transformer, instrument, loader, train

        otel_torch.configure(log_level="INFO")
        instrument()
        init_process_group("gloo")
        model = DistributedDataParallel(Transformer())
        torch.save(1, "start.pt")
        train(model, loader(2))
        destroy_process_group()
    """
    ranks, spans = traced_job(script, ranks=2)
    assert len({span.resource["torch.run.id"] for span in spans}) == 1
    for rank, process in enumerate(ranks):
        (root,) = [span for span in spans.named("setup") if span["torch.rank"] == rank]
        parts = [span.name for span in root.children]
        assert parts == ["init_process_group", "DistributedDataParallel", "torch.save", "describe"]
        assert {span.kind for span in root.children[1].children} <= {"collective"}
        assert not any("torch.step" in span.attributes for span in [root, *root.children])
        assert timings(process.stderr) == [
            f"rank {rank}: init_process_group took T",
            f"rank {rank}: DistributedDataParallel took T",
        ]
        described = root.children[-1]
        assert described["torch.model.wrapper"] == "DistributedDataParallel"
        assert described["torch.model.device_mesh"] == "cpu (replicate=2)"
        assert process.stderr.count(f"rank {rank}: wrapper: DistributedDataParallel") == 1


def test_the_hooks_wait_for_the_application_to_import(traced_job):
    script = """
        import sys, otel_torch
        assert "torch" not in sys.modules
        import torch
        from tests.hooks.training import instrument

        instrument(depth=1)
        heavy = {"torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint"}
        assert not heavy & set(sys.modules)

        from torch.distributed.checkpoint import save
        from torch.distributed.fsdp import fully_shard

        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        fully_shard(torch.nn.Linear(1, 1))
        save({"step": 1}, checkpoint_id="start")
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
        torch.distributed.destroy_process_group()
    """
    _, spans = traced_job(script, fresh=True)
    parts = [span.name for span in spans.one("setup").children]
    assert parts == ["init_process_group", "fully_shard", "dcp.save", "compile"]
