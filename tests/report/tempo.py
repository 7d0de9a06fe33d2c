"""A stand-in for Tempo's query API, from the source of 3.0.3: no paging, its rules on time, and its JSON."""

import base64
import copy
import json
import re
import threading
import time
from collections import Counter, defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

_WEEK_S = 7 * 86400
_LIVE_S = 15 * 60
_CONDITION = re.compile(r'(resource|span)\.([\w.]+) (!?=) ("(?:[^"\\]|\\.)*")')


def as_protobuf_prints_it(document):
    document = copy.deepcopy(document)
    for span in (
        s for part in document["resourceSpans"] for scope in part["scopeSpans"] for s in scope["spans"]
    ):
        for key in ("traceId", "spanId", "parentSpanId"):
            span[key] = base64.b64encode(bytes.fromhex(span[key])).decode()
        span["kind"] = "SPAN_KIND_INTERNAL"
    return document


class Tempo(ThreadingHTTPServer):
    """`token` is the tenant that requests must name, and traces in `partial` are marked so.

    All traces are one block, which arrived `sent_ago_s` ago, or else as its spans ended.
    """

    request_queue_size = 64
    end_cutoff_s, ingestion_slack_s, most_results = 30, 120, 2**18

    def __init__(self, documents, token=None, sent_ago_s=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.token, self.sent_ago_s = f"http://127.0.0.1:{self.server_port}", token, sent_ago_s
        self.partial, self.fetches, self.matched = set(), Counter(), {}
        self.traces = defaultdict(list)
        self.add(documents)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def add(self, documents):
        self.matched.clear()
        for part in (part for document in documents for part in document["resourceSpans"]):
            for span in part["scopeSpans"][0]["spans"]:
                self.traces[span["traceId"]].append((part["resource"], span))
        self.times = {
            trace_id: (
                min(int(s["startTimeUnixNano"]) for _, s in spans),
                max(int(s["endTimeUnixNano"]) for _, s in spans),
            )
            for trace_id, spans in sorted(self.traces.items())
        }

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def answer(self, path, query):
        if path == "/api/echo":
            return 200, "echo"
        if path == "/api/search":
            return self.search(**query)
        if path.startswith("/api/v2/traces/"):
            return self.trace(path.rpartition("/")[2])
        return 404, "404 page not found"

    def search(self, q, start, end, limit="20"):
        """Any traces that match, not the newest: Tempo stops looking once it has enough."""
        now, start, end = int(time.time()), int(start), int(end)
        if end > now - self.end_cutoff_s:
            end = now - self.end_cutoff_s
            start = now - _LIVE_S if start > end else start
        if int(limit) > self.most_results:
            return 400, f"limit {limit} exceeds max limit {self.most_results}"
        if (start or end) and not 0 < end - start <= _WEEK_S:
            return 400, "range specified by start and end is empty or exceeds 168h0m0s"
        found = self.between(start, end, now) if start else self.in_the_live_store(now)
        traces = [
            {"traceID": trace_id.lstrip("0"), "startTimeUnixNano": str(self.times[trace_id][0])}
            for trace_id in found
            if self.matches(q, trace_id)
        ]
        return 200, {"traces": traces[: int(limit)], "metrics": {}}

    def matches(self, query, trace_id):
        if (query, trace_id) not in self.matched:
            self.matched[query, trace_id] = any(_matches(query, *pair) for pair in self.traces[trace_id])
        return self.matched[query, trace_id]

    def in_the_live_store(self, now):
        ages = {
            i: now - end // 10**9 if self.sent_ago_s is None else self.sent_ago_s
            for i, (_, end) in self.times.items()
        }
        return [trace_id for trace_id, age in ages.items() if age < _LIVE_S]

    def between(self, start, end, now):
        """The live store and the backend are searched apart, and each part must overlap the block."""
        seconds = {
            trace_id: (first // 10**9, last // 10**9) for trace_id, (first, last) in self.times.items()
        }
        block_start = min((first for first, _ in seconds.values()), default=0)
        block_end = max((last for _, last in seconds.values()), default=0)
        if self.sent_ago_s is not None:
            block_start = max(block_start, now - self.sent_ago_s - self.ingestion_slack_s)
        parts = [(max(start, now - _LIVE_S), end), (start, min(end, now - _LIVE_S))]
        parts = [
            (low, high) for low, high in parts if low < high and block_start <= high and block_end >= low
        ]
        return [
            i
            for i, (first, last) in seconds.items()
            if any(first <= high and last >= low for low, high in parts)
        ]

    def trace(self, trace_id):
        trace_id = trace_id.zfill(32)
        self.fetches[trace_id] += 1
        parts = [{"resource": r, "scopeSpans": [{"spans": [span]}]} for r, span in self.traces[trace_id]]
        status = {"status": "PARTIAL"} if trace_id in self.partial else {}
        return 200, {"trace": as_protobuf_prints_it({"resourceSpans": parts}), **status}


def _matches(query, resource, span):
    """The part of TraceQL that is needed: comparisons of text, joined by `||`."""
    for condition in query.removeprefix("{ ").removesuffix(" }").split(" || "):
        scope, key, operator, text = _CONDITION.fullmatch(condition).groups()
        for item in (resource if scope == "resource" else span)["attributes"]:
            if item["key"] == key and (item["value"]["stringValue"] == json.loads(text)) == (operator == "="):
                return True
    return False


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        if self.server.token not in (None, self.headers["X-Scope-OrgID"], self.headers["Authorization"]):
            code, answer = 401, "no org id"
        else:
            code, answer = self.server.answer(url.path, dict(parse_qsl(url.query)))
        self.send_response(code)
        self.end_headers()
        self.wfile.write((answer if isinstance(answer, str) else json.dumps(answer)).encode())

    def log_message(self, *_):
        pass
