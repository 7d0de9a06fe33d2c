"""Stand-ins for the ways in which Jaeger's stores answer a search. The tests' real Jaeger has only one."""

from datetime import datetime, timezone

from tests.report.tempo import Tempo


def _microseconds(text):
    seconds = datetime.strptime(text[:19], "%Y-%m-%dT%H:%M:%S").replace(tzinfo=timezone.utc).timestamp()
    return int(seconds) * 10**6 + int(text[20:26])


class _Jaeger(Tempo):
    """It shares only the store of traces and the server with Tempo."""

    def answer(self, path, query):
        if path == "/api/v3/services":
            return 200, {"services": ["train"]}
        if path == "/api/v3/operations":
            return 200, {"operations": [{"name": "rank 0"}]}
        if path != "/api/v3/traces":
            return 200, "<html></html>"
        low, high = (_microseconds(query[f"query.start_time_{end}"]) for end in ("min", "max"))
        starts = [
            (int(span["startTimeUnixNano"]) // 1000, i) for i in self.traces for _, span in self.traces[i]
        ]
        found = self.choose(
            [item for item in starts if low <= item[0] <= high], int(query["query.num_traces"])
        )
        self.fetches.update(found)
        parts = [
            {"resource": r, "scopeSpans": [{"spans": [span]}]} for i in found for r, span in self.traces[i]
        ]
        return (200, {"result": {"resourceSpans": parts}}) if parts else (404, "no traces found")


class Cassandra(_Jaeger):
    """Its index has a row for each span, newest first. It reads a bounded number, then drops duplicates."""

    def choose(self, starts, limit):
        rows = sorted(starts, reverse=True)[: min(3 * limit, 700)]
        return list(dict.fromkeys(trace_id for _, trace_id in rows))[:limit]


class Memory(_Jaeger):
    """It answers with the traces that arrived last, and these arrived rank by rank."""

    def choose(self, starts, limit):
        return list(dict.fromkeys(trace_id for _, trace_id in reversed(starts)))[:limit]
