"""A model of a job on NCCL that runs until it hangs, and writes the Flight Recorder dumps that torch would.

Each rank's host launches calls until it must wait for its device. The device runs them in order, and a call
finishes once all its ranks have begun it. No time passes, and nothing here was measured on a GPU.
"""

import json
import pickle
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from tests.report.otlp import EPOCH

FAULTS = ("host", "dead", "gpu error", "gpu hang", "skip", "extra", "size")
STEPS = 4


@dataclass
class Call:
    op: str
    group: tuple[int, ...]
    size: int
    line: int
    peer: int | None = None
    then_sync: bool = False  # the host waits for it
    # Set by `NcclJob.run`.
    sequence: int = 0
    message: int = 0
    key: tuple = ()  # equal on the ranks whose calls pair up


@dataclass
class NcclJob:
    tensor: int = 2
    pipeline: int = 2
    data: int = 2
    experts: bool = False
    # Sends and receives go through `batch_isend_irecv`, or else later calls do not wait for a send.
    batches: bool = False
    only_active: bool = False  # dumps leave out the finished calls
    timing: bool = False  # TORCH_NCCL_ENABLE_TIMING, which tells started calls from waiting ones
    # By rank: one of `FAULTS`, and the index of the call at which it strikes.
    faults: dict[int, tuple[str, int]] = field(default_factory=dict)

    @property
    def ranks(self):
        return range(self.tensor * self.pipeline * self.data)

    def groups(self, rank):
        stage = self.tensor * self.data
        first = rank // stage * stage
        found = {
            "default_pg": self.ranks,
            "TENSOR": range(rank - rank % self.tensor, rank - rank % self.tensor + self.tensor),
            "DATA": range(first + rank % self.tensor, first + stage, self.tensor),
            "PIPELINE": range(rank % stage, len(self.ranks), stage),
            "EXPERT": range(first, first + stage) if self.experts else (),
        }
        return {name: (name, *ranks) for name, ranks in found.items() if len(ranks) > 1}

    def step(self, rank):
        groups, stage, calls = self.groups(rank), self.tensor * self.data, []

        def add(op, group, line, **more):
            if group in groups and more.get("peer", rank) in self.ranks:
                calls.append(Call(op, groups[group], 64 * line, line, **more))

        for direction, line in ((stage, 10), (stage, 10), (-stage, 30), (-stage, 30)):
            add("recv", "PIPELINE", line, peer=rank - direction)
            for _ in range(2):
                add("_all_gather_base", "TENSOR", line + 1)
                add("all_reduce", "EXPERT", line + 2, then_sync=True)
                add("all_to_all", "EXPERT", line + 3)
                add("_reduce_scatter_base", "TENSOR", line + 4)
            add("send", "PIPELINE", line + 5, peer=rank + direction)
        add("_reduce_scatter_base", "DATA", 50)
        add("all_reduce", "default_pg", 51, then_sync=True)
        add("_all_gather_base", "DATA", 52)
        return calls

    def program(self, rank):
        calls = [call for _ in range(STEPS) for call in self.step(rank)]
        fault, at = self.faults.get(rank, ("", 0))
        if fault == "skip":
            del calls[at]
        elif fault == "extra":
            calls.insert(at, Call("broadcast", calls[at].group, 1, 99))
        elif fault == "size":
            calls[at] = replace(calls[at], size=7)
        counts = Counter()
        for call in calls:
            pair = (rank, call.peer) if call.op == "send" else (call.peer, rank)
            queue = (call.group,) if call.peer is None else (call.group, pair)
            counts.update({queue} if call.peer is None else {queue, (call.group, "messages")})
            call.sequence, call.message = counts[(call.group,)], counts[call.group, "messages"]
            call.key = (queue, counts[queue], *((call.op, call.size) if call.peer is None else ()))
        return calls

    def run(self):
        self._calls = {rank: self.program(rank) for rank in self.ranks}
        self._begun = defaultdict(set)
        self._launched, self._device = dict.fromkeys(self.ranks, 0), dict.fromkeys(self.ranks, 0)
        while sum(map(self._advance, self.ranks)):
            pass
        return self

    def has_struck(self, rank):
        """Whether the job got far enough for the rank's fault to show."""
        return self._device[rank] >= self.faults[rank][1]

    def _is_done(self, call):
        return len(self._begun[call.key]) == (len(call.group) - 1 if call.peer is None else 2)

    def _advance(self, rank):
        calls, (fault, at) = self._calls[rank], self.faults.get(rank, ("", 0))
        host_end = at if fault in ("host", "dead") else len(calls)
        device_end = at if fault.startswith("gpu") else len(calls)
        before = host, device = self._launched[rank], self._device[rank]
        while host < host_end and not (host and calls[host - 1].then_sync and device < host):
            host += 1
        has_begun = False
        while device < min(host, device_end):
            call = calls[device]
            has_begun |= rank not in self._begun[call.key]
            self._begun[call.key].add(rank)
            if not (self._is_done(call) or (call.op == "send" and not self.batches)):
                break
            device += 1
        self._launched[rank], self._device[rank] = host, device
        return has_begun or (host, device) != before

    def dump(self, rank, names):
        fault, at = self.faults.get(rank, ("", 0))
        # After a CUDA error, the watchdog never learns of the last calls that finished.
        seen = at - 3 if fault == "gpu error" and self.has_struck(rank) else len(self._calls[rank])
        groups, entries, status = list(self.groups(rank).values()), [], {}
        for index, call in enumerate(self._calls[rank][: self._launched[rank]]):
            is_done = index < seen and self._is_done(call)
            has_started = self.timing and index < seen and rank in self._begun[call.key]
            state = "completed" if is_done else "started" if has_started else "scheduled"
            members, number = call.group[1:], call.sequence if call.peer is None else call.message
            arrow = {"send": "->", "recv": "<-"}.get(call.op)
            title = f"{call.op} {members.index(rank)}{arrow}{members.index(call.peer)}" if arrow else call.op
            entry = {
                "pg_id": groups.index(call.group),
                "process_group": (names[call.group], call.group[0]),
                "collective_seq_id": call.sequence,
                "p2p_seq_id": call.message,
                "profiling_name": f"nccl:{title}",
                "time_created_ns": EPOCH + index * 1000,
                "input_sizes": [[call.size]],
                "input_dtypes": ["Float"],
                "state": state,
                "retired": is_done,
                "timeout_ms": 600_000,
                "frames": [{"name": "train", "filename": "/job/train.py", "line": call.line}],
            }
            if arrow and self.batches:
                entries.append({**entry, "state": "scheduled", "retired": False})
                entry = {**entry, "profiling_name": "nccl:coalesced", "input_sizes": [], "input_dtypes": []}
            entries.append(entry)
            own = status.setdefault(str(entry["pg_id"]), {"last_completed_collective": -1})
            own |= {"last_enqueued_collective": number} | (
                {"last_completed_collective": number} if is_done else {}
            )
        entries = [{**entry, "record_id": index} for index, entry in enumerate(entries)]
        return {
            "version": "2.10",
            "pg_config": {
                names[g]: {"name": names[g], "desc": g[0], "ranks": str(list(g[1:]))} for g in groups
            },
            "pg_status": status,
            "entries": [entry for entry in entries if not (self.only_active and entry["retired"])],
        }

    def write(self, directory, pattern="nccl_trace_rank_{}"):
        """As JSON if the pattern ends in `.json`."""
        self.run()
        groups = dict.fromkeys(group for rank in self.ranks for group in self.groups(rank).values())
        names = {group: str(index) for index, group in enumerate(groups)}
        for rank in self.ranks:
            if not (self.faults.get(rank, ("",))[0] == "dead" and self.has_struck(rank)):
                path, dump = directory / pattern.format(rank), self.dump(rank, names)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(
                    json.dumps(dump).encode() if path.suffix == ".json" else pickle.dumps(dump, 2)
                )
        return directory


def random_job(draw, fault, culprits=1):
    """Several culprits are in one pipeline stage, and fail at the same call."""
    job = NcclJob(draw.choice((1, 2, 4)), draw.choice((1, 2, 4)), draw.choice((3, 4)))
    job.experts, job.batches, job.only_active = (draw.random() < 0.5 for _ in range(3))
    job.timing = fault == "gpu hang" or draw.random() < 0.3
    stage = job.tensor * job.data
    first = draw.randrange(job.pipeline) * stage
    calls = job.step(first)
    places = [
        at
        for at, call in enumerate(calls)
        if fault not in ("skip", "extra", "size")
        or (call.peer is None and not (fault == "size" and call.op == "all_to_all"))
    ]
    at = 2 * len(calls) + draw.choice(places)
    job.faults = dict.fromkeys(draw.sample(range(first, first + stage), culprits), (fault, at))
    return job
