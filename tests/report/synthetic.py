"""Simulated jobs, with faults planted in them."""

import random
from dataclasses import dataclass, field

from tests.report.otlp import MS, document, otlp_span, write_lines
from tests.report.simulation import Simulation


@dataclass
class Delay:
    phase: str
    ms: object  # a number, or a function from the step to one
    ranks: object  # a list, or a function from the step to one
    steps: object = None  # None for all

    def ranks_in(self, step):
        if self.steps is not None and step not in self.steps:
            return []
        return self.ranks(step) if callable(self.ranks) else self.ranks

    def ms_in(self, step):
        return self.ms(step) if callable(self.ms) else self.ms


@dataclass
class Job:
    ranks: int = 2
    steps: int = 30
    # ddp, fsdp or pipeline as on gloo; ddp_on_streams, fsdp_on_streams or one_f_one_b as on NCCL
    style: str = "ddp"
    stage_loads: tuple = (1,)
    microbatches: int = 2  # in a pipeline
    tensor_parallel: int = 1  # how many neighbouring ranks reduce within each forward and backward
    jitter_ms: float = 0  # how far a send's or receive's recorded times overlap the work around it
    step_ms: float = 100
    data_ms: float = 0  # more for every rank
    noise: float = 0.02  # of each stretch of work, and a third of it for each rank as a whole
    spikes: float = 0  # the chance that the machine interrupts a stretch, for 1 ms or far longer
    skew_ms: float = 0
    ranks_per_machine: int = 8
    ranks_per_trace: int = 32
    sample_every: int = 1
    totals: bool = False  # whether a sampled run sums up the steps that it passes over
    uneven_batches: float = 0
    shapes: bool = True  # whether batch shapes are recorded
    delays: list = field(default_factory=list)
    pauses: list = field(default_factory=list)  # delays whose phase is a pause's cause, or eval
    values: object = lambda rank, step: {}  # more attributes for a rank span
    hang: tuple = ()  # rank, step, and a phase, "skip" or "die"
    finishes: bool = False  # whether each rank says at the end that it has finished
    first_step: int = 0
    start_s: float = 0
    run_id: str = "synthetic"
    attempt: str = "first"
    seed: int = 0

    def spans(self):
        """By rank, OTLP JSON spans."""
        by_rank = Simulation(self).run()
        for rank, spans in by_rank.items() if self.finishes else ():
            end = max(int(span["endTimeUnixNano"]) for span in spans)
            values = {"torch.kind": "process", "torch.rank": rank, "torch.process.outcome": "finished"}
            spans.append(otlp_span(rank + 1, rank + 1, 0, "process", end, end, values))
        return by_rank

    def duration_ms(self):
        """How long the job takes. A fault's true cost is the difference from the same job without it."""
        simulation = Simulation(self, exports=False)
        simulation.run()
        return max(rank.now for rank in simulation.ranks) / MS

    def offset_ms(self, rank):
        machine = rank // self.ranks_per_machine
        return machine and random.Random(f"{self.seed} {machine}").uniform(-1, 1) * self.skew_ms

    def identity(self, rank):
        return {
            "torch.run.id": self.run_id,
            "torch.run.attempt": self.attempt,
            "torch.world_size": self.ranks,
            "torch.local_rank": rank % self.ranks_per_machine,
            "torch.node.rank": rank // self.ranks_per_machine,
        }

    def documents(self, rank, spans, size=300):
        host = f"node{rank // self.ranks_per_machine}"
        resource = {"service.name": "train", "host.name": host, **self.identity(rank)}
        for first in range(0, len(spans), size):
            yield document(resource, spans[first : first + size])

    def all_documents(self):
        return [part for rank, spans in self.spans().items() for part in self.documents(rank, spans)]

    def write(self, directory):
        folder = directory / self.run_id
        folder.mkdir(parents=True, exist_ok=True)
        for rank, spans in self.spans().items():
            write_lines(folder / f"rank{rank}-{self.attempt}.jsonl", self.documents(rank, spans))
        return directory
