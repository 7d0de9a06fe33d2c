"""A stand-in for Tempo's query API, from its documentation: no paging, and its way of writing JSON."""

import base64
import copy
import json
import re
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

_WEEK_S = 7 * 86400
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
    """`token` is the tenant that requests must name, and traces in `partial` are marked so."""

    request_queue_size = 64

    def __init__(self, documents, token=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.token = f"http://127.0.0.1:{self.server_port}", token
        self.partial = set()
        self.traces = defaultdict(list)
        for part in (part for document in documents for part in document["resourceSpans"]):
            for span in part["scopeSpans"][0]["spans"]:
                self.traces[span["traceId"]].append((part["resource"], span))
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def search(self, q, start, end, limit="20"):
        """Any traces that match, not the newest: Tempo stops looking once it has enough."""
        if not 0 < int(end) - int(start) <= _WEEK_S:
            return 400, "range specified by start and end is empty or exceeds 168h0m0s"
        traces = []
        for trace_id, spans in sorted(self.traces.items()):
            first = int(min([span["startTimeUnixNano"] for _, span in spans]))
            last = int(max([span["endTimeUnixNano"] for _, span in spans]))
            in_window = first // 10**9 <= int(end) and last // 10**9 >= int(start)
            if in_window and any(_matches(q, *pair) for pair in spans):
                traces.append({"traceID": trace_id.lstrip("0"), "startTimeUnixNano": str(first)})
        return 200, {"traces": traces[: int(limit)], "metrics": {}}

    def trace(self, trace_id):
        trace_id = trace_id.zfill(32)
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


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        if self.server.token not in (None, self.headers["X-Scope-OrgID"], self.headers["Authorization"]):
            code, answer = 401, "no org id"
        elif url.path == "/api/echo":
            code, answer = 200, "echo"
        elif url.path == "/api/search":
            code, answer = self.server.search(**dict(parse_qsl(url.query)))
        elif url.path.startswith("/api/v2/traces/"):
            code, answer = self.server.trace(url.path.rpartition("/")[2])
        else:
            code, answer = 404, "404 page not found"
        self.send_response(code)
        self.end_headers()
        self.wfile.write((answer if isinstance(answer, str) else json.dumps(answer)).encode())

    def log_message(self, *_):
        pass
