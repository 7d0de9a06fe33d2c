"""Plays simulated jobs into a directory as they would be written, and watches them on a simulated clock."""

import bisect
import json
import random

from otel_torch._report.live.watcher import Watcher
from otel_torch._report.readers.source import Request
from tests.report.otlp import EPOCH, MS, otlp_span

LOOK_EVERY_S = 2


class Playback:
    """A span is written up to a second after its end, and each rank lags by its own amount."""

    def __init__(self, job, directory):
        self.job, self.folder = job, directory / job.run_id
        self._spans, self._ends = job.spans(), {}
        for rank, spans in self._spans.items():
            spans.sort(key=lambda span: int(span["endTimeUnixNano"]))
            self._ends[rank] = [self._seconds(rank, span["endTimeUnixNano"]) for span in spans]
        self._written, self._random = dict.fromkeys(self._spans, 0), random.Random(0)
        self.end_s = max(ends[-1] for ends in self._ends.values())

    def start_of(self, step):
        """In seconds."""
        wanted = {"key": "torch.step", "value": {"intValue": str(step)}}
        times = (span["startTimeUnixNano"] for span in self._spans[0] if wanted in span["attributes"])
        return self._seconds(0, min(times, key=int))

    def path(self, rank):
        return self.folder / f"rank{rank}-{self.job.attempt}.jsonl"

    def write_until(self, seconds):
        for rank, spans in self._spans.items():
            first = self._written[rank]
            stop = max(first, bisect.bisect(self._ends[rank], seconds - self._random.random()))
            self._append(rank, spans[first:stop])
            self._written[rank] = stop

    def end(self, outcome="finished", ranks=None):
        """Writes the spans in which processes tell a backend how they ended."""
        values = {"torch.kind": "process", "torch.process.outcome": outcome}
        values |= {"torch.process.exit_code": 3} if outcome == "exit" else {}
        for rank in self._spans if ranks is None else ranks:
            time = int(self._spans[rank][-1]["endTimeUnixNano"])
            span_id = self._random.getrandbits(60)
            self._append(
                rank, [otlp_span(span_id, span_id, 0, "process", time, time, {**values, "torch.rank": rank})]
            )

    def _append(self, rank, spans):
        if spans:
            self.folder.mkdir(parents=True, exist_ok=True)
            with self.path(rank).open("a") as file:
                file.writelines(json.dumps(each) + "\n" for each in self.job.documents(rank, spans))

    def _seconds(self, rank, nanoseconds):
        return ((int(nanoseconds) - EPOCH) / MS - self.job.offset_ms(rank)) / 1000


class Watching:
    """`told` has (time, "found" or "cleared", kind, ranks) for each announcement."""

    def __init__(self, source, run_id=None, follow=False):
        self.problems, self.told, self.now = [], [], 0
        self.watcher = Watcher(Request(str(source), run_id), self.problems.append, lambda _: None, follow)

    @property
    def events(self):
        return [each[1:] for each in self.told]

    def look(self, seconds=LOOK_EVERY_S):
        self.now += seconds
        for alert, has_cleared in self.watcher.look(self.now):
            self.told.append(
                (self.now, "cleared" if has_cleared else "found", alert.finding.kind, alert.finding.ranks)
            )

    def play(self, playback, until=None, every=LOOK_EVERY_S):
        while self.now < (playback.end_s + 1 if until is None else until):
            playback.write_until(self.now + every)
            self.look(every)
        return self

    def wait(self, seconds):
        """Or less, if the watch ends."""
        until = self.now + seconds
        while self.now < until and not self.watcher.has_ended:
            self.look()
