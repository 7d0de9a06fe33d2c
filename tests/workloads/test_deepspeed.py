import json
from pathlib import Path

import pytest

import otel_torch
from tests.integrations.support import outline, steps_of
from tests.support.processes import free_port
from tests.support.traces import read_directory
from tests.workloads.support import MARKS, names_in

pytestmark = MARKS


@pytest.fixture(scope="module")
def job(shared_jobs):
    launcher = ("torchrun", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port())
    script = Path(__file__).with_name("deepspeed_job.py")
    job = shared_jobs.start_command("otel-torch", "run", "--", *launcher, script).wait(timeout=600)
    job.traces = shared_jobs.directory / "traces"
    job.global_steps = json.loads((shared_jobs.directory / "global_steps.json").read_text())
    return job


@pytest.mark.parametrize(
    "run",
    [
        *(f"zero-{stage}-{accumulation}" for stage in (1, 2, 3) for accumulation in (1, 2)),
        *("trainer-1-2", "trainer-2-1", "trainer-3-2", "pipeline", "example"),
    ],
)
def test_steps_are_the_engines(job, run):
    spans = read_directory(job.traces / run)
    assert [span["torch.step"] for span in spans.of_kind("step")] == list(range(job.global_steps[run]))
    for rank in (0, 1):
        steps = steps_of(spans, rank)
        assert [names_in(step).count("optimizer") for step in steps] == [1] * job.global_steps[run]
    assert not [line for line in outline(spans) if line.startswith("stray")]


def test_every_hook_fits(job):
    assert "is off" not in job.stderr
    assert "has no spans" not in job.stderr


def test_the_examples_phases_collectives_and_checkpoint(job):
    spans = read_directory(job.traces / "example")
    assert outline(spans) == [f"{step}: d F B d F B O" for step in range(12)]
    assert {span["torch.module.class"] for span in spans.named("forward")} == {"Sequential"}
    for update in spans.named("optimizer"):
        assert update["torch.optimizer.class"] == "AdamW"
        assert names_in(update).count("all_gather") == 2
    assert {span.parent.name for span in spans.named("broadcast")} == {"DeepSpeedEngine"}
    saves = spans.named("deepspeed.save_checkpoint")
    assert sorted(span["torch.rank"] for span in saves) == [0, 1]
    assert all(
        "torch.save" in names_in(span) and span["torch.pause.detail"] == "checkpoints" for span in saves
    )


def test_stage_3_gathers_parameters_in_forward_and_no_batch_is_taken_for_shared(job):
    spans = read_directory(job.traces / "zero-3-2")
    assert all("all_gather" in names_in(span) for span in spans.named("forward")[:2])
    assert {(s["torch.samples"], s.attributes.get("torch.batch.replicas")) for s in steps_of(spans)} == {
        (16, None)
    }


def test_the_trainers_checkpoint_is_seen(job):
    assert len(read_directory(job.traces / "trainer-1-2").named("deepspeed.save_checkpoint")) == 2


def test_evaluation_and_resuming(job):
    assert outline(read_directory(job.traces / "evaluation")) == ["0: d F B O", "1: d F B O", "eval: d F d F"]
    resumed = read_directory(job.traces / "resumed")
    assert outline(resumed) == ["2: d F B O", "3: d F B O"]
    assert len(resumed.named("deepspeed.load_checkpoint")) == 2


def test_an_update_that_overflowed_is_a_step_too(job):
    updates = [s for s in read_directory(job.traces / "overflow").named("optimizer") if s["torch.rank"] == 0]
    assert [(s["torch.step"], "torch.optimizer.skipped" in s.attributes) for s in updates] == [
        (0, False),
        (1, True),
        (2, False),
    ]


def test_a_pipelines_batch_counts_once(job):
    run = otel_torch.load(job.traces, run="pipeline")
    spans = read_directory(job.traces / "pipeline")
    assert [steps_of(spans, rank)[-1]["torch.pipeline.stage"] for rank in (0, 1)] == [0, 1]
    assert [names_in(step)[0] for step in steps_of(spans, 1)[1:]] == ["recv"] * 3
    by_step = zip(steps_of(spans, 0)[2:], steps_of(spans, 1)[2:], strict=True)
    seconds = sum(max(s.end for s in ranks) - max(s.start for s in ranks) for ranks in by_step) / 1e9
    assert run.report["throughput"]["samples_per_s"] == pytest.approx(2 * 4 / seconds, rel=0.25)
