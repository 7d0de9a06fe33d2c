import statistics
from itertools import zip_longest
from pathlib import Path

import pytest

import otel_torch
from tests.integrations.support import steps_of, top_of
from tests.support.traces import read_directory
from tests.workloads.support import MARKS, names_in

pytestmark = MARKS
RUNS = ["sft", "dpo", "grpo", "sft-lora", "dpo-lora", "grpo-lora"]


@pytest.fixture(scope="module")
def job(shared_jobs):
    script = Path(__file__).with_name("trl_job.py")
    job = shared_jobs.start_command("otel-torch", "run", "--", "python", script).wait(timeout=600)
    job.traces = shared_jobs.directory / "traces"
    return job


def gaps_in(step):
    """The nanoseconds before each phase, and after the last."""
    phases = [child for child in step.children if child.kind == "phase"]
    starts, ends = [phase.start for phase in phases], [phase.end for phase in phases]
    return [start - end for end, start in zip([step.start, *ends], [*starts, step.end], strict=True)]


@pytest.mark.parametrize("run", RUNS)
def test_95_percent_of_a_step_is_in_named_phases(job, run):
    spans = read_directory(job.traces / run)
    steps = steps_of(spans)
    assert [step["torch.step"] for step in steps] == list(range(8))
    assert all(top_of(span) for span in (*spans.of_kind("phase"), *spans.of_kind("generation")))
    # A busy machine stretches some gap in most steps. Work that has no name stretches the same gap in each.
    usual_gaps = map(statistics.median, zip_longest(*map(gaps_in, steps), fillvalue=0))
    assert sum(usual_gaps) < 0.05 * statistics.median(step.end - step.start for step in steps)


@pytest.mark.parametrize("run", RUNS)
def test_every_checkpoint_is_seen_once(job, run):
    saves = read_directory(job.traces / run).named("save_checkpoint")
    assert len(saves) == 2 + (run == "sft-lora")  # which also calls `save_model`
    assert all(set(names_in(span)) == {"torch.save"} for span in saves)
    assert {span["torch.pause.cause"] for span in saves} == {"checkpoint"}


@pytest.mark.parametrize("run", ["grpo", "grpo-lora"])
def test_rollout_reward_reference_and_update_stand_apart(job, run):
    for step in steps_of(read_directory(job.traces / run)):
        prepare = next(child for child in step.children if child.name == "prepare")
        assert list(dict.fromkeys(names_in(prepare))) == ["rollout", "reference", "reward"]
        assert [name for name in names_in(step) if name in ("data", "loss", "backward", "optimizer")] == [
            *("data", "loss", "backward", "loss", "backward", "optimizer")
        ]
        assert (step["torch.samples"], step["torch.tokens"]) == (8, 8 * (32 + 16))
    (rank,) = otel_torch.load(job.traces, run=run).report["by_rank"]
    assert rank["phases_ms"]["reward"] >= 50
    assert all(rank["phases_ms"][name] > 0 for name in ("rollout", "reference", "forward", "optimizer"))
    assert "decode" not in rank["phases_ms"] or not rank["phases_ms"]["decode"]


@pytest.mark.parametrize("run", ["dpo", "dpo-lora"])
def test_dpos_reference_is_not_the_policy(job, run):
    losses = read_directory(job.traces / run).named("loss")
    assert [names_in(span) for span in losses] == [["forward", "reference"]] * 16


def test_sft_counts_each_batch_once_and_evaluates_apart(job):
    spans = read_directory(job.traces / "sft-lora")
    assert [(step["torch.samples"], step["torch.tokens"]) for step in steps_of(spans)] == [(8, 8 * 129)] * 8
    assert len(spans.of_kind("eval")) == 2


def test_a_trainer_that_is_not_trls_is_left_alone(job):
    spans = read_directory(job.traces / "plain")
    assert {span.name for span in spans.of_kind("phase")} == {"data", "forward", "backward", "optimizer"}


def test_losses_are_those_of_an_untraced_run(job):
    assert job.result["traced"] == job.result["untraced"] != []
    assert "is off" not in job.stderr
    assert "has no spans" not in job.stderr


def test_the_generation_example_gets_a_report_on_its_requests(job):
    spans = read_directory(job.traces / "generate")
    assert [names_in(span) for span in spans.named("generate")] == [["prefill", "decode"]] * 20
    report = otel_torch.load(job.traces, run="generate").report
    assert report["verdict"].startswith("Inference, with no finished training steps: 20 requests, typically")
    assert (report["inference"]["input_tokens"], report["inference"]["output_tokens"]) == (20 * 16, 20 * 32)
    seconds = sum(span.ms for span in spans.named("generate")) / 1e3
    assert report["throughput"]["tokens_per_s"] == pytest.approx(20 * 32 / seconds, rel=1e-3)
