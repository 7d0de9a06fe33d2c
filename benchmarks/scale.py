"""Sends a large simulated job through a real agent and gateway into a real Jaeger, and reports on it.

    python tests/backends/install
    python benchmarks/scale.py [--ranks 1024] [--steps 20] [--quick]

No model is trained: each rank's times are invented, in the form that a GPU job's spans have. From there on
all is the product's own: agreeing on ids, splitting steps into traces, encoding, sending and reporting.
It fails unless every span comes back and the report names the one slow rank.
"""

from __future__ import annotations

import argparse
import contextlib
import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from otel_torch._clocks.wall import WallClock
from otel_torch._cluster.identity import Identity
from otel_torch._cluster.placement import PROCESS_GROUP, Placement
from otel_torch._common import names
from otel_torch._common.names import Kind, Phase
from otel_torch._common.pacing import Pacer
from otel_torch._common.spans import SpanTemplate, Stream
from otel_torch._config.settings import Settings
from otel_torch._export.counters import DELIVERED
from otel_torch._export.encoding.limits import Limits
from otel_torch._export.encoding.protobuf_encoder import ProtobufEncoder
from otel_torch._export.otlp.client import Client
from otel_torch._export.otlp.endpoint import resolve_endpoint
from otel_torch._pipeline.assembler import TraceAssembler
from otel_torch._pipeline.batch_builder import BatchBuilder
from otel_torch._pipeline.trace_buffer import DeviceTimes
from otel_torch._recording.events import MARK, LoopEvent
from otel_torch._recording.live_span import LiveSpan
from otel_torch._recording.loop import this_thread
from otel_torch._recording.otel_span import RANK
from otel_torch._recording.tracer import Tracer
from otel_torch._steps.reader import LogReader
from tests.backends import programs
from tests.support.collector import Collector
from tests.support.jaeger import Jaeger
from tests.support.processes import PATIENCE

MS = 1_000_000
RANKS_PER_NODE = 8
BUCKETS = 4
PHASE_MS = {Phase.DATA: 5, Phase.FORWARD: 300, Phase.LOSS: 5, Phase.BACKWARD: 500, Phase.OPTIMIZER: 50}
ALL_REDUCE_MS = 10
STRAGGLER_MS = 100  # added to one rank's forward
QUEUE_NS = 200_000
TEMPO_TRACE_BYTES = 5_000_000
SLOWEST_SPANS_PER_S = 200
CLASSES = {
    Phase.FORWARD: {names.MODULE_CLASS: "Transformer"},
    Phase.LOSS: {names.MODULE_CLASS: "CrossEntropyLoss"},
    Phase.OPTIMIZER: {names.OPTIMIZER_CLASS: "AdamW"},
}
TEMPLATES = {name: SpanTemplate(name, Kind.PHASE, CLASSES.get(name, {})) for name in PHASE_MS}


class Rank:
    """One rank's tracer and pipeline, without their threads."""

    def __init__(self, number, world_size, settings, store):
        node, local_rank = divmod(number, RANKS_PER_NODE)
        os.environ["OTEL_RESOURCE_ATTRIBUTES"] = f"host.name=gpu-node-{node:04}"
        identity = Identity(settings)
        identity.join(store, Placement(number, world_size, local_rank, node, PROCESS_GROUP))
        self._pacer = Pacer()
        self._tracer = Tracer(settings, identity)
        reader = LogReader(self._tracer)
        self._builder = BatchBuilder(self._tracer, reader.ids, WallClock(), (), Counter(), self._pacer)
        self._assembler = TraceAssembler(reader, self._builder, self._pacer, drop=sys.exit)
        self._steps = 0
        self._encoder = ProtobufEncoder(Limits())
        self._compute_stream, self._nccl_stream = (Stream(f"cuda:{local_rank}", number) for number in (0, 3))
        group = {names.COLLECTIVE_GROUP: "0", names.COLLECTIVE_GROUP_SIZE: world_size}
        self._all_reduce = SpanTemplate(
            "all_reduce", Kind.COLLECTIVE, {names.COLLECTIVE_OP: "all_reduce", **group}
        )

    def step(self, phases, buckets):
        """Record a step from its spans' starts and ends, and give its batch and its request."""
        log = self._tracer.log
        rank = self._span(RANK, None, phases[Phase.DATA][0], phases[Phase.OPTIMIZER][1])
        rank.batches = ((("input_ids", (8, 4096), True),),)
        log.append(LoopEvent(MARK, None, this_thread.loop, rank))
        for name, times in phases.items():
            log.append(phase := self._span(TEMPLATES[name], rank, *times))
            for index, times in enumerate(buckets if name == Phase.BACKWARD else ()):
                sequence = self._steps * BUCKETS + index
                attributes = {names.COLLECTIVE_SEQUENCE: sequence, names.COLLECTIVE_BYTES: 2**25}
                log.append(self._span(self._all_reduce, phase, *times, attributes))
        self._steps += 1
        self._assembler.collect(flushing=True)
        batch = self._builder.batches.pop()
        (request,) = self._encoder.documents([batch], sys.maxsize, self._pacer)
        return batch, request

    def _span(self, template, parent, start, end, attributes=None):
        span = LiveSpan(template, start)
        span.parent, span.end_ns = parent, end
        on_host = start - QUEUE_NS, end - QUEUE_NS
        stream = self._nccl_stream if template is self._all_reduce else self._compute_stream
        span.device_times = DeviceTimes(start, end, None, None, attributes, stream, *on_host)
        return span


def invent_step(starts, straggler, dice):
    """Each rank's phases and gradient buckets. A bucket's all-reduce ends once the last rank has entered."""

    def about(ms):
        return int(ms * MS * dice.gauss(1, 0.01))

    ranks = []
    for rank, now in enumerate(starts):
        phases = {}
        for name in (Phase.DATA, Phase.FORWARD, Phase.LOSS):
            extra = STRAGGLER_MS if (rank, name) == (straggler, Phase.FORWARD) else 0
            phases[name] = now, (now := now + about(PHASE_MS[name] + extra))
        entered = [now := now + about(PHASE_MS[Phase.BACKWARD] / BUCKETS) for _ in range(BUCKETS)]
        ranks.append((phases, entered))
    ends = [max(entered[i] for _, entered in ranks) + ALL_REDUCE_MS * MS for i in range(BUCKETS)]
    for phases, _ in ranks:
        phases[Phase.BACKWARD] = phases[Phase.LOSS][1], ends[-1]
        phases[Phase.OPTIMIZER] = ends[-1], ends[-1] + about(PHASE_MS[Phase.OPTIMIZER])
    return [(phases, list(zip(entered, ends, strict=True))) for phases, entered in ranks]


@dataclass
class Sent:
    span_ids: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # by trace
    trace_bytes: Counter[str] = field(default_factory=Counter)
    gzipped_bytes: int = 0

    @property
    def spans(self):
        return sum(map(len, self.span_ids.values()))


def send_job(endpoint, world_size, steps, straggler):
    """A request for each rank and step, as when steps take a second or more."""
    from torch.distributed import HashStore

    settings, store = Settings(endpoint=endpoint, service_name="simulated", run_id="scale"), HashStore()
    ranks = [Rank(number, world_size, settings, store) for number in range(world_size)]
    # The job lies in the past, as every finished span does.
    sent, dice, starts = Sent(), random.Random(0), [time.monotonic_ns() - 2000 * MS * steps] * world_size
    with contextlib.closing(Client(resolve_endpoint(settings))) as client:
        for _ in range(steps):
            times, requests = invent_step(starts, straggler, dice), []
            starts = [phases[Phase.OPTIMIZER][1] for phases, _ in times]
            for rank, own in zip(ranks, times, strict=True):
                batch, request = rank.step(*own)
                outcome = client.deliver(request.content, request.spans, wait=lambda _: False)
                require(outcome and outcome.counts[DELIVERED] == request.spans, "the agent refused spans")
                trace_id = f"{batch.trace_id:032x}"
                sent.span_ids[trace_id].update(f"{span.span_id:016x}" for span in batch.spans)
                sent.trace_bytes[trace_id] += len(request.content)
                requests.append(request.content)
            for first in range(0, world_size, RANKS_PER_NODE):
                sent.gzipped_bytes += len(
                    gzip.compress(b"".join(requests[first : first + RANKS_PER_NODE]), 6)
                )
    return sent


def read_back(jaeger, sent):
    for trace_id, span_ids in sent.span_ids.items():
        spans = jaeger.trace(trace_id)
        require({span.span_id for span in spans} == span_ids, f"trace {trace_id} is not whole")
        (root,) = (span for span in spans if span.parent is None)
        require(root.links, "a split step's root has no links")
        require(all(span in sent.span_ids[trace] for trace, span in root.links), "a link leads nowhere")


def report(jaeger, world_size, steps, straggler):
    argv = [sys.executable, "-m", "otel_torch", "report", jaeger.query_url, "--json"]
    found = json.loads(subprocess.run(argv, stdout=subprocess.PIPE, check=True).stdout)
    require((found["steps"], found["ranks"]) == (steps, list(range(world_size))), "the report is not whole")
    findings = [(finding["kind"], finding["ranks"], finding["phase"]) for finding in found["findings"]]
    require(findings == [("straggler", [straggler], Phase.FORWARD)], f"the report found {findings}")
    return found["findings"][0]["message"]


def require(condition, complaint):
    if not condition:
        sys.exit(f"FAILED: {complaint}")


def cpu_seconds(server):
    fields = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def measure(directory, stack, world_size, steps):
    def started(server):
        stack.callback(server.kill)
        return server.start()

    jaeger = started(Jaeger(directory / "jaeger"))
    gateway = started(Collector("gateway", jaeger, directory / "gateway"))
    agent = started(Collector("agent", gateway, directory / "agent"))
    servers = {"agent": agent, "gateway": gateway, "Jaeger": jaeger}
    idle = {name: cpu_seconds(server) for name, server in servers.items()}
    straggler = world_size * 2 // 3

    began = time.monotonic()
    sent = send_job(agent.http_endpoint, world_size, steps, straggler)
    deadline = time.monotonic() + PATIENCE + sent.spans / SLOWEST_SPANS_PER_S
    while agent.queued() or gateway.queued():
        require(time.monotonic() < deadline, f"the queues did not drain:\n{gateway.log}")
        time.sleep(1)
    print(f"{world_size:,} simulated ranks, {steps} steps, rank {straggler} slow by {STRAGGLER_MS} ms")
    print(
        f"{sent.spans:,} spans in {len(sent.span_ids):,} traces, stored in {time.monotonic() - began:.0f} s"
    )
    largest, size = max(sent.trace_bytes.values()), sent.trace_bytes.total() / sent.spans
    require(largest < TEMPO_TRACE_BYTES, "a trace is too large for Tempo")
    print(f"bytes a span: {size:.0f}, gzipped by node {sent.gzipped_bytes / sent.spans:.0f}")
    print(f"largest trace: {largest / 1000:.0f} kB")
    rates = {
        name: sent.spans / max(cpu_seconds(server) - idle[name], 0.01) for name, server in servers.items()
    }
    print("spans a CPU second:", ", ".join(f"{name} {rate:,.0f}" for name, rate in rates.items()))

    jaeger.stop()
    stored = sum(path.stat().st_blocks * 512 for path in jaeger.data.rglob("*"))
    print(f"bytes a span on Jaeger's disk: {stored / sent.spans:.0f}")
    read_back(jaeger.start(), sent)
    print("every span was read back")
    began = time.monotonic()
    message = report(jaeger, world_size, steps, straggler)
    print(f"report, in {time.monotonic() - began:.0f} s: {message}\n")
    print_sizing(sent.spans / steps / world_size, size, sent.gzipped_bytes / sent.spans, rates)


def print_sizing(spans_per_rank, size, gzipped_size, rates):
    print("At one exported step a second, in proportion:\n")
    print("| Ranks | Spans/s | Agents to gateway | OTLP a day | Gateway cores | Jaeger cores |")
    print("|--:|--:|--:|--:|--:|--:|")
    for ranks in (64, 256, 1024, 4096, 16384):
        spans = ranks * spans_per_rank
        traffic = f"{spans * gzipped_size / 1e6:.2f} MB/s | {spans * size * 86400 / 1e9:,.0f} GB"
        cores = f"{spans / rates['gateway']:.2f} | {spans / rates['Jaeger']:.1f}"
        print(f"| {ranks:,} | {spans:,.0f} | {traffic} | {cores} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--quick", action="store_true", help="only see that it runs, with 72 ranks")
    arguments = parser.parse_args()
    if arguments.ranks <= Settings.ranks_per_trace or arguments.steps < 10:
        parser.error(f"it takes more than {Settings.ranks_per_trace} ranks, and 10 steps or more")
    require(programs.JAEGER.exists() and programs.COLLECTOR.exists(), "run tests/backends/install first")
    size = (72, 12) if arguments.quick else (arguments.ranks, arguments.steps)
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        measure(Path(directory), stack, *size)


if __name__ == "__main__":
    main()
