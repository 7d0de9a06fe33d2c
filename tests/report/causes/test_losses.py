"""The loss that `backward` is called on, and where it stopped being finite."""

import gc
import math
import weakref

import pytest
import torch

import otel_torch
from tests.report.checks import found
from tests.report.synthetic import Job


def train(losses, scaler=None, micro_batches=1):
    model = torch.nn.Linear(1, 1)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0), scaler or torch.amp.GradScaler(enabled=False)
    for value in torch.utils.data.DataLoader(losses):
        for _ in range(micro_batches):
            loss = (model(torch.ones(1)) * 0).add(1).mul(value).sum() / micro_batches
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        torch.nn.init.ones_(model.weight), torch.nn.init.ones_(model.bias)


def losses_in(spans):
    return [span.attributes.get("torch.loss") for span in spans.of_kind("rank")]


@pytest.mark.parametrize(
    "options", [{}, {"micro_batches": 4}, {"scaler": torch.amp.GradScaler("cpu")}], ids=list
)
def test_each_step_has_its_own_unscaled_loss(instrumented, options):
    train([3.0, 2.0, 1.0], **options)
    assert losses_in(instrumented()) == [3, 2, 1]


def test_the_loss_can_be_left_out(exported):
    otel_torch.instrument(skip=["loss"])
    train([3.0, 2.0])
    assert losses_in(exported()) == [None, None]


def test_no_graph_is_kept_alive(instrumented):
    saved = torch.ones(3)
    loss, alive = (torch.ones(3, requires_grad=True) * saved).sum(), weakref.ref(saved)
    loss.backward(retain_graph=True)
    gc.disable()
    try:
        del loss, saved
        assert alive() is None
    finally:
        gc.enable()


def test_the_first_step_is_named_though_sampling_passed_it_over(report, exported, tmp_path):
    otel_torch.configure(directory=tmp_path / "sampled", sample_every=10, print_summary=False)
    otel_torch.instrument()
    train([1.0] * 13 + [math.nan] * 12)
    otel_torch.flush(60)
    (finding,) = [each for each in report(tmp_path / "sampled")["findings"] if each["kind"] == "not_finite"]
    assert finding["message"].startswith("The loss became NaN in step 13.")


@pytest.mark.parametrize(("bad", "is_told"), [([math.inf, 1.0, 1.0], False), ([math.nan] * 5, True)])
def test_a_scaler_may_skip_steps_but_not_all(report, instrumented, tmp_path, bad, is_told):
    train([1.0] * 5 + bad, torch.amp.GradScaler("cpu"))
    instrumented()
    assert bool(found(report(tmp_path / "traces"), "not_finite")) == is_told


def test_the_first_rank_is_told_from_those_that_followed(simulated):
    def loss(rank, step):
        return {"torch.loss": "inf" if step >= (12 if rank == 2 else 13) else 1.5}

    (finding,) = simulated(Job(ranks=4, values=loss))["findings"]
    assert (finding["ranks"], finding["steps"], finding["details"]["followed"]) == ([2], [12], [0, 1, 3])
    assert finding["message"].startswith("The loss became infinite in step 12, first on rank 2.")
