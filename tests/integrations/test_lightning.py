import csv
import importlib
import math
import sys

import pytest
import torch

import otel_torch
from tests import simcuda
from tests.integrations.support import needs, outline, steps_of, top_of
from tests.support.manual import example
from tests.support.traces import read_directory

pytestmark = [*needs("lightning"), pytest.mark.filterwarnings("ignore:::lightning")]

STEP, VALIDATION = "d O(F B)", "eval: d F d F"


@pytest.fixture
def job():
    return importlib.import_module("tests.integrations.lightning_job")


@pytest.fixture
def integration():
    return importlib.import_module("otel_torch.integrations.lightning")


def two_epochs(*steps, validation=VALIDATION):
    numbered = [f"{number}: {step}" for number, step in enumerate(steps * 2)]
    return [VALIDATION, *numbered[: len(steps)], validation, *numbered[len(steps) :], validation]


@pytest.mark.parametrize(
    ("model", "sized", "options", "expected"),
    [
        pytest.param("Regressor", True, {}, two_epochs(STEP, STEP, STEP), id="plain"),
        pytest.param(
            "Regressor",
            False,
            {},
            two_epochs("d d O(F B)", STEP, "O(F B)", validation="eval: d d F F"),
            id="reading ahead",
        ),
        pytest.param(
            "Regressor",
            True,
            {"accumulate_grad_batches": 2},
            two_epochs("d F B d O(F B)", STEP),
            id="accumulation",
        ),
        pytest.param("Student", True, {}, two_epochs(*["d O(F F B)"] * 3), id="teacher"),
        pytest.param("Searcher", True, {}, two_epochs(*["d O(F B F B)"] * 3), id="closure run twice"),
    ],
)
def test_steps_and_validation(job, exported, callbacks, model, sized, options, expected):
    trainer = job.trainer(callbacks=callbacks, max_epochs=2, **options)
    trainer.fit(getattr(job, model)(), job.loader(3, sized), job.loader(2, sized))
    assert outline(exported()) == expected


def test_two_optimizers_are_one_step(job, exported, callbacks):
    numbers = (0, 2, 4) if callbacks else (0, 1, 2)  # `global_step` counts each optimizer
    job.trainer(callbacks=callbacks).fit(job.Adversaries(), job.loader(3))
    assert outline(exported()) == [f"{number}: d F F B O F F B O" for number in numbers]


def test_a_compiled_module(job, exported, callbacks):
    """Its submodules are never called, so each batch is one forward."""
    torch.compiler.reset()
    model = torch.compile(job.Student(), backend="eager")
    job.trainer(callbacks=callbacks, max_epochs=2).fit(model, job.loader(2), job.loader(2))
    assert outline(exported()) == two_epochs(STEP, STEP)


def test_batches_that_no_loader_gives(job, exported, callbacks):
    otel_torch.uninstrument()
    batches = list(job.loader(4))
    otel_torch.instrument()
    job.trainer(callbacks=callbacks, accumulate_grad_batches=2).fit(job.Regressor(), iter(batches))
    assert outline(exported()) == ["0: F B O(F B)", "1: F B O(F B)"]


def test_a_resumed_run_counts_on(job, tmp_path, exported, callbacks):
    first = job.trainer(callbacks=list(callbacks))
    first.fit(job.Regressor(), job.loader(3))
    first.save_checkpoint(tmp_path / "saved.ckpt")
    otel_torch.configure(directory=tmp_path / "resumed", run_id="resumed", print_summary=False)
    job.trainer(callbacks=callbacks, max_epochs=2).fit(
        job.Regressor(), job.loader(3), ckpt_path=tmp_path / "saved.ckpt"
    )
    assert otel_torch.flush(60)
    assert outline(read_directory(tmp_path / "resumed")) == [f"{number}: {STEP}" for number in (3, 4, 5)]


def test_the_callback_numbers_steps_whose_optimizer_keeps_no_count(job, tmp_path, exported, integration):
    first = job.trainer()
    first.fit(job.Adversaries(), job.loader(2))
    first.save_checkpoint(tmp_path / "saved.ckpt")
    resumed = job.trainer(callbacks=[integration.OtelTorchCallback()], max_epochs=2)
    resumed.fit(job.Adversaries(), job.loader(2), ckpt_path=tmp_path / "saved.ckpt")
    assert [step["torch.step"] for step in steps_of(exported())] == [4, 6]


def test_loss_and_rate_are_recorded_and_training_is_unchanged(job, exported, integration):
    def fit(callbacks):
        model = job.Regressor()
        job.trainer(callbacks=callbacks, accumulate_grad_batches=2).fit(model, job.loader(6))
        return model.losses, model.net.weight.tolist(), torch.get_rng_state().tolist()

    untraced = fit([])
    assert fit([integration.OtelTorchCallback()]) == untraced
    losses, steps = untraced[0], steps_of(exported())
    means = [(losses[first] + losses[first + 1]) / 2 for first in (0, 2, 4)]
    assert [step["torch.loss"] for step in steps] == pytest.approx(means)
    assert [step["torch.learning_rate"] for step in steps] == [0.1, 0.05, 0.025]


def test_a_loss_that_is_missing_or_not_a_number(job, exported, integration):
    class Unsteady(job.Regressor):
        def training_step(self, batch, index):
            return None if index == 0 else self.loss(batch) * math.nan

    job.trainer(callbacks=[integration.OtelTorchCallback()]).fit(Unsteady(), job.loader(2))
    skipped, diverged = steps_of(exported())
    assert "torch.loss" not in skipped.attributes
    assert diverged["torch.loss"] == "NaN"


def test_checkpoints_lie_in_the_step_that_they_hold_up(job, tmp_path, exported, integration):
    saver = job.pl.callbacks.ModelCheckpoint(tmp_path / "saved", every_n_train_steps=2)
    trainer = job.trainer(callbacks=[saver, integration.OtelTorchCallback()], enable_checkpointing=True)
    trainer.fit(job.Regressor(), job.loader(5))
    saves = exported().named("save_checkpoint")
    assert [top_of(span)["torch.step"] for span in saves] == [1, 3]
    assert {(span.kind, span["torch.pause.cause"]) for span in saves} == {("pause", "checkpoint")}
    assert "save_checkpoint" not in vars(trainer)
    assert b"otel_torch" not in next((tmp_path / "saved").iterdir()).read_bytes()


@pytest.mark.parametrize(("interval", "midway"), [(math.inf, False), (1e-9, True)])
def test_the_summary_reaches_the_loggers(job, tmp_path, exported, integration, interval, midway):
    class Patient(job.pl.Callback):
        def on_train_batch_start(self, *_):
            otel_torch.flush(60)

    logger = job.pl.loggers.CSVLogger(tmp_path, version=0)
    callbacks = [integration.OtelTorchCallback(summary_interval=interval), Patient()]
    job.trainer(callbacks=callbacks, logger=logger).fit(job.Regressor(), job.loader(3))
    with open(f"{logger.log_dir}/metrics.csv") as file:
        *earlier, last = [row for row in csv.DictReader(file) if row["otel_torch/step/mean_ms"]]
    assert bool(earlier) == midway
    assert last["step"] == "3"
    for name in ("step", "forward"):
        assert float(last[f"otel_torch/{name}/mean_ms"]) == otel_torch.summary().as_dict()[f"{name}/mean_ms"]


def test_the_manuals_example(job, tmp_path, monkeypatch, exported):
    monkeypatch.chdir(tmp_path)
    exec(example("guides/frameworks.md", "Lightning"), {"model": job.Regressor(), "loader": job.loader(2)})
    assert ["torch.loss" in step.attributes for step in steps_of(exported())] == [True, True]


def test_a_wrong_interval_is_refused(integration):
    with pytest.raises(ValueError, match="summary_interval accepts seconds above 0"):
        integration.OtelTorchCallback(summary_interval=0)


def test_a_failed_step_is_marked_and_the_callback_serves_again(job, exported, integration):
    class Failing(job.Regressor):
        def training_step(self, batch, index):
            return self.loss(batch) if index == 0 else self.net(torch.ones(3))

    callback = integration.OtelTorchCallback()
    trainer = job.trainer(callbacks=[callback])
    with pytest.raises(RuntimeError, match="shapes"):
        trainer.fit(Failing(), job.loader(3))
    assert "save_checkpoint" not in vars(trainer)
    job.trainer(callbacks=[callback]).fit(job.Regressor(), job.loader(1))

    spans = exported()
    assert outline(spans) == [f"0: {STEP}", "1: d O(F)", f"0: {STEP}"]
    assert [span.error is not None for span in spans.named("forward")] == [False, True, False]


def test_the_callback_keeps_the_hooks_that_were_asked_for(job, exported, integration):
    otel_torch.instrument(skip=["data"])
    job.trainer(callbacks=[integration.OtelTorchCallback()]).fit(job.Regressor(), job.loader(2))
    assert outline(exported()) == ["0: O(F B)", "1: O(F B)"]


def test_validation_alone(job, exported, callbacks):
    job.trainer(callbacks=callbacks).validate(job.Regressor(), job.loader(2), verbose=False)
    assert outline(exported()) == [VALIDATION]


def test_lightning_under_its_other_name(job, exported, integration):
    other = pytest.importorskip("pytorch_lightning")

    class Regressor(other.LightningModule):
        net = torch.nn.Linear(4, 1)

        def training_step(self, batch, index):
            return self.net(batch["x"]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.net.parameters(), 0.1)

    other.Trainer(callbacks=[integration.OtelTorchCallback()], **job.OPTIONS).fit(Regressor(), job.loader(2))
    assert [step["torch.learning_rate"] for step in steps_of(exported())] == [0.1, 0.1]


@pytest.mark.parametrize(("strategy", "callback"), [("ddp", False), ("ddp_spawn", True)])
def test_two_ranks_under_run(jobs, strategy, callback):
    script = f"""
        from tests.integrations.lightning_job import Regressor, loader, trainer

        if __name__ == "__main__":
            callbacks = []
            if {callback}:
                from otel_torch.integrations.lightning import OtelTorchCallback
                callbacks.append(OtelTorchCallback())
            options = dict(devices=2, strategy="{strategy}", accumulate_grad_batches=2, max_epochs=2)
            trainer(callbacks=callbacks, **options).fit(Regressor(), loader(8), loader(4))
    """
    jobs.command("otel-torch", "run", "--directory", "traces", "--", sys.executable, jobs.write(script))
    spans = read_directory(jobs.directory / "traces")
    for rank in (0, 1):
        assert outline(spans, rank) == two_epochs(*["d F B d O(F B)"] * 2)
        assert all("torch.loss" in step.attributes for step in steps_of(spans, rank))
        assert {"torch.learning_rate" in step.attributes for step in steps_of(spans, rank)} == {callback}
    for root in (*spans.of_kind("step"), *spans.of_kind("eval")):
        assert sorted(child.name for child in root.children) == ["rank 0", "rank 1"]


def test_manual_optimization_inside_the_wrappers_call(jobs):
    script = """
        import otel_torch
        from tests.integrations.lightning_job import Adversaries, loader, trainer

        otel_torch.instrument()
        trainer(strategy="ddp_find_unused_parameters_true").fit(Adversaries(), loader(2), loader(2))
    """
    jobs.ranks(1, script)
    steps = [f"{number}: d F F B O F F B O" for number in (0, 1)]
    assert outline(read_directory(jobs.directory / "traces")) == [VALIDATION, *steps, VALIDATION]


@pytest.mark.simulator
def test_a_devices_loss_and_rate_are_read_without_waiting(jobs):
    script = """
        import json
        import torch
        import otel_torch
        from otel_torch.integrations.lightning import OtelTorchCallback
        from tests.integrations.lightning_job import Regressor, trainer
        from tests.simcuda import controls

        class OnDevice(Regressor):
            '''Kernels compute nothing here, but copies are real. So the numbers are put there first.'''

            automatic_optimization = False

            def configure_optimizers(self):
                optimizer = torch.optim.Adam(self.parameters(), fused=True)
                optimizer.param_groups[0]["lr"] = torch.tensor(0.25, device="cuda")
                return optimizer

            def on_train_start(self):
                self.known = torch.tensor([3.0, 2.0, 1.5], device="cuda")
                self.x = torch.ones(2, 4, device="cuda")
                self.syncs = controls.state.host_syncs

            def training_step(self, batch, index):
                controls.kernel(50_000_000)
                self.manual_backward(self.net(self.x).sum())
                self.optimizers().step()
                return self.known[index]

            def on_train_epoch_end(self):
                otel_torch.flush(60)
                ours = controls.state.host_syncs - self.syncs
                self.known[0].item()
                print(json.dumps([ours, controls.state.host_syncs - self.syncs]))

        otel_torch.configure(directory="traces")
        trainer(accelerator="cuda", devices=1, callbacks=[OtelTorchCallback()]).fit(OnDevice(), [0, 1, 2])
    """
    ours, with_one_item = jobs.run(script, env=simcuda.preload()).result
    assert ours == 0 < with_one_item
    steps = steps_of(read_directory(jobs.directory / "traces"))
    assert [(step["torch.loss"], step["torch.learning_rate"]) for step in steps] == [
        (3, 0.25),
        (2, 0.25),
        (1.5, 0.25),
    ]
    assert {step["torch.clock"] for step in steps} == {"cuda"}
