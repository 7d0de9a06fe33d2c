"""DDP, FSDP2, tensor parallel and pipelines on two real gloo ranks."""

import re
from collections import Counter
from pathlib import Path

import pytest

from tests.hooks.collectives.support import assert_all_pair_up, collectives, paired, said
from tests.support.processes import ROOT, Jobs
from tests.support.traces import read_directory

FSDP2 = ["fsdp2", "fsdp2_instrumented_late"]
PIPELINES = ["gpipe", "1f1b_fed_on_one_rank"]
WORKLOADS = ["ddp", "ddp_with_comm_hook", "tensor_parallel", *FSDP2, *PIPELINES]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Gives a workload's spans, and what each rank says of it."""
    jobs = Jobs(tmp_path_factory.mktemp("workloads"))
    try:
        ranks = jobs.ranks(2, Path(__file__).with_name("workloads.py"), env={"TORCH_FR_BUFFER_SIZE": 2000})
    finally:
        jobs.close()
    return lambda name: (read_directory(jobs.directory / name), [rank.result[name] for rank in ranks])


def last_step(spans, rank):
    return spans.named(f"rank {rank}")[-1]


@pytest.mark.parametrize("workload", WORKLOADS)
def test_spans_are_the_calls_that_torch_made_and_training_is_untouched(trained, workload):
    spans, results = trained(workload)

    for rank, result in enumerate(results):
        assert result["traced"] == result["untraced"]
        profiled = Counter(re.sub("c10d::|_base|_", "", name) for name in result["operators"])
        assert Counter(span.name.replace("_", "") for span in collectives(spans, rank)) == profiled
        assert [span["torch.step"] for span in spans.named(f"rank {rank}")] == [0, 1, 2]
    assert_all_pair_up(spans)
    for members in paired(spans).values():
        assert len({span.attributes.get("torch.step") for span in members}) == 1
    assert not [span for span in spans if span.error or span.attributes.get("torch.timing") == "launch_only"]


@pytest.mark.parametrize(
    ("workload", "rank", "tree"),
    [
        ("ddp", 0, "data, forward, backward(all_reduce, all_reduce, all_reduce, all_reduce), optimizer"),
        (
            "tensor_parallel",
            1,
            "data, forward(all_reduce, all_reduce, all_reduce), backward(all_reduce, all_reduce), optimizer",
        ),
        ("gpipe", 0, "data, forward, send, forward, send, recv, backward, recv, backward, optimizer"),
        (
            "1f1b_fed_on_one_rank",
            1,
            "recv, forward, loss, backward, send, recv, forward, loss, backward, send, optimizer",
        ),
    ],
)
def test_collectives_lie_in_their_phases(trained, workload, rank, tree):
    spans, _ = trained(workload)
    assert last_step(spans, rank).tree() == f"rank {rank}({tree})"


def test_ddps_all_reduces_end_within_backward(trained):
    spans, _ = trained("ddp")
    assert all(span.end <= span.parent.end for span in spans.named("all_reduce"))


@pytest.mark.parametrize("workload", FSDP2)
def test_fsdp2_collectives_name_the_layer_that_they_serve(trained, workload):
    spans, _ = trained(workload)
    _, forward, backward, _ = last_step(spans, 0).children

    def served(phase, name):
        return [span.attributes.get("torch.module.path") for span in phase.children if span.name == name]

    # The first block prefetches the last.
    assert served(forward, "all_gather") == [None, "blocks.0", "blocks.2", "blocks.1"]
    assert served(backward, "all_gather") == ["blocks.2", "blocks.1", "blocks.0"]
    assert len(served(backward, "reduce_scatter")) == 4
    layers = {
        (span.attributes.get("torch.module.path"), span["torch.module.class"], said(span, "bytes") // 4)
        for span in spans.of_kind("collective")
    }
    assert layers == {
        (None, "Model", 8 * 8 + 8),
        *((f"blocks.{index}", "Block", 17 * hidden + 8) for index, hidden in enumerate((8, 16, 32))),
    }


def test_a_mesh_over_the_whole_job_names_its_dimension(trained):
    spans, _ = trained("fsdp2")
    assert {said(span, "mesh_dim") for span in spans.of_kind("collective")} == {"dp"}


def test_the_last_stages_evaluation_keeps_its_last_loss(exported):
    import torch

    import otel_torch

    otel_torch.instrument(skip=["gc"])
    model, criterion, x = torch.nn.Linear(2, 2), torch.nn.MSELoss(), torch.ones(2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        criterion(model.train()(x), x).backward()
        optimizer.step()
        with torch.no_grad():
            criterion(model.eval()(x), x)

    assert exported().named("eval")[0].tree() == "eval(rank 0(forward, loss))"


def test_the_fsdp2_example(jobs):
    first, _ = jobs.ranks(
        2,
        ROOT / "examples" / "fsdp2.py",
        "--steps",
        11,
        "--layers",
        2,
        env={"LOCAL_WORLD_SIZE": 2, "OTEL_TORCH_SKIP": "gc"},
    )
    spans = read_directory(jobs.directory / "traces")

    before, after = map(float, re.findall(r"loss ([\d.]+)", first.stdout))
    assert after < before
    assert len(spans.named("step")) == 11
    assert_all_pair_up(spans)
    assert [span.name for span in last_step(spans, 1).children] == [
        "data",
        "forward",
        "loss",
        "backward",
        "optimizer",
    ]
    paths = {span.attributes.get("torch.module.path") for span in spans.named("reduce_scatter")}
    assert paths == {None, "layers.0", "layers.1"}
