"""Spans laid out by hand, for shapes that the simulation does not make. Times are milliseconds."""

from itertools import count

from tests.report.otlp import EPOCH, MS, document, otlp_span, write_lines


class Trace:
    """`add` gives the span's id, to be another's `parent`."""

    def __init__(self, ranks=1):
        self.ranks, self.spans, self._ids = ranks, [], count(1)

    def add(self, kind, name, start, end, values=(), *, rank=0, step=None, parent=0, error=None, trace=None):
        common = {"torch.kind": kind, "torch.rank": rank, "torch.node.id": 0}
        common |= {} if step is None else {"torch.step": step}
        times = EPOCH + int(start * MS), EPOCH + int(end * MS)
        span_id, trace = next(self._ids), trace or 1000 + (step or 0)
        self.spans.append(otlp_span(trace, span_id, parent, name, *times, {**common, **dict(values)}))
        if error is not None:
            self.spans[-1]["status"] = {"code": 2, "message": error}
        return span_id

    def write(self, directory, attempt=""):
        resource = {"torch.run.id": "by-hand", "torch.world_size": self.ranks, "service.name": "train"}
        resource |= {"torch.run.attempt": attempt} if attempt else {}
        return write_lines(directory / f"by-hand{attempt}.jsonl", [document(resource, self.spans)])


def collective(sequence, group="0", **more):
    values = {"group": group, "sequence": sequence, **more}
    return {f"torch.collective.{key}": value for key, value in values.items()}
