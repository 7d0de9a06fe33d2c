"""Perfetto's own trace processor, in its own UI, loads what `--perfetto` writes."""

import functools
import http.server
import json
import threading

import pytest

from tests.backends import programs
from tests.report.synthetic import Job

pytestmark = pytest.mark.backend

NUMBER = """async sql => {
    const result = await [...globals.engines.values()][0].query(sql);
    return Number(result.iter({}).get("n"));
}"""


@pytest.fixture
def perfetto(page):
    (folder,) = {path.resolve() for path in programs.required(programs.PERFETTO).rglob("web_dist")}
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{server.server_port}/?testing=1")
        yield page
        server.shutdown()


def test_every_slice_loads_on_its_ranks_track(command, tmp_path, perfetto):
    output = tmp_path / "perfetto.json"
    command(Job(ranks=3, steps=6).write(tmp_path / "traces"), "--perfetto", output)
    written = sum(event["ph"] == "X" for event in json.loads(output.read_text())["traceEvents"])

    perfetto.set_input_files("input.trace_file", output)
    perfetto.wait_for_function("() => globals.state.engine?.ready")
    assert perfetto.evaluate(NUMBER, "select count(*) as n from slice") == written > 100
    assert perfetto.evaluate(NUMBER, "select count(*) as n from process where name like 'rank %'") == 3
    assert (
        perfetto.evaluate(NUMBER, "select count(*) as n from stats where severity != 'info' and value") == 0
    )
