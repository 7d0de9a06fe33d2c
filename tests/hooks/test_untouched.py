"""Training with tracing on is the same as with it off."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import dataloader

import otel_torch
from tests.support.traces import read_directory
from tests.support.training import STEP, Learner, loader

TRAIN = """
    import json, random, sys
    import numpy, torch
    from torch import nn
    import otel_torch

    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 12

        @otel_torch.traced("read")
        def __getitem__(self, index):
            return torch.randn(4) + random.random()

    if __name__ == "__main__":
        if sys.argv[1] == "on":
            otel_torch.configure(directory="traces")
            otel_torch.instrument(skip=["gc"])
        random.seed(0), numpy.random.seed(0), torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.ReLU(inplace=True), nn.Linear(8, 4))
        optimizer = torch.optim.AdamW(model.parameters())
        workers = {"num_workers": 1, "multiprocessing_context": sys.argv[2]} if sys.argv[2] else {}
        losses = []
        for batch in torch.utils.data.DataLoader(Noisy(), 4, shuffle=True, **workers):
            loss = nn.MSELoss()(model(batch), batch)
            loss.backward()
            optimizer.step()
            losses.append(loss.item().hex())
        otel_torch.flush()
        print(json.dumps([losses, random.random(), numpy.random.rand(), torch.get_rng_state().tolist()]))
"""


@pytest.mark.parametrize("start_method", ["", "fork", "spawn"])
def test_losses_and_random_streams(jobs, start_method):
    off, on = (jobs.start(TRAIN, mode, start_method) for mode in ("off", "on"))
    assert on.wait().result == off.wait().result

    spans = read_directory(jobs.directory / "traces")
    assert len(spans.of_kind("step")) == 3
    assert len(spans.named("read")) == 12
    assert len({span.resource["torch.run.id"] for span in spans}) == 1
    assert len({span.resource["process.pid"] for span in spans}) == (2 if start_method else 1)
    assert on.stderr.count("s traced") == 1


def test_copies_and_saved_files_carry_nothing_of_ours(exported, jobs):
    def saved(learner):
        buffer = io.BytesIO()
        torch.save((learner.model, learner.optimizer), buffer)
        return buffer.getvalue()

    def trained():
        torch.manual_seed(0)
        learner = Learner(torch.optim.AdamW)
        learner.train(2)
        return learner

    plain = trained()
    otel_torch.instrument()
    traced = trained()
    assert vars(traced.model).keys() == vars(plain.model).keys()
    assert b"otel_torch" not in saved(traced)
    assert len(saved(traced)) == len(saved(plain))

    twin = copy.deepcopy(traced.model)
    nn.init.zeros_(twin[0].weight)
    assert not torch.equal(twin(torch.ones(4)), traced.model(torch.ones(4)))

    (jobs.directory / "saved.pt").write_bytes(saved(traced))
    script = """
        import sys, torch
        sys.modules["otel_torch"] = None
        model, optimizer = torch.load("saved.pt", weights_only=False)
        print(model(torch.ones(4)).tolist())
    """
    assert jobs.run(script).result == traced.model(torch.ones(4)).tolist()


@otel_torch.traced
def squash(value: torch.Tensor) -> torch.Tensor:
    return value.tanh()


class Decorated(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    @otel_torch.traced("decorated")
    def forward(self, value: torch.Tensor) -> torch.Tensor:
        return squash(self.linear(value))


def operators(graph):
    return [str(node.target) for node in graph.nodes]


CAPTURES = {
    "script": lambda model, x: [node.kind() for node in torch.jit.script(model).inlined_graph.nodes()],
    "trace": lambda model, x: [
        node.kind() for node in torch.jit.trace(model, x, check_trace=False).graph.nodes()
    ],
    "fx": lambda model, x: operators(torch.fx.symbolic_trace(model).graph),
    "export": lambda model, x: operators(torch.export.export(model, (x,), strict=False).graph),
    "strict export": lambda model, x: operators(torch.export.export(model, (x,), strict=True).graph),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("capture", CAPTURES)
def test_captured_programs_are_the_same(request, capture):
    if capture in ("script", "trace") and not hasattr(torch.jit, capture):
        pytest.skip("this torch has no TorchScript")
    expected = CAPTURES[capture](Decorated(), torch.ones(2, 4))
    exported = request.getfixturevalue("instrumented")
    assert CAPTURES[capture](Decorated(), torch.ones(2, 4)) == expected
    assert not exported().of_kind("phase")


def test_fused_inference_is_kept(instrumented):
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    with torch.no_grad(), torch.profiler.profile() as profile:
        layer(torch.ones(1, 2, 8))
    assert "aten::_transformer_encoder_layer_fwd" in {event.name for event in profile.events()}


def test_no_tensor_is_kept_alive(instrumented):
    learner, alive = Learner(), []
    learner.model[0].register_forward_hook(lambda module, inputs, output: alive.append(weakref.ref(output)))
    learner.train(1)
    gc.disable()
    try:
        for batch in loader(3):
            alive.append(weakref.ref(batch))
            learner.learn(batch)
            learner.model(batch)
        del batch
        assert [reference() for reference in alive] == [None] * 10
    finally:
        gc.enable()


def test_steps_leave_no_garbage_to_collect(jobs):
    # The collector counts the whole process's garbage, so no other test may have run in it.
    script = """
        import gc, otel_torch
        from tests.support.training import Learner
        otel_torch.configure(directory="traces", print_summary=False)
        otel_torch.instrument()
        learner = Learner()

        def garbage_of(steps):
            with otel_torch.span("epoch"):
                learner.train(steps)
            assert otel_torch.flush(60)
            return gc.collect()

        gc.disable()
        garbage_of(200)
        print(garbage_of(200))
    """
    assert jobs.run(script).result < 100


def test_uninstrument_leaves_torch_as_it_was(exported):
    learner = Learner()
    owners = [
        torch,
        torch.autograd,
        torch.autograd.graph,
        nn.Module,
        torch.optim.Optimizer,
        torch.amp.GradScaler,
    ]
    owners += [dataloader._BaseDataLoaderIter, torch.distributed, torch.cuda.CUDAGraph, torch._dynamo.utils]

    def state():
        cells = [cell.cell_contents for cell in torch.optim.SGD.step.__closure__]
        return (
            [{name: id(value) for name, value in vars(owner).items()} for owner in owners],
            cells,
            gc.callbacks[:],
        )

    otel_torch.instrument()
    otel_torch.uninstrument()
    before = state()
    for depth in (0, 0, 1, 0):
        otel_torch.instrument(depth=depth, skip=["gc"])
    assert state() != before
    learner.train(1)
    otel_torch.uninstrument()
    assert state() == before
    learner.train(1)
    assert exported().trees() == [STEP]


def test_skipped_hook_is_left_out(exported):
    otel_torch.instrument(skip=["forward", "gc"])
    Learner().train(2)
    assert exported().trees() == ["step(rank 0(data, backward, optimizer))"] * 2


def test_a_private_name_that_has_gone_turns_off_one_hook(jobs):
    script = """
        import torch, otel_torch
        from tests.support.training import Learner
        learner = Learner()
        del torch.optim.Optimizer.profile_hook_step
        otel_torch.configure(directory="traces", print_summary=False)
        otel_torch.instrument(skip=["gc"])
        otel_torch.instrument(skip=["gc"])
        with otel_torch.step():
            learner.train(1)
    """
    (warning,) = jobs.run(script).stderr.splitlines()
    assert "the optimizer hook is off" in warning
    assert read_directory(jobs.directory / "traces").trees() == ["step(rank 0(data, forward, backward))"]


def test_a_fault_of_ours_is_logged_once_and_never_reaches_the_loop(jobs):
    script = """
        import json, otel_torch
        class Hostile(dict):
            def items(self):
                raise RuntimeError("cannot be read")
        otel_torch.configure(directory="traces")
        for _ in range(3):
            with otel_torch.span("work", Hostile(key=1)):
                pass
        print(json.dumps(otel_torch.stats()["faults"]))
    """
    process = jobs.run(script, env={"_OTEL_TORCH_RAISE_FAULTS": ""})
    assert process.result == {"starting a span": 3}
    assert process.stderr.count("otel-torch failed while") == 1
