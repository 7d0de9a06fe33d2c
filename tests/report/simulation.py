"""A seeded simulation of synchronous training that gives the spans a traced job would.

Each rank runs a program against its own clock, and a collective completes only once all its members have
launched it. So nobody writes waiting in: it appears where it does in a real job, on the innocent ranks.
"""

import random
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass

from tests.report.otlp import EPOCH, MS, otlp_span

# Shares of a step's compute.
_SHARES = {"data": 0.04, "forward": 0.30, "backward": 0.56, "optimizer": 0.08, "other": 0.02}
_PARTS = 2  # layers, gradient buckets or microbatches
_PARTS_ON_STREAMS = 6
_STALL_TIMEOUT = 120_000 * MS
_STACK = (
    '  File "/job/train.py", line 40, in main\n    loop()\n  File "/job/train.py", line 12, in {}\n    x\n'
)


@dataclass
class _Span:
    id: int
    parent: int
    name: str
    kind: str
    start: float
    values: dict
    end: float | None = None


class _Call:
    def __init__(self, size):
        self.size, self.launches, self.end = size, [], None


class Simulation:
    def __init__(self, job, exports=True):
        self.job, self.exports = job, exports
        self.calls = {}
        self.random = random.Random(f"{job.seed} {job.run_id} {job.attempt}")
        self.trace_ids = defaultdict(lambda: self.random.getrandbits(128))

    def run(self):
        ranks = self.ranks = [_Rank(self, rank) for rank in range(self.job.ranks)]
        running = {rank: rank.train() for rank in ranks}
        moved = True
        while moved:
            moved = False
            for rank, program in list(running.items()):
                while rank in running and (rank.awaited is None or rank.awaited.end is not None):
                    moved, rank.awaited = True, next(program, None)
                    if rank.awaited is None:
                        del running[rank]
        for rank in running:
            rank.stall()
        return {rank.rank: rank.exported for rank in ranks}

    def launch(self, key, size, time, scale):
        call = self.calls.setdefault(key, _Call(size))
        call.launches.append(time)
        if len(call.launches) == size:
            call.end = max(call.launches) + self.job.step_ms * MS * self.random.uniform(0.02, 0.03) * scale
        return call


class _Rank:
    def __init__(self, simulation, rank):
        job = self.job = simulation.job
        self.simulation, self.rank = simulation, rank
        self.random = random.Random(f"{job.seed} rank {rank}")
        self.replicas = job.ranks // len(job.stage_loads)
        self.stage = rank // self.replicas
        self.speed = job.stage_loads[self.stage] * self.random.lognormvariate(0, job.noise / 3)
        self.now = self.random.uniform(0, 50 * MS)
        self.zero = EPOCH + int((job.start_s * 1000 + job.offset_ms(rank)) * MS)
        self.open, self.spans, self.exported, self.lengths = [], [], [], []
        self.unsampled, self.unsampled_children = [], Counter()
        self.sequences = Counter()
        self.awaited = self.last_call = self.queued = None

    def train(self):
        job = self.job
        for self.step in range(job.first_step, job.first_step + job.steps):
            tokens = round(512 * (1 + job.uneven_batches * self.random.uniform(-1, 1)))
            self.load = tokens / 512
            shape = {"torch.batch.shape": [8, tokens]} if job.shapes else {}
            self.begin(
                f"rank {self.rank}",
                "rank",
                {"torch.pass": "step", **shape, **job.values(self.rank, self.step)},
            )
            if self.strikes("die"):
                return
            if self.stage == 0:
                yield from self.phase("data")
            yield from getattr(self, job.style)()
            yield from self.phase("optimizer")
            yield from self.work("other")
            for cause, ms in self.pauses(lambda cause: cause != "eval"):
                self.begin(cause, "pause", {"torch.pause.cause": cause})
                self.now += ms * MS
                self.end()
            self.export(self.end(), "step")
            for _, ms in self.pauses(lambda cause: cause == "eval"):
                self.begin(f"rank {self.rank}", "rank", {"torch.pass": "eval"})
                self.begin("forward", "phase")
                self.now += ms * MS
                self.end()
                self.export(self.end(), "eval")
        if job.totals and self.unsampled:
            first, last = self.unsampled[0], self.unsampled[-1]
            self.spans = [_Span(2, 0, "unsampled", "unsampled", first.start, self.totals(), last.end)]
            self.export(None, "unsampled")

    def ddp(self):
        yield from self.phase("forward")
        self.begin("backward", "phase")
        buckets = []
        for _ in range(_PARTS):
            yield from self.work("backward", _PARTS)
            if not self.strikes("skip"):
                buckets.append(self.launch("all_reduce", "0", self.job.ranks))
        for bucket in buckets:
            yield from self.wait(*bucket)
        self.end()
        if self.strikes("skip"):
            yield from self.wait(*self.launch("barrier", "0", self.job.ranks))

    def fsdp(self):
        for phase in ("forward", "backward"):
            self.begin(phase, "phase")
            for _ in range(_PARTS):
                yield from self.wait(*self.launch("all_gather", "0", self.job.ranks))
                yield from self.work(phase, _PARTS)
                if phase == "backward" and not self.strikes("skip"):
                    yield from self.wait(*self.launch("reduce_scatter", "0", self.job.ranks))
            self.end()

    def ddp_on_streams(self):
        yield from self.phase("forward")
        self.begin("backward", "phase")
        for _ in range(_PARTS_ON_STREAMS):
            yield from self.work("backward", _PARTS_ON_STREAMS)
            bucket = yield from self.enqueue("all_reduce")
        yield from self.wait(*bucket)
        self.end()

    def fsdp_on_streams(self):
        """Each layer's parameters are gathered while the layer before it computes."""
        for phase in ("forward", "backward"):
            self.begin(phase, "phase")
            call = yield from self.enqueue("all_gather")
            for layer in range(1, _PARTS_ON_STREAMS + 1):
                yield from self.wait(*call)
                if layer < _PARTS_ON_STREAMS:
                    call = yield from self.enqueue("all_gather")
                yield from self.work(phase, _PARTS_ON_STREAMS)
                if phase == "backward":
                    gradients = yield from self.enqueue("reduce_scatter")
            if phase == "backward":
                yield from self.wait(*gradients)
            self.end()

    def enqueue(self, op):
        """NCCL's stream runs one call at a time, and a span starts when its call does."""
        computing = self.now
        if self.queued:
            yield from self.wait(*self.queued)
        self.queued = self.launch(op, "0", self.job.ranks)
        self.queued[1].values["torch.device.stream"] = 20
        self.now = computing
        return self.queued

    def pipeline(self):
        neighbours, count = [self.rank - self.replicas, self.rank + self.replicas], self.job.microbatches
        for phase, (source, target) in (("forward", neighbours), ("backward", neighbours[::-1])):
            for _ in range(count):
                yield from self.exchange(("recv", source))
                yield from self.phase(phase, count)
                yield from self.exchange(("send", target))
        yield from self.reduce_gradients()

    def one_f_one_b(self):
        """Megatron's schedule. A send and a receive with one peer are one kernel, and share their times."""
        before, after, count = self.rank - self.replicas, self.rank + self.replicas, self.job.microbatches
        ahead = min(len(self.job.stage_loads) - self.stage - 1, count)
        yield from self.exchange(("recv", before))
        for turn in range(count + ahead):
            if turn < count:
                yield from self.microbatch("forward", turn)
            forward = [("send", after)] * (turn < count)
            following = [("recv", before)] * (turn + 1 < count)
            if turn < ahead:
                yield from self.exchange(*forward)
                yield from self.exchange(*following)
            else:
                yield from self.exchange(*forward, ("recv", after))
                yield from self.microbatch("backward", turn - ahead)
                yield from self.exchange(("send", before), *following)
        yield from self.reduce_gradients()

    def microbatch(self, phase, number):
        """All stages of one replica see the same sequences."""
        replica = self.rank % self.replicas // self.job.tensor_parallel
        draw = random.Random(f"{self.job.seed} {self.step} {replica} {number}")
        self.load = 1 + self.job.uneven_batches * (draw.expovariate(1) - 1)
        yield from self.phase(phase, self.job.microbatches)

    def exchange(self, *calls):
        scale, start = _PARTS / self.job.microbatches, self.now
        launched = [self.launch(op, "0", 2, peer, scale) for op, peer in calls if 0 <= peer < self.job.ranks]
        for call in launched:
            yield from self.wait(*call)
        overlap = self.job.jitter_ms * MS
        for _, span in launched if self.job.style == "one_f_one_b" else ():
            span.start, span.end = start - overlap, self.now + overlap

    def reduce_gradients(self):
        width = self.job.tensor_parallel
        if self.replicas > width:
            group = str(1 + self.stage * width + self.rank % width)
            yield from self.wait(*self.launch("all_reduce", group, self.replicas // width))

    def strikes(self, what):
        return self.job.hang == (self.rank, self.step, what)

    def pauses(self, wanted):
        due = (pause for pause in self.job.pauses if self.rank in pause.ranks_in(self.step))
        return [(pause.phase, pause.ms) for pause in due if wanted(pause.phase)]

    def phase(self, name, parts=1):
        self.begin(name, "phase")
        width = self.job.tensor_parallel
        if width > 1 and name.endswith("ward"):
            for _ in range(_PARTS):
                yield from self.work(name, parts * _PARTS)
                group = f"tensor {self.rank // width}"
                yield from self.wait(*self.launch("all_reduce", group, width, scale=0.2 / parts))
        else:
            yield from self.work(name, parts)
        self.end()

    def work(self, phase, parts=1):
        job = self.job
        if self.strikes(phase):
            self.last_call = self.last_call and (*self.last_call[:3], False)
            yield _Call(1)
        ms = job.step_ms * _SHARES[phase] * self.speed * (self.load if phase.endswith("ward") else 1)
        ms = (ms + job.data_ms * (phase == "data")) * self.random.lognormvariate(0, job.noise)
        if self.step == job.first_step:
            ms *= self.random.uniform(2, 6)
        ms += sum(
            d.ms_in(self.step) for d in job.delays if d.phase == phase and self.rank in d.ranks_in(self.step)
        )
        self.now += ms * MS / parts
        if self.random.random() < job.spikes:
            self.now += min(self.random.paretovariate(1.7), 40) * MS

    def launch(self, op, group, size, peer=None, scale=1):
        pair = () if peer is None else (self.rank, peer) if op == "send" else (peer, self.rank)
        sequence = self.sequences[group, pair]
        self.sequences[group, pair] += 1
        values = {"op": op, "group": group, "group_size": size, "sequence": sequence, "bytes": 2**24}
        values |= {} if peer is None else {"peer": peer}
        self.begin(op, "collective", {f"torch.collective.{key}": value for key, value in values.items()})
        self.last_call = op, group, sequence, True
        return self.simulation.launch((group, pair or op, sequence), size, self.now, scale), self.open.pop()

    def wait(self, call, span):
        yield call
        span.end = span.end or call.end + self.random.expovariate(1 / 50_000)
        self.now = max(self.now, span.end)

    def begin(self, name, kind, values=()):
        parent = self.open[-1].id if self.open else 1
        self.open.append(_Span(self.random.getrandbits(63) + 2, parent, name, kind, self.now, dict(values)))
        self.spans.append(self.open[-1])
        self.now += 2000

    def end(self):
        self.now += 2000
        self.open[-1].end = self.now
        return self.open.pop()

    def stall(self):
        values = {
            "torch.stall.open_spans": [span.name for span in self.open],
            "code.stacktrace": _STACK.format("stuck" if self.job.hang[0] == self.rank else "loop"),
        }
        names = ("op", "group", "sequence", "pending")
        values |= {
            f"torch.stall.collective.{k}": v for k, v in zip(names, self.last_call or (), strict=False)
        }
        for report in (1, 3):
            self.begin("stall", "stall", values)
            self.spans[-1].end = self.open.pop().start + report * _STALL_TIMEOUT
        self.export(None, "step")

    def export(self, top, kind):
        job, spans, self.spans = self.job, self.spans, []
        if not self.simulation.exports:
            return
        if top:
            top.values |= job.identity(self.rank)
            if job.sample_every > 1 and kind == "step" and not self.sampled(top):
                self.pass_over(top, spans)
                return
            if job.totals and self.unsampled and kind == "step":
                top.values |= self.totals()
            if self.rank % job.ranks_per_trace == 0 or kind == "eval":
                spans.append(_Span(1, 0, kind, kind, top.start, {}, top.end))
        trace_id = self.simulation.trace_ids[kind, self.step, self.rank // job.ranks_per_trace]
        trace_id += self.rank if kind == "unsampled" else 0
        common = {"torch.rank": self.rank, "torch.node.id": self.rank // job.ranks_per_machine}
        common |= {"torch.clock": "host", **({"torch.step": self.step} if kind == "step" else {})}
        if job.style.endswith("on_streams"):
            common |= {"torch.clock": "cuda", "torch.device.name": "cuda:0", "torch.device.stream": 7}
        for span in spans:
            if span.end is not None:
                times = self.zero + int(span.start), self.zero + int(span.end)
                values = {"torch.kind": span.kind, **common, **span.values}
                self.exported.append(otlp_span(trace_id, span.id, span.parent, span.name, *times, values))

    def pass_over(self, top, spans):
        self.unsampled.append(top)
        for span in spans:
            if span.parent == top.id:
                self.unsampled_children[f"{span.kind}/{span.name}"] += span.end - span.start

    def totals(self):
        lengths, children = [top.end - top.start for top in self.unsampled], self.unsampled_children
        self.unsampled, self.unsampled_children = [], Counter()
        values = {
            "steps": len(lengths),
            "total_ns": int(sum(lengths)),
            "median_ns": int(statistics.median(lengths)),
            "span_names": list(children),
            "span_ns": [int(time) for time in children.values()],
        }
        return {f"torch.unsampled.{key}": value for key, value in values.items()}

    def sampled(self, top):
        self.lengths.append(top.end - top.start)
        top.values["torch.sample_every"] = self.job.sample_every
        if self.step % self.job.sample_every == 0:
            return True
        top.values["torch.kept"] = "slow"
        return len(self.lengths) > 5 and self.lengths[-1] > 2 * statistics.median(self.lengths[-50:])
