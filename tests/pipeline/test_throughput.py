import pytest
import torch
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from torch.utils.data import DataLoader

import otel_torch
from tests import simcuda
from tests.integrations.support import steps_of
from tests.support.device_jobs import DeviceJobs
from tests.support.training import Learner

TEXT, FEATURES, LABEL = torch.ones(16, dtype=torch.long), torch.ones(5), torch.tensor(1)


def counts(spans):
    return [(s.attributes.get("torch.samples"), s.attributes.get("torch.tokens")) for s in steps_of(spans)]


def time_first(samples):
    return torch.stack(samples, dim=1)


def packed(samples):
    return {"input_ids": torch.cat(samples)[None]}


@pytest.mark.parametrize(
    ("sample", "options", "expected"),
    [
        (FEATURES, {}, (4, None)),
        ((FEATURES, LABEL), {}, (4, None)),
        (LABEL, {}, (4, None)),
        (TEXT, {}, (4, 64)),
        ((TEXT, TEXT), {}, (4, 64)),
        ({"labels": LABEL, "input_ids": TEXT}, {}, (4, 64)),
        ((TEXT, LABEL), {}, (4, None)),
        (TEXT, {"collate_fn": torch.stack}, (4, 64)),
        (TEXT, {"collate_fn": time_first}, (None, 64)),
        (TEXT, {"collate_fn": packed}, (None, 64)),
        (torch.ones(3, 8, 8), {"collate_fn": list}, (None, None)),
        (FEATURES, {"batch_size": None}, (None, None)),
        ((torch.ones(6, 5), torch.ones(6)), {"batch_size": None}, (6, None)),
        ((torch.ones(6, 5), torch.ones(5)), {"batch_size": None}, (None, None)),
        ("text, so the model's inputs count", {}, (2, None)),
    ],
)
def test_what_shapes_say(instrumented, sample, options, expected):
    learner = Learner()
    for _ in DataLoader([sample] * 8, **{"batch_size": 4, **options}):
        learner.learn(torch.ones(2, 4))
    assert set(counts(instrumented())) == {expected}


def test_batches_add_up_within_a_step(instrumented):
    learner = Learner()
    for number, batch in enumerate(DataLoader(torch.ones(11, 4), batch_size=3)):
        learner.backward(batch)
        if number % 2:
            learner.optimizer.step()
    assert counts(instrumented()) == [(6, None), (5, None)]


def test_without_a_loader_a_batch_that_is_seen_twice_is_unknown(instrumented):
    learner = Learner()
    with otel_torch.step():
        for _ in range(3):
            learner.backward(torch.ones(2, 4))
    with otel_torch.step():
        (learner.model(torch.ones(2, 4)) + learner.model(torch.ones(2, 4))).sum().backward()
    assert counts(instrumented()) == [(6, None), (None, None)]


@pytest.mark.parametrize("sample_every", [1, 3])
def test_summary_report_and_metrics_agree(exported, tmp_path, sample_every):
    reader, learner = InMemoryMetricReader(), Learner()
    provider = MeterProvider([reader], shutdown_on_exit=False)
    settings = {"directory": tmp_path / "traces", "run_id": "rates", "print_summary": False}
    otel_torch.configure(meter_provider=provider, sample_every=sample_every, **settings)
    otel_torch.instrument()
    for batch in DataLoader(torch.ones(40, 4), batch_size=4):
        learner.learn(batch)
        otel_torch.record({"tokens": torch.tensor(100), "flops": 5e6, "peak_flops": 1e12})
    table = otel_torch.summary().as_dict()
    otel_torch.shutdown()
    report = otel_torch.load(tmp_path / "traces", run="rates")

    for rates in (report.report["throughput"], {key.split("/")[1]: value for key, value in table.items()}):
        assert rates["tokens_per_s"] == pytest.approx(25 * rates["samples_per_s"])
        assert rates["mfu"] == pytest.approx(rates["samples_per_s"] / 4 * 5e6 / 1e12, abs=1e-6)
    if sample_every == 1:
        times = report.steps["duration_ms"].to_pylist()
        assert report.report["throughput"]["samples_per_s"] == pytest.approx(4e3 * 8 / sum(times[2:]))
        assert table["throughput/samples_per_s"] == pytest.approx(4e3 * 9 / sum(times[1:]))
    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    points = {metric.name: metric.data.data_points[0] for metric in scope.metrics}
    assert [points[f"torch.{name}"].value for name in ("samples", "tokens", "flops")] == [40, 1000, 5e7]
    assert 0 < points["torch.mfu"].value < 1


@pytest.mark.parametrize("tokens", [None, float("nan"), -1])
def test_what_is_not_known_is_said_to_be_unknown(instrumented, tmp_path, tokens):
    learner = Learner()
    for batch in DataLoader(torch.ones(4, 4)):
        learner.learn(batch)
        otel_torch.record({"tokens": tokens, "flops": 1e6})
    instrumented()
    assert "samples/s, tokens/s unknown, MFU unknown." in str(otel_torch.summary())
    assert [key for key in otel_torch.summary().as_dict() if "throughput" in key] == [
        "throughput/samples_per_s"
    ]
    rates = otel_torch.load(tmp_path / "traces").report["throughput"]
    assert (rates["tokens_per_s"], rates["mfu"]) == (None, None)


@pytest.mark.simulator
def test_the_peak_comes_from_the_cards_name(jobs):
    script = """
        import torch, otel_torch
        cards = ["NVIDIA H100 PCIe", "NVIDIA A100-SXM4-40GB MIG 1g.5gb"]
        torch.cuda.get_device_name = lambda index: cards[index]
        otel_torch.instrument()
        for device in (0, 1):
            torch.cuda.set_device(device)
            torch.empty(1, device="cuda")
            with otel_torch.step():
                pass
    """
    steps = steps_of(DeviceJobs(jobs, simcuda.preload())(script).spans)
    assert [step.attributes.get("torch.peak_flops") for step in steps] == [756e12, None]


PARALLEL = """
    import json, torch, torch.distributed as dist, otel_torch
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader
    from torch import nn
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    class Summing(nn.Linear):
        def forward(self, x):
            dist.all_reduce(x.clone())
            return super().forward(x)

    def split(plan, **names):
        model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
        return plain(parallelize_module(model, init_device_mesh("cpu", (2,), **names), plan))

    def pipeline():
        model = nn.Linear(16, 16)
        stage = PipelineStage(model, dist.get_rank(), 2, torch.device("cpu"))
        schedule = ScheduleGPipe(stage, 2, loss_fn=nn.MSELoss())
        return model, lambda x: schedule.step(target=x) if dist.get_rank() else schedule.step(x)

    def plain(model):
        return model, lambda x: model(x).sum().backward()

    gathering = {"0": ColwiseParallel(output_layouts=Replicate())}
    summing = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    ways = {
        "ddp": lambda: plain(nn.parallel.DistributedDataParallel(Summing(16, 16))),
        "by_hand": lambda: plain(Summing(16, 16)),
        "unnamed_mesh": lambda: split(summing),
        "pipeline": pipeline,
        "named_mesh": lambda: split(gathering, mesh_dim_names=("tp",)),
    }
    dist.init_process_group("gloo")
    counted = {}
    for name, make in ways.items():
        reader = InMemoryMetricReader()
        otel_torch.configure(directory="traces", run_id=name, meter_provider=MeterProvider([reader]))
        otel_torch.instrument()
        model, learn = make()
        optimizer = torch.optim.SGD(model.parameters(), foreach=False)
        for batch in torch.utils.data.DataLoader(torch.ones(32, 16), batch_size=8):
            learn(batch)
            optimizer.step()
            otel_torch.record({"flops": 1e6, "peak_flops": 1e9})
        otel_torch.shutdown()
        metrics = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
        counted[name] = next(m.data.data_points[0].value for m in metrics if m.name == "torch.samples")
    print(json.dumps(counted))
"""


def test_a_batch_on_several_ranks_counts_once(jobs):
    ranks = jobs.ranks(2, PARALLEL)
    for name, batches in {"ddp": 2, "by_hand": 1, "unnamed_mesh": 1, "named_mesh": 1, "pipeline": 1}.items():
        assert sum(rank.result[name] for rank in ranks) == 32 * batches, name
        report = otel_torch.load(jobs.directory / "traces", run=name).report
        seconds = sum(step["duration_ms"] for step in report["slowest_steps"]) / 1e3
        assert len(report["slowest_steps"]) == 2
        assert report["throughput"]["samples_per_s"] == pytest.approx(2 * 8 * batches / seconds, rel=1e-3), (
            name
        )
        assert report["throughput"]["mfu"] == pytest.approx(2e6 * batches / seconds / 2e9, rel=1e-2), name
