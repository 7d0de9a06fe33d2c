"""Whole training loops. The simulator computes nothing, so only a real GPU is held to particular values."""

import pytest

from tests.clocks.truth import assert_duration

SET_UP = """
    import json, os, sys, torch, otel_torch
    from torch import nn
    from tests.gpu import device

    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"

    def make_model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, 64)).cuda()

    def train(model, optimizer, steps):
        losses = []
        for _ in range(steps):
            optimizer.zero_grad()
            loss = (model(x) - x).square().mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        return losses

    def as_text(losses):
        return [loss.item().hex() for loss in losses]

    torch.manual_seed(1)
    x = torch.randn(32, 64).cuda()
"""


def assert_steps_on_the_device(spans, count):
    steps = [span for span in spans.named("rank 0") if span["torch.pass"] == "step"]
    assert len(steps) == count
    for step in steps:
        phases = [span for span in step.children if span.kind == "phase"]
        assert [span.name for span in phases] == ["forward", "backward", "optimizer"]
        assert {span["torch.clock"] for span in (step, *phases)} == {"cuda"}
        assert all(step.start <= span.start <= span.end <= step.end for span in phases)


def test_losses_are_the_same_with_and_without_tracing(on_device):
    script = """
    torch.use_deterministic_algorithms(True)
    if sys.argv[1] == "traced":
        otel_torch.instrument(depth=1)
    model = make_model()
    losses = as_text(train(model, torch.optim.AdamW(model.parameters(), 1e-2), 30))
    print(json.dumps([losses, torch.cuda.get_rng_state().tolist(), torch.cuda.max_memory_allocated()]))
    """
    plain, traced = (on_device(SET_UP + script, arm) for arm in ("plain", "traced"))
    assert traced.result == plain.result
    assert_steps_on_the_device(traced.spans, 30)
    if on_device.is_real:
        losses = [float.fromhex(loss) for loss in traced.result[0]]
        assert losses[-1] < losses[0] / 2


def test_tracing_never_synchronises(on_device):
    script = """
    model, scaler, timer = make_model(), torch.amp.GradScaler(), otel_torch.Timer()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step():
        optimizer.zero_grad()
        timer.start("forward")
        with otel_torch.span("block", {"input": x[0, 0]}, memory=True), torch.autocast("cuda"):
            loss = model(x).square().mean()
        timer.stop("forward")
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    step()  # loading a kernel for the first time can wait for the device
    otel_torch.instrument(depth=1)
    step()
    device.run_ahead()
    held_back = device.event()
    torch.cuda.set_sync_debug_mode("error")
    for _ in range(3):
        step()
    otel_torch.flush(0.1)
    otel_torch.stats()
    # torch's debug mode does not see the calls that we make past torch.
    assert not held_back.query(), "the host waited for the device"
    torch.cuda.set_sync_debug_mode("default")
    device.catch_up()
    assert otel_torch.flush(60) and not otel_torch.stats()["faults"]
    """
    spans = on_device(SET_UP + script).spans
    assert [span["torch.clock"] for span in spans.named("optimizer")] == ["cuda"] * 4


@pytest.mark.parametrize("fused", [False, True])
def test_an_update_that_the_scaler_skips_is_a_step_and_says_so(on_device, fused):
    script = """
    model, scaler, updated = make_model(), torch.amp.GradScaler(init_scale=4.0), []
    optimizer = torch.optim.AdamW(model.parameters(), fused=sys.argv[1] == "True")
    optimizer.register_step_post_hook(lambda *_: updated.append(step))
    otel_torch.instrument()
    for step in range(4):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = model(x).square().mean() * (float("inf") if step == 2 else 1)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    print(json.dumps([updated, scaler.get_scale()]))
    """
    job = on_device(SET_UP + script, fused)
    updated, scale = job.result
    assert_steps_on_the_device(job.spans, 4)
    # A fused optimizer decides on the device, and finding that out would need a synchronisation.
    skipped = [span.attributes.get("torch.optimizer.skipped", False) for span in job.spans.named("optimizer")]
    assert skipped == [step not in updated for step in range(4)]
    if on_device.is_real:
        assert (updated, scale) == ([0, 1, 2, 3] if fused else [0, 1, 3], 2.0)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_a_parallel_model_on_nccl_trains_as_it_does_untraced(on_device, wrapper):
    script = """
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    def run():
        model = make_model()
        if sys.argv[1] == "ddp":
            model = nn.parallel.DistributedDataParallel(model, init_sync=False)
        else:
            for module in (model[0], model[3], model):
                fully_shard(module)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        losses = train(model, optimizer, 12)  # DDP synchronises in its first ten steps
        device.run_ahead()
        losses += train(model, optimizer, 3)
        device.catch_up()
        return as_text(losses)

    only = torch.device("cuda", 0)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=only)
    plain = run()
    otel_torch.instrument()
    print(json.dumps([plain, run()]))
    dist.destroy_process_group()
    """
    job = on_device(SET_UP + script, wrapper)
    assert_steps_on_the_device(job.spans, 15)
    # FSDP2 has nothing to gather on one rank.
    if wrapper == "ddp":
        for backward in job.spans.named("backward")[12:]:
            assert [(span.name, span["torch.clock"]) for span in backward.children] == [
                ("all_reduce", "cuda")
            ]
    if on_device.is_real:
        assert job.result[0] == job.result[1]


def test_a_collective_on_nccl_lasts_as_long_as_its_transfer(on_device):
    script = """
    import torch.distributed as dist

    only = torch.device("cuda", 0)
    otel_torch.instrument()
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=only)
    # With one rank, a gather is a copy.
    piece, whole = torch.empty(2**26, device="cuda"), torch.empty(2**26, device="cuda")
    dist.all_gather_into_tensor(whole, piece)
    device.run_ahead()
    events = [device.event()]
    for async_op in (False, True, True):
        if work := dist.all_gather_into_tensor(whole, piece, async_op=async_op):
            work.wait()
        events.append(device.event())
    device.catch_up()
    print(json.dumps([start.elapsed_time(end) * 1e6 for start, end in zip(events, events[1:])]))
    dist.destroy_process_group()
    """
    job = on_device(SET_UP + script)
    for span, outside in zip(job.spans.named("all_gather")[1:], job.result, strict=True):
        assert_duration(span, outside / 2, outside)


def test_a_stall_behind_a_long_kernel_is_reported_and_training_goes_on(on_device):
    script = """
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    train(model, optimizer, 1)
    otel_torch.configure(stall_timeout=1)
    otel_torch.instrument()
    train(model, optimizer, 2)
    loss = model(x).mean()
    with otel_torch.span("long kernel"):
        device.occupy(4)
    loss.backward()
    loss.item()
    optimizer.step()
    train(model, optimizer, 2)
    """
    job = on_device(SET_UP + script)
    stall, kernel = job.spans.of_kind("stall")[0], job.spans.one("long kernel")
    assert (stall["torch.step"], kernel["torch.clock"]) == (2, "cuda")
    assert "loss.item()" in stall["code.stacktrace"]
    assert min(span.end for span in job.spans.of_kind("stall")) < kernel.end
    assert "has made no progress" in job.stderr
    assert_steps_on_the_device(job.spans, 5)
