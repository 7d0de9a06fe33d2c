import importlib
import math
import pickle
from pathlib import Path

import pytest

import otel_torch
from tests.integrations.data import Examples, Stream
from tests.integrations.support import needs, outline, steps_of, top_of, torchrun
from tests.support.manual import example
from tests.support.traces import read_directory

pytestmark = needs("transformers", "accelerate", "peft")

# The trainer's loaders read one batch ahead, and it fetches all of a step's batches before it runs any.
EVALUATION = "eval: d d F F"


@pytest.fixture
def job():
    return importlib.import_module("tests.integrations.trainer_job")


@pytest.fixture
def integration():
    return importlib.import_module("otel_torch.integrations.transformers")


@pytest.fixture
def lora():
    lora = importlib.import_module("tests.integrations.lora_job")
    try:
        lora.AutoTokenizer.from_pretrained(lora.MODEL)
    except OSError as error:
        pytest.skip(f"cannot download {lora.MODEL}: {error}")
    return lora


def test_epochs_and_evaluations(job, tmp_path, exported, callbacks):
    job.trainer(
        tmp_path, Examples(6), callbacks, num_train_epochs=2, eval_strategy="epoch", eval_on_start=True
    ).train()
    assert outline(exported()) == [
        EVALUATION,
        *("0: d d F B O", "1: d F B O", "2: F B O"),
        EVALUATION,
        *("3: d d F B O", "4: d F B O", "5: F B O"),
        EVALUATION,
    ]


def test_accumulation_with_an_evaluation_before_an_epochs_last_batch(job, tmp_path, exported, callbacks):
    options = {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 2, "max_steps": 4}
    job.trainer(tmp_path, Stream(10), callbacks, **options).train()
    assert outline(exported()) == [
        *("0: d d d F B F B O", "1: d d F B F B O"),
        EVALUATION,
        *("2: F B O", "3: d d d F B F B O"),
        EVALUATION,
    ]


def test_a_teacher_stays_in_its_step(job, tmp_path, exported, callbacks):
    job.trainer(tmp_path, Examples(4), callbacks, kind=job.Distiller, num_train_epochs=2).train()
    assert outline(exported()) == ["0: d d F F B O", "1: F F B O", "2: d d F F B O", "3: F F B O"]


def test_evaluation_alone(job, tmp_path, exported, callbacks):
    job.trainer(tmp_path, Examples(2), callbacks).evaluate()
    assert outline(exported()) == [EVALUATION]


def test_a_resumed_run_counts_on(job, tmp_path, exported, callbacks):
    # Plain SGD keeps no count, so only the callback can know.
    options = {"optim": "sgd" if callbacks else "adamw_torch", "save_strategy": "steps", "save_steps": 3}
    job.trainer(tmp_path, Examples(10), callbacks, **options).train()
    otel_torch.configure(directory=tmp_path / "resumed", run_id="resumed", print_summary=False)
    job.trainer(tmp_path, Examples(10), callbacks, **options).train(str(tmp_path / "checkpoint-3"))
    assert otel_torch.flush(60)
    assert outline(read_directory(tmp_path / "resumed")) == ["3: d d F B O", "4: F B O"]


def test_checkpoints_lie_in_the_step_that_they_hold_up(job, tmp_path, exported, integration):
    callback = integration.OtelTorchCallback()
    trainer = job.trainer(tmp_path, Examples(10), [callback], save_strategy="steps", save_steps=2)
    trainer.train()
    saves = exported().named("save_checkpoint")
    assert [top_of(span)["torch.step"] for span in saves] == [1, 3, 4]
    assert {(span.kind, span["torch.pause.cause"]) for span in saves} == {("pause", "checkpoint")}
    assert not {"_save_checkpoint", "training_step"} & set(vars(trainer))
    pickle.dumps(callback)


@pytest.mark.parametrize(("interval", "midway"), [(math.inf, False), (1e-9, True)])
def test_the_summary_reaches_the_loggers(job, tmp_path, exported, integration, capsys, interval, midway):
    heard = []

    class Logger(integration.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            otel_torch.flush(60)
            heard.append(logs)

        def on_train_end(self, *_, **__):
            heard.append("closed")

    # The loggers of `report_to` also come before the user's callbacks.
    callbacks = [Logger(), integration.OtelTorchCallback(summary_interval=interval)]
    trainer = job.trainer(tmp_path, Examples(6), callbacks, logging_steps=1)
    trainer.train()
    *earlier, last = [logs for logs in heard[: heard.index("closed")] if "otel_torch/step/mean_ms" in logs]
    assert bool(earlier) == midway
    assert last["otel_torch/backward/mean_ms"] == otel_torch.summary().as_dict()["backward/mean_ms"]
    assert "otel_torch" not in capsys.readouterr().out + str(trainer.state.log_history)


def test_the_manuals_example(job, tmp_path, exported):
    given = {
        "model": job.Regressor(),
        "arguments": job.trainer(tmp_path, Examples(1)).args,
        "dataset": Examples(4),
    }
    exec(example("guides/frameworks.md", "Transformers and Accelerate"), given)
    assert ["torch.loss" in step.attributes for step in steps_of(exported())] == [True, True]


def test_training_goes_on_after_an_exception(job, tmp_path, exported, integration):
    class Failing(integration.TrainerCallback):
        def on_step_end(self, *_, **__):
            raise KeyboardInterrupt

    trainer = job.trainer(
        tmp_path, Examples(4), [integration.OtelTorchCallback(), Failing()], logging_steps=1
    )
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.remove_callback(Failing)
    trainer.train()
    steps = steps_of(exported())
    assert [step["torch.step"] for step in steps] == [0, 0, 1]
    logged = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert [step["torch.loss"] for step in steps[1:]] == pytest.approx(logged, abs=1e-3)


def test_fine_tuning_with_lora_is_unchanged(lora, tmp_path, exported, integration):
    untraced = lora.fine_tune(tmp_path, [])
    assert lora.fine_tune(tmp_path, [integration.OtelTorchCallback()]) == untraced
    spans = exported()
    assert outline(spans) == ["0: d d d F B F B O", "1: d d F B F B O", "2: d d F B F B O"]
    steps = steps_of(spans)
    assert [step["torch.loss"] for step in steps] == pytest.approx(untraced, abs=1e-3)
    assert [step["torch.learning_rate"] for step in steps] == pytest.approx([1e-3, 2e-3 / 3, 1e-3 / 3])


def test_fine_tuning_on_two_ranks_under_run_and_the_callback(lora, jobs):
    logged = torchrun(jobs, Path(lora.__file__)).result
    spans = read_directory(jobs.directory / "traces")
    for rank in (0, 1):
        assert outline(spans, rank) == ["0: d d d F B F B O", "1: d d F B F B O", "2: d d F B F B O"]
    means = [sum(rank["torch.loss"] for rank in root.children) / 2 for root in spans.of_kind("step")]
    assert means == pytest.approx(logged, abs=1e-3)


def test_two_ranks_under_run_alone(jobs):
    script = """
        import torch
        from tests.integrations.trainer_job import Examples, trainer

        trainer("output", Examples(16), gradient_accumulation_steps=2, eval_strategy="epoch").train()
        torch.distributed.destroy_process_group()
    """
    torchrun(jobs, script)
    spans = read_directory(jobs.directory / "traces")
    for rank in (0, 1):
        assert outline(spans, rank) == ["0: d d d F B F B O", "1: d F B F B O", "eval: d F"]
    assert [len(root.children) for root in spans.of_kind("step")] == [2, 2]
