"""The tools under comparison, each with its default settings. Each runs a round of steps, traced or not."""

import contextlib
import sys

import job


def plain(work, steps):
    for batch, target in work.batches(steps):
        work.learn(batch, target)


def sdk_provider():
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider()
    exporter = OTLPSpanExporter(endpoint=f"{job.ENDPOINT}/v1/traces")
    # Larger than its default, so that it is not made cheap by dropping spans.
    provider.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=100_000))
    return provider


def use_baseline():
    """Call it before otel_torch is imported."""
    sys.path.insert(0, job.BASELINE)
    import otel_torch

    assert otel_torch.__file__.startswith(job.BASELINE), otel_torch.__file__


def start_otel_torch():
    import otel_torch

    otel_torch.configure(endpoint=job.ENDPOINT, print_summary=False)
    return otel_torch


def flush_otel_torch(otel_torch):
    assert otel_torch.flush(60)
    stats = otel_torch.stats()
    counts = stats["destinations"]["otlp"]
    # The span of a garbage collection may have come since the flush, and be waiting.
    assert counts["delivered"] + counts["waiting"] == stats["recorded"] > 0, stats
    assert not stats["left_out"] and not stats["faults"], stats


class Untraced:
    def __init__(self, work):
        self.work = work

    def switched_on(self):
        """Outside the measured time."""
        return contextlib.nullcontext()

    def run(self, steps):
        plain(self.work, steps)


class OtelTorch(Untraced):
    def __init__(self, work):
        self.work, self.otel_torch = work, start_otel_torch()
        # Before any collective, so that they all have their sequence numbers.
        self.otel_torch.instrument()
        self.otel_torch.uninstrument()

    @contextlib.contextmanager
    def switched_on(self):
        self.otel_torch.instrument()
        plain(self.work, 5)  # the interpreter specialises the patched calls anew
        flush_otel_torch(self.otel_torch)
        yield
        self.otel_torch.uninstrument()

    def run(self, steps):
        plain(self.work, steps)
        flush_otel_torch(self.otel_torch)


class Baseline(OtelTorch):
    def __init__(self, work):
        use_baseline()
        super().__init__(work)


def by_hand(work, batches, numbers, step_span, span):
    for step in numbers:
        with step_span(step):
            with span("data"):
                batch, target = next(batches)
            with span("forward"):
                output = work.model(batch)
            with span("loss"):
                loss = work.criterion(output, target)
            with span("backward"):
                loss.backward()
            with span("optimizer"):
                work.optimizer.step()
            work.optimizer.zero_grad()


class OtelTorchByHand(Untraced):
    """The same seven spans from `step` and `span`, with no hooks."""

    def __init__(self, work):
        self.work, self.otel_torch = work, start_otel_torch()

    def run(self, steps):
        by_hand(self.work, self.work.batches(steps), range(steps), self.otel_torch.step, self.otel_torch.span)
        flush_otel_torch(self.otel_torch)


class Sdk(Untraced):
    """The seven spans that otel-torch makes of one process's step, with the attributes that each has."""

    def __init__(self, work):
        self.work, self.provider = work, sdk_provider()
        self.tracer = self.provider.get_tracer("benchmark")
        self.attributes = {"torch.rank": 0, "torch.node.id": 0, "torch.kind": "phase", "torch.clock": "host"}

    def run(self, steps):
        by_hand(self.work, self.work.batches(steps), range(steps), self.step, self.span)
        self.provider.force_flush()

    @contextlib.contextmanager
    def step(self, number):
        self.attributes["torch.step"] = number
        with self.span("step"), self.span("rank 0"):
            yield

    def span(self, name):
        return self.tracer.start_as_current_span(name, attributes=self.attributes)


class Profiler(Untraced):
    """Recording and stopping only: nothing is written."""

    def run(self, steps):
        from torch import profiler

        with profiler.profile(activities=[profiler.ProfilerActivity.CPU]):
            plain(self.work, steps)


class Torchtel(Untraced):
    """With our own provider: its set-up function looks for the cluster that it runs in."""

    def __init__(self, work):
        from opentelemetry import trace
        from torchtel import PyTorchInstrumentor

        self.work, self.provider, self.instrumentor = work, sdk_provider(), PyTorchInstrumentor()
        trace.set_tracer_provider(self.provider)

    @contextlib.contextmanager
    def switched_on(self):
        self.instrumentor.instrument(model=self.work.model)
        yield
        self.instrumentor.uninstrument()

    def run(self, steps):
        plain(self.work, steps)
        self.provider.force_flush()


class TraceMl(Untraced):
    """It cannot be switched off or flushed, so its untraced rounds carry some of its cost, in its favour."""

    def __init__(self, work):
        import traceml_ai

        self.work, self.traceml = work, traceml_ai
        traceml_ai.init(mode="auto")

    def run(self, steps):
        for batch, target in self.work.batches(steps):
            with self.traceml.trace_step(self.work.model):
                self.work.learn(batch, target)


ARMS = {
    "none": Untraced,
    "otel-torch": OtelTorch,
    "baseline": Baseline,
    "by-hand": OtelTorchByHand,
    "sdk": Sdk,
    "torch.profiler": Profiler,
    "torchtel": Torchtel,
    "traceml-ai": TraceMl,
}
