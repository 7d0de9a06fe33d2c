"""Steps and phases are found in loops that say nothing about them."""

import itertools
import logging
import threading
import time

import pytest
import torch
from torch import nn

import otel_torch
from tests.support.training import STEP, Learner, loader, numbers

BATCH = torch.ones(2, 4)
UNFED = "step(rank 0(forward, backward, optimizer))"


def assert_tiled(spans):
    for before, after in itertools.pairwise(spans.of_kind("rank")):
        assert before.end == after.start
    for span in spans.of_kind("phase"):
        assert span.parent.start <= span.start <= span.end <= span.parent.end


def test_plain_loop(instrumented):
    learner, criterion = Learner(), nn.MSELoss()
    for _ in range(2):
        for batch in loader(2):
            criterion(learner.model(batch), batch).backward()
            learner.optimizer.step()

    spans = instrumented()
    assert spans.trees() == ["step(rank 0(data, forward, loss, backward, optimizer))"] * 4
    assert numbers(spans) == [0, 1, 2, 3]
    assert len({span.trace_id for span in spans}) == 4
    assert_tiled(spans)
    for span in spans:
        assert (span["torch.rank"], span["torch.node.id"], span["torch.clock"]) == (0, 0, "host")
        assert span["torch.step"] == (span.parent or span)["torch.step"]
    rank = spans.of_kind("rank")[0]
    assert rank["torch.batch.shape"] == [2, 4]
    assert rank["torch.run.id"] == rank.resource["torch.run.id"]
    assert spans.named("forward")[0]["torch.module.class"] == "Sequential"


def test_accumulation(instrumented):
    learner = Learner()
    for index, batch in enumerate(loader(4)):
        learner.backward(batch)
        if index % 2:
            learner.optimizer.step()
    assert instrumented().trees() == [f"step(rank 0({'data, forward, backward, ' * 2}optimizer))"] * 2


@pytest.mark.parametrize("fed", [True, False])
def test_gan(instrumented, fed):
    generator, critic = Learner(), Learner()
    for batch in loader(3) if fed else [BATCH] * 3:
        critic.learn(generator.model(batch).detach())
        critic.backward(generator.model(batch))
        generator.optimizer.step()
    half = "forward, forward, backward, optimizer"
    spans = instrumented()
    assert spans.trees() == [f"step(rank 0({'data, ' * fed}{half}, {half}))"] * 3
    assert_tiled(spans)


def test_generator_run_without_gradients_between_updates_stays_in_the_step(instrumented):
    generator, critic = Learner(), Learner()
    for batch in loader(3):
        generator.learn(batch)
        generator.evaluate([batch])
        critic.learn(batch)
    tree = "step(rank 0(data, forward, backward, optimizer, forward, forward, backward, optimizer))"
    assert instrumented().trees() == [tree] * 3


@pytest.mark.parametrize("fed", [True, False])
def test_several_optimizers(instrumented, fed):
    learner, other = Learner(), Learner()
    for batch in loader(3) if fed else [BATCH] * 3:
        learner.learn(batch)
        other.optimizer.step()
    tree = f"step(rank 0({'data, ' * fed}forward, backward, optimizer, optimizer))"
    assert instrumented().trees() == [tree] * 3


@pytest.mark.parametrize("fed", [True, False])
def test_closure(instrumented, fed):
    learner = Learner(torch.optim.LBFGS, max_iter=1)
    for batch in loader(3) if fed else [BATCH] * 3:
        learner.optimizer.step(lambda batch=batch: learner.backward(batch))
    spans = instrumented()
    assert spans.trees() == [f"step(rank 0({'data, ' * fed}optimizer(forward, backward)))"] * 3
    assert all(span["torch.optimizer.closure"] for span in spans.named("optimizer"))


@pytest.mark.parametrize("fused", [False, True])
def test_step_skipped_by_the_scaler(instrumented, fused):
    learner, scaler = Learner(torch.optim.AdamW, fused=fused), torch.amp.GradScaler("cpu")
    for index, batch in enumerate(loader(3)):
        scaler.scale(learner.model(batch).sum() * (float("inf") if index == 1 else 1)).backward()
        scaler.step(learner.optimizer)
        scaler.update()
        learner.optimizer.zero_grad()

    spans = instrumented()
    assert spans.trees() == [STEP] * 3
    skipped = [span.attributes.get("torch.optimizer.skipped") for span in spans.named("optimizer")]
    # A fused optimizer decides on the device, and asking would wait for it.
    assert skipped == [None, None if fused else True, None]


def test_subclass_that_calls_super_is_one_update(instrumented):
    class Clipped(torch.optim.SGD):
        def step(self):
            return super().step()

    Learner()
    Learner(Clipped).train(2)
    assert instrumented().trees() == [STEP] * 2


def test_optimizers_in_gradient_hooks(instrumented):
    model = nn.Linear(4, 4)
    optimizers = {parameter: torch.optim.SGD([parameter], lr=0.1) for parameter in model.parameters()}
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(lambda parameter: optimizers[parameter].step())
    for batch in loader(2):
        model(batch).sum().backward()
    assert instrumented().trees() == ["step(rank 0(data, forward, backward(optimizer, optimizer)))"] * 2


def test_module_whose_call_is_the_whole_step(instrumented):
    learner = Learner()

    class Trainer(nn.Module):
        def forward(self, batch):
            learner.learn(batch)

    for batch in loader(3):
        Trainer()(batch)
    assert instrumented().trees() == ["step(rank 0(data, forward(backward, optimizer)))"] * 3


def test_hooks_added_after_everything_exists(exported):
    learner, batches = Learner(torch.optim.Adagrad), iter(loader(2))
    torch.optim.lr_scheduler.StepLR(learner.optimizer, 1)
    update = learner.optimizer.step
    otel_torch.instrument(skip=["gc"])
    for batch in batches:
        learner.backward(batch)
        update()
    assert exported().trees() == [STEP] * 2


def test_loop_without_a_loader(instrumented):
    learner = Learner()
    for _ in range(4):
        learner.learn(BATCH)
    spans = instrumented()
    assert spans.trees() == [UNFED] * 4
    assert spans.of_kind("rank")[1]["torch.batch.shape"] == [2, 4]
    assert_tiled(spans)


def test_one_batch_learnt_again_and_again(instrumented):
    learner, batch = Learner(), next(iter(loader(1)))
    for _ in range(3):
        learner.learn(batch)
    assert instrumented().trees() == [STEP, UNFED, UNFED]


def test_loop_without_modules(instrumented):
    weight = torch.ones(3, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for _ in range(3):
        weight.square().sum().backward()
        optimizer.step()
    assert instrumented().trees() == ["step(rank 0(backward, optimizer))"] * 3


def test_next_batch_fetched_before_backward(instrumented):
    learner, batches = Learner(), iter(loader(4))
    batch = next(batches)
    for _ in range(3):
        loss = learner.model(batch).sum()
        batch = next(batches)
        loss.backward()
        learner.optimizer.step()
    ahead = "forward, data, backward, optimizer"
    assert instrumented().trees() == [f"step(rank 0(data, {ahead}))", *[f"step(rank 0({ahead}))"] * 2]


def test_evaluation_is_one_trace(instrumented):
    learner = Learner()
    for index, batch in enumerate(loader(3)):
        learner.learn(batch)
        if index == 1:
            learner.evaluate(loader(2))
    learner.evaluate(loader(1))

    spans = instrumented()
    last = "eval(rank 0(data, forward))"
    assert spans.trees() == [STEP, STEP, "eval(rank 0(data, forward, data, forward))", STEP, last]
    assert numbers(spans) == [0, 1, 2]
    assert "torch.step" not in spans.named("eval")[0].attributes
    assert_tiled(spans)


@pytest.mark.parametrize("fed", [True, False])
def test_evaluation_without_a_loader(instrumented, fed):
    learner = Learner()
    for batch in loader(3) if fed else [BATCH] * 3:
        learner.learn(batch)
        learner.evaluate([BATCH] * 2)
    spans = instrumented()
    assert spans.trees() == [STEP if fed else UNFED, "eval(rank 0(forward, forward))"] * 3
    assert_tiled(spans)


def test_last_evaluation_stays_whole_when_the_shutdown_comes_seconds_later(instrumented):
    learner = Learner()
    learner.train(2)
    learner.evaluate([BATCH])
    time.sleep(3.5)  # longer than a span waits for a ruling when steps are marked by hand
    otel_torch.shutdown(60)
    assert instrumented().trees() == [STEP, STEP, "eval(rank 0(forward))"]


def test_evaluation_before_training_and_one_cut_short(instrumented):
    learner = Learner()
    learner.evaluate(loader(1))
    learner.train(1)
    learner.evaluate(itertools.islice(loader(5), 2))
    learner.learn(BATCH)
    trees = ["eval(rank 0(data, forward))", STEP, "eval(rank 0(data, forward, data, forward))", UNFED]
    assert instrumented().trees() == trees


def test_teacher_stays_in_the_step_beside_evaluations(instrumented):
    learner, teacher = Learner(), Learner()
    for _ in range(2):
        for batch in loader(2):
            teacher.evaluate([batch])
            learner.learn(batch)
        learner.evaluate(loader(1))
    step = "step(rank 0(data, forward, forward, backward, optimizer))"
    assert instrumented().trees() == [step, step, "eval(rank 0(data, forward))"] * 2


@pytest.mark.parametrize("fed", [True, False])
def test_long_rollout_folds_inside_its_step(instrumented, fed):
    learner = Learner()
    for batch in loader(3) if fed else [BATCH] * 3:
        learner.evaluate([batch] * 299)
        learner.learn(batch)

    spans = instrumented()
    assert spans.trees() == [f"step(rank 0({'data, ' * fed}{'forward, ' * 33}backward, optimizer))"] * 3
    folds = [span for span in spans if "torch.calls" in span.attributes]
    assert [fold["torch.calls"] for fold in folds] == [300 - 32] * 3
    assert all(0 < fold["torch.busy_ns"] <= fold.end - fold.start for fold in folds)
    assert otel_torch.summary().as_dict()["forward/calls"] == 900


def test_loader_that_reads_ahead(instrumented):
    def ahead(count):
        batches = iter(loader(count))
        batch = next(batches)
        for following in batches:
            yield batch
            batch = following
        yield batch

    learner, teacher = Learner(), Learner()
    learner.evaluate(ahead(2))
    for _ in range(2):
        for batch in ahead(2):
            teacher.evaluate([batch])
            learner.learn(batch)
    rest = "forward, forward, backward, optimizer"
    epoch = [f"step(rank 0(data, data, {rest}))", f"step(rank 0({rest}))"]
    assert instrumented().trees() == ["eval(rank 0(data, data, forward, forward))", *epoch, *epoch]


def test_batches_gathered_before_each_step_stay_in_it_when_the_loader_runs_out(instrumented):
    learner, batches = Learner(), (batch for batch in loader(3))
    while gathered := list(itertools.islice(batches, 2)):
        for batch in gathered:
            learner.backward(batch)
        learner.optimizer.step()
    assert instrumented().trees() == [f"step(rank 0(data, data, {'forward, backward, ' * 2}optimizer))", STEP]


def test_pure_inference_nests_under_its_caller(instrumented):
    learner = Learner()
    with otel_torch.span("request"):
        learner.evaluate([BATCH])
    with otel_torch.span("batch job"):
        learner.evaluate(loader(2))
    with otel_torch.span("careless"):
        learner.model(BATCH)
    learner.evaluate([BATCH])
    trees = ["request(forward)", "batch job(data, forward, data, forward)", "careless(forward)", "forward"]
    assert instrumented().trees() == trees


def test_a_peek_and_a_trial_forward_are_not_part_of_the_first_step(instrumented):
    learner = Learner()
    learner.model(next(iter(loader(1))))
    with otel_torch.span("train"):
        learner.train(2)
    assert instrumented().trees() == ["data", "forward", "train", STEP, STEP]


def test_what_follows_the_last_update_is_no_step(instrumented):
    learner = Learner()
    for index, batch in enumerate(loader(3)):
        learner.backward(batch)
        if index == 1:
            learner.optimizer.step()
    otel_torch.shutdown()
    spans = instrumented()
    assert spans.trees()[1:] == ["other(rank 0(data, forward, backward))"]
    assert numbers(spans) == [0]


def test_creating_an_optimizers_state_is_no_step(instrumented):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    learner = Learner(torch.optim.AdamW)
    get_optimizer_state_dict(learner.model, learner.optimizer)
    learner.train(2)
    spans = instrumented()
    assert spans.trees() == [STEP] * 2
    assert numbers(spans) == [0, 1]


@pytest.mark.parametrize("hooked_first", [True, False])
def test_resumed_run_counts_on(exported, hooked_first):
    earlier, learner = Learner(torch.optim.AdamW), Learner(torch.optim.AdamW)
    earlier.train(5)
    if hooked_first:
        otel_torch.instrument()
    learner.optimizer.load_state_dict(earlier.optimizer.state_dict())
    otel_torch.instrument()
    learner.train(2)
    assert numbers(exported()) == [5, 6]


@pytest.mark.parametrize("fed", [True, False])
@pytest.mark.parametrize("when", ["once", "before", "after"])
def test_set_step(instrumented, fed, when):
    learner = Learner()
    if when == "once":
        otel_torch.set_step(100)
    for number, batch in enumerate(loader(3) if fed else [BATCH] * 3, 100):
        if when == "before":
            otel_torch.set_step(number)
        learner.learn(batch)
        if when == "after":
            otel_torch.set_step(number)
    spans = instrumented()
    assert numbers(spans) == [100, 101, 102]
    assert [span["torch.step"] for span in spans.named("forward")] == [100, 101, 102]


@pytest.mark.parametrize("number", ["3", 1.5, torch.tensor(3, device="meta")])
def test_step_number_must_be_a_host_integer(number):
    with pytest.raises(TypeError, match="step's number"):
        otel_torch.set_step(number)


def test_unreadable_loop_says_so_once(instrumented, caplog):
    learner = Learner()
    for batch in loader(3):
        learner.backward(batch)
    with caplog.at_level(logging.WARNING):
        otel_torch.shutdown()
    (message,) = caplog.messages
    assert "otel_torch.step()" in message
    assert instrumented().trees() == ["data", "forward", "backward"] * 3


@pytest.mark.parametrize("error", [ValueError("bad batch"), KeyboardInterrupt()])
def test_failure_leaves_nothing_open(instrumented, error):
    learner = Learner()

    def fail(*_):
        raise error

    for index, batch in enumerate(loader(3)):
        if index == 1:
            with learner.model[0].register_forward_hook(fail), pytest.raises(type(error)) as raised:
                learner.learn(batch)
            assert raised.value is error
        learner.learn(batch)

    spans = instrumented()
    assert spans.trees() == [STEP, "step(rank 0(data, forward, forward, backward, optimizer))", STEP]
    assert [span["error.type"] for span in spans if span.error] == [type(error).__name__]


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_is_no_phase_and_no_error(instrumented, reentrant):
    from torch.utils.checkpoint import checkpoint

    learner = Learner()
    block = otel_torch.traced("block")(learner.model)
    for batch in loader(2):
        checkpoint(block, batch.requires_grad_(), use_reentrant=reentrant).sum().backward()
        learner.optimizer.step()
    spans = instrumented()
    assert spans.trees() == ["step(rank 0(data, block(forward), backward(block), optimizer))"] * 2
    assert not any(span.error for span in spans)


def test_modules_inside_a_dataset_are_part_of_the_fetch(instrumented):
    learner, transform = Learner(), nn.Identity()
    for batch in loader(2, collate_fn=lambda rows: transform(torch.stack(rows))):
        learner.learn(batch)
    assert instrumented().trees() == [STEP] * 2


def in_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def test_backward_on_another_thread_stays_in_the_step(instrumented):
    learner = Learner()
    for batch in loader(3):
        in_thread(learner.model(batch).sum().backward)
        learner.optimizer.step()
    assert instrumented().trees() == [STEP] * 3


def test_a_thread_that_reads_ahead_ends_no_step(instrumented):
    learner, batches = Learner(), iter(loader(3))
    for _ in range(3):
        learner.backward(BATCH)
        in_thread(lambda: next(batches))
        learner.optimizer.step()
    assert instrumented().trees() == [UNFED] * 3


def test_loop_on_a_thread_that_has_ended(instrumented):
    learner = Learner()
    in_thread(lambda: [learner.learn(BATCH) for _ in range(2)])
    assert instrumented().trees() == [UNFED] * 2
