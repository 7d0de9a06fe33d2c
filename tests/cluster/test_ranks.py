"""Ranks know who they are, and share each step's trace without a message."""

import pytest

import otel_torch
from tests.support.traces import read_directory

JOB = """
    import json, os, sys
    import torch, torch.distributed as dist
    import otel_torch
    from tests.support.training import Learner, loader

    rank = int(os.environ["RANK"])
    with_tracing = str(rank) not in os.environ.get("UNTRACED", "")
    if with_tracing:
        otel_torch.instrument(skip=["gc", "collectives", "setup"])
    with otel_torch.span("before the ranks meet"):
        pass
    dist.init_process_group("gloo")
    learner = Learner()
    for index, batch in enumerate(loader(3)):
        learner.learn(batch)
        dist.barrier()
        if index == 0 and str(rank) in os.environ.get("EVALUATING", ""):
            learner.evaluate(loader(1))
    dist.destroy_process_group()
"""


def run(jobs, count, **env):
    jobs.ranks(count, JOB, env={"OTEL_TORCH_DIRECTORY": "traces", **env})
    return read_directory(jobs.directory / "traces")


def ranks_by_trace(spans, of="step"):
    traces = {}
    for span in spans.of_kind("rank"):
        if span["torch.pass"] == of:
            traces.setdefault((span.attributes.get("torch.step"), span.trace_id), []).append(
                span["torch.rank"]
            )
    return sorted((step, sorted(ranks)) for (step, _), ranks in traces.items())


@pytest.mark.parametrize("evaluating", [[0, 1], [0], [1]])
def test_steps_are_shared_whoever_evaluates(jobs, evaluating):
    spans = run(jobs, 2, EVALUATING=evaluating)
    assert ranks_by_trace(spans) == [(step, [0, 1]) for step in range(3)]
    assert ranks_by_trace(spans, "eval") == [(None, evaluating)]
    assert [len(root.children) for root in spans.of_kind("step")] == [2] * 3
    assert len({span.resource["torch.run.id"] for span in spans}) == 1


def test_rerun_under_one_name_reuses_no_id(jobs):
    run(jobs, 2, OTEL_TORCH_RUN_ID="same")
    spans = run(jobs, 2, OTEL_TORCH_RUN_ID="same")
    assert ranks_by_trace(spans) == [(step, [0, 1]) for step in range(3) for _ in range(2)]
    assert len({(span["torch.run.id"], span["torch.run.attempt"]) for span in spans.of_kind("rank")}) == 2


def test_rank_with_tracing_off_stalls_nobody(jobs):
    spans = run(jobs, 3, UNTRACED=0)
    assert ranks_by_trace(spans) == [(step, [1, 2]) for step in range(3)]
    assert not spans.of_kind("step")


def test_large_job_splits_each_step_into_linked_traces(jobs):
    spans = run(jobs, 3, OTEL_TORCH_RANKS_PER_TRACE=2)
    assert ranks_by_trace(spans) == [(step, ranks) for step in range(3) for ranks in ([0, 1], [2])]
    first, second = (root for root in spans.of_kind("step") if root["torch.step"] == 1)
    assert first.links == [(second.trace_id, second.span_id)]
    assert second.links == [(first.trace_id, first.span_id)]


def test_live_group_beats_a_pods_variables(jobs):
    script = """
        import torch, torch.distributed as dist
        import otel_torch

        def work(rank, store):
            dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
            with otel_torch.step():
                dist.barrier()
            dist.destroy_process_group()

        if __name__ == "__main__":
            otel_torch.configure(directory="traces")
            store = f"file://{__file__}.store"
            torch.multiprocessing.start_processes(work, (store,), 2, start_method="fork")
    """
    jobs.run(script, env={"RANK": 0, "WORLD_SIZE": 1})
    spans = read_directory(jobs.directory / "traces")
    assert ranks_by_trace(spans) == [(0, [0, 1])]
    assert sorted(span["torch.local_rank"] for span in spans.of_kind("rank")) == [0, 1]


def test_start_up_costs_the_store_a_few_calls(jobs):
    script = """
        import torch.distributed as dist
        import otel_torch

        class Counting(dist.Store):
            values, calls = {}, 0
            def set(self, key, value):
                self.values[key] = value
            def get(self, key):
                return self.values[key]
            def compare_set(self, key, expected, value):
                Counting.calls += 1
                if self.values.get(key, b"") == expected:
                    self.values[key] = value
                return self.values[key]

        import torch.testing._internal.distributed.fake_pg
        store = Counting()
        dist.init_process_group("fake", store=store, rank=16_000, world_size=16_384)
        otel_torch.configure(directory="traces")
        for _ in range(50):
            with otel_torch.step():
                pass
        print(Counting.calls)
    """
    assert 0 < jobs.run(script).result <= 6
    root = read_directory(jobs.directory / "traces").of_kind("step")[0]
    assert (root.tree(), root["torch.rank"], len(root.links)) == ("step(rank)", 16_000, 2)


def test_slurm_job_names_the_run(monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_JOB_NAME", "pretrain")
    monkeypatch.setenv("SLURM_JOB_ID", "4711")
    otel_torch.configure(directory=tmp_path, print_summary=False)
    with otel_torch.span("work"):
        pass
    assert otel_torch.shutdown(60)
    assert read_directory(tmp_path).one("work")["torch.run.id"] == "pretrain-4711"
