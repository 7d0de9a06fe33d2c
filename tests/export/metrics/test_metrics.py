import random

import pytest
import torch
from opentelemetry.sdk.metrics import AlwaysOnExemplarFilter, Histogram, MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.metrics.view import ExponentialBucketHistogramAggregation

import otel_torch
from tests.support.otlp_server import Answer, OtlpServer
from tests.support.traces import read_directory


class Meters:
    """An application's meter provider."""

    def __init__(self, aggregation=None, **options):
        self._reader = InMemoryMetricReader(preferred_aggregation=aggregation)
        self.provider = MeterProvider([self._reader], shutdown_on_exit=False, **options)

    def collect(self):
        (resource,) = self._reader.get_metrics_data().resource_metrics
        (scope,) = resource.scope_metrics
        return {metric.name: metric for metric in scope.metrics}


def points(metric, *keys):
    return {tuple(point.attributes[key] for key in keys): point for point in metric.data.data_points}


def seconds(spans):
    return pytest.approx(sum(span.ms for span in spans) / 1e3)


@pytest.fixture
def start(tmp_path):
    def start(meters, **settings):
        settings = {"directory": tmp_path, "run_id": tmp_path.name, "print_summary": False, **settings}
        otel_torch.configure(meter_provider=meters.provider, **settings)
        otel_torch.instrument(skip=["gc", "compile"])
        return meters

    yield start
    faults = otel_torch.stats()["faults"]
    otel_torch.uninstrument()
    otel_torch.shutdown()
    assert not faults


def test_durations_are_those_of_the_spans(start, train, tmp_path):
    meters, probe = start(Meters()), torch.nn.Linear(4, 1)
    train(3, inside=lambda: [probe(torch.ones(4)) for _ in range(20)])
    for batch in torch.utils.data.DataLoader(torch.ones(2, 4)):
        with torch.no_grad():
            probe.eval()(batch)
    assert otel_torch.flush(60)

    metrics, spans = meters.collect(), read_directory(tmp_path)
    for kind, count in (("step", 3), ("eval", 1)):
        (point,) = metrics[f"torch.{kind}.duration"].data.data_points
        assert (point.count, point.sum, point.attributes) == (
            count,
            seconds(spans.of_kind(kind)),
            {"torch.rank": 0},
        )
    phases = points(metrics["torch.phase.duration"], "torch.pass", "torch.phase")
    assert {key: point.count for key, point in phases.items()} == {
        **{("step", phase): 3 for phase in ("data", "forward", "backward", "optimizer")},
        **{("eval", phase): 1 for phase in ("data", "forward")},
    }
    assert phases["step", "forward"].sum == seconds(
        s for s in spans.named("forward") if "torch.step" in s.attributes
    )
    assert {metric.unit for name, metric in metrics.items() if name.endswith("duration")} == {"s"}
    bounds = phases["step", "data"].explicit_bounds
    assert (bounds[0], bounds[-1]) == (0.0001, 500)


def test_a_step_of_many_spans_is_one_measurement_for_each_phase(start, train):
    meters, probe = start(Meters()), torch.nn.Identity()

    def inside():
        for _ in range(300):
            probe(None)
        otel_torch.flush(60)  # so that the step comes in several batches

    train(1)
    train(2, inside)
    assert otel_torch.flush(60)
    forward = points(meters.collect()["torch.phase.duration"], "torch.phase")["forward",]
    assert forward.count == 3
    assert forward.sum == pytest.approx(otel_torch.summary().as_dict()["forward/total_ms"] / 1e3)


def test_a_closure_is_not_the_optimizers_time(start, tmp_path):
    meters, model = start(Meters()), torch.nn.Linear(4, 1)
    torch.optim.SGD(model.parameters(), 0.1).step(lambda: model(torch.ones(4)).sum().backward())
    assert otel_torch.flush(60)
    phases = points(meters.collect()["torch.phase.duration"], "torch.phase")
    assert len(phases) == 3
    assert sum(point.sum for point in phases.values()) == seconds(read_directory(tmp_path).named("optimizer"))


def test_every_step_counts_and_exemplars_lead_to_exported_spans(start, train, tmp_path):
    meters = start(Meters(), sample_every=10)
    train(25)
    assert otel_torch.flush(60)

    metrics, ranks = meters.collect(), read_directory(tmp_path).of_kind("rank")
    assert len(ranks) < 25
    for point in (
        *metrics["torch.step.duration"].data.data_points,
        *metrics["torch.phase.duration"].data.data_points,
    ):
        assert point.count == 25
        led_to = {(f"{exemplar.trace_id:032x}", f"{exemplar.span_id:016x}") for exemplar in point.exemplars}
        assert led_to and led_to <= {(span.trace_id, span.span_id) for span in ranks}


def test_names_and_runs_add_no_series(start, train):
    meters, sizes = Meters(), []
    for run in range(3):
        start(meters, run_id=f"sweep {run}")
        for number in range(1 + 5 * run):
            with otel_torch.span(f"item {run} {number}"):
                train(1)
        assert otel_torch.flush(60)
        # Memory has its two series from the first reading on, whenever that comes.
        found = [metric for name, metric in meters.collect().items() if not name.startswith("torch.memory.")]
        sizes.append(sum(len(metric.data.data_points) for metric in found))
    assert sizes[0] == sizes[1] == sizes[2]


def test_exemplars_leave_the_random_stream_alone(start, train):
    exponential = {Histogram: ExponentialBucketHistogramAggregation()}
    meters = start(Meters(exponential, exemplar_filter=AlwaysOnExemplarFilter()))
    state = random.getstate()
    train(30)
    assert otel_torch.flush(60)
    assert meters.collect()["torch.step.duration"].data.data_points[0].exemplars
    assert random.getstate() == state

    for _ in range(2):
        meters.provider.get_meter("application").create_counter("its.own").add(1)
    assert random.getstate() != state


def test_drops_and_queue_survive_new_settings_and_shutdown(start, train):
    meters = Meters()
    with OtlpServer() as server:
        server.default = Answer(400)
        start(meters, **server.settings)
        train(2)
        assert not otel_torch.flush(60)
        refused = otel_torch.stats()["recorded"]

        server.default = Answer(503)
        start(meters, **server.settings)
        train(1)
        assert not otel_torch.flush(0.2)
        queued = points(
            meters.collect()["otel_torch.spans.queued"], "otel_torch.destination", "otel_torch.state"
        )
        later = otel_torch.stats()["recorded"]
        assert queued["otlp", "waiting"].value + queued["otlp", "spooled"].value == later > 0
        server.recover()
        assert otel_torch.shutdown(60)

    def values(name, *keys):
        return {key: point.value for key, point in points(meters.collect()[name], *keys).items()}

    where = "otel_torch.destination"
    assert values("otel_torch.spans.recorded", "torch.rank") == {(0,): refused + later}
    assert values("otel_torch.spans.dropped", where, "otel_torch.reason") == {("otlp", "refused"): refused}
    assert values("otel_torch.spans.delivered", where) == {("otlp",): later, ("files",): refused + later}
    assert set(values("otel_torch.spans.queued", where, "otel_torch.state").values()) == {0}


def test_collectives_reach_a_global_provider_set_after_us(jobs):
    script = """
        import json, sys
        import torch, torch.distributed as dist
        import otel_torch

        otel_torch.configure(directory="traces", sample_every=100)
        otel_torch.instrument()
        dist.init_process_group("gloo")
        with otel_torch.step():
            pass
        otel_torch.flush(60)
        assert "opentelemetry.sdk.metrics" not in sys.modules

        from opentelemetry import metrics
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader

        reader = InMemoryMetricReader()
        metrics.set_meter_provider(MeterProvider([reader]))
        for _ in range(3):
            with otel_torch.step():
                dist.all_reduce(torch.ones(10))
                dist.all_reduce(torch.ones(15))
        otel_torch.shutdown(60)
        (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
        found = {
            metric.name: [(dict(point.attributes), point.value) for point in metric.data.data_points]
            for metric in scope.metrics if "collective" in metric.name
        }
        print(json.dumps([found, otel_torch.summary().as_dict()["all_reduce/total_ms"]]))
    """
    for rank, process in enumerate(jobs.ranks(2, script)):
        found, total_ms = process.result
        attributes = {"torch.rank": rank, "torch.collective.op": "all_reduce"}
        assert found["torch.collective.calls"] == [[attributes, 6]]
        assert found["torch.collective.io"] == [[attributes, 3 * 25 * 4]]
        assert sum(value for _, value in found["torch.collective.time"]) == pytest.approx(total_ms / 1e3)
