"""`otel-torch watch` as a process, beside real jobs."""

import contextlib
import http.server
import json
import os
import pty
import subprocess
import sys
import threading
from dataclasses import replace

import pytest

from otel_torch._cli.main import main
from tests.report.live.playback import Playback
from tests.report.synthetic import Delay, Job
from tests.support.otlp_server import Answer, OtlpServer
from tests.support.processes import environment, wait_until

WATCH = (sys.executable, "-m", "otel_torch", "watch")
SECRET = "T000/B000/hidden"
NAME = "<!channel> & `[red]x`\x1b[2J"


class Webhook(http.server.ThreadingHTTPServer):
    """Fails the first request, and quotes its path in the answer."""

    def __init__(self):
        self.posts = posts = []

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                posts.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
                self.send_response(503 if len(posts) == 1 else 200, self.path)
                self.end_headers()

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/{SECRET}"
        threading.Thread(target=self.serve_forever, daemon=True).start()


@pytest.fixture
def webhook():
    with Webhook() as server:
        yield server
        server.shutdown()


def events(process):
    return [json.loads(line) for line in process.stdout.splitlines(keepends=True) if line.endswith("\n")]


def test_hang_is_announced_and_clears_and_a_crash_ends_the_watch(jobs, webhook):
    script = """
        import os, time, torch, torch.distributed as dist, otel_torch
        otel_torch.configure(directory="traces", stall_timeout=3)
        otel_torch.instrument()
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(10**6):
            loss = model(torch.ones(2)).sum()
            while step == 5 and dist.get_rank() == 1 and not os.path.exists("go"):
                time.sleep(0.05)
            if dist.get_rank() == 1 and os.path.exists("crash"):
                raise ValueError("bad batch")
            loss.backward()
            optimizer.step()
            time.sleep(0.2)
    """
    with OtlpServer() as backend:
        backend.script = [Answer(503)]
        flags = ("--json", "--endpoint", backend.endpoint)
        watch = jobs.start_command(*WATCH, "traces", *flags, env={"OTEL_TORCH_WEBHOOK": webhook.url})
        wait_until(lambda: "waiting for a job" in watch.stderr)
        jobs.start_ranks(2, script)

        def stoppages():
            return [
                (e["event"], e["kind"], e["ranks"]) for e in events(watch) if e["kind"] in ("hang", "crash")
            ]

        for count, signal in enumerate(("go", "crash"), 1):
            wait_until(lambda: len(stoppages()) == count)  # noqa: B023
            (jobs.directory / signal).touch()
        watch.wait()

    assert stoppages() == [("found", "hang", [1]), ("cleared", "hang", [1]), ("found", "crash", [1])]
    told = [f"{each['event']} {each['kind']}" for each in events(watch)]
    assert [post["text"].splitlines()[0] for post in webhook.posts[1:]] == [
        f"otel-torch {each}" for each in told
    ]
    assert "HTTP 503" in watch.stderr
    assert "hidden" not in watch.stdout + watch.stderr

    spans = [span for request in backend.requests[1:] for span in request.spans]
    assert [span.name for span in spans] == told
    hang = told.index("found hang")
    assert [link.trace_id.hex() for link in spans[hang].links] == events(watch)[hang]["trace_ids"]
    assert spans[hang].status.message == events(watch)[hang]["message"]


@pytest.fixture
def playback(tmp_path):
    """A slow job, of which all but the end has been written."""
    job = Job(ranks=8, steps=40, step_ms=500, delays=[Delay("data", 300, [5])])
    playback = Playback(replace(job, run_id="run"), tmp_path / "traces")
    playback.job.run_id = NAME
    playback.write_until(1000)
    return playback


def test_pipe_gets_plain_lines_and_names_stay_text_in_a_post(jobs, webhook, playback):
    flags = ("--webhook", webhook.url, "--trace-url", "http://localhost:16686")
    watch = jobs.start_command(*WATCH, playback.folder, *flags)
    wait_until(lambda: "straggler" in watch.stdout)
    playback.end()
    first, found, *_, last = watch.wait().stdout.splitlines()

    assert "8 ranks, step 39, 8" in first
    assert " found straggler: Rank 5 is slow in data" in found
    assert "http://localhost:16686/trace/" in found
    assert " is finished" in last
    assert "\x1b" not in watch.stdout
    assert webhook.posts[0] == webhook.posts[1] == {"text": webhook.posts[0]["text"]}
    assert "\n```\nRun &lt;!channel&gt; &amp; '[red]x'\\x1b[2J: found straggler" in webhook.posts[0]["text"]


def test_terminal_gets_the_view(playback):
    screen, terminal = pty.openpty()
    env, shown = environment(TERM="xterm", COLUMNS=120, LANG="C.UTF-8"), b""
    with subprocess.Popen([*WATCH, playback.folder], stdout=terminal, stderr=terminal, env=env) as watch:
        os.close(terminal)
        while b"in collectives" not in shown:
            shown += os.read(screen, 2**16)
        playback.end()
        with contextlib.suppress(OSError):  # the terminal has closed
            while more := os.read(screen, 2**16):
                shown += more
    os.close(screen)

    last = shown.decode().rpartition("run <!channel>")[2]
    assert watch.returncode == 0
    for words in ("`[red]x`\\x1b[2J is finished", "step 39", "steps/s", "█", "straggler: Rank 5 is slow"):
        assert words in last
    assert last.partition("mean")[2].splitlines()[1].split()[0] == "5"


def test_wrong_webhook_is_refused_without_being_shown(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["watch", "traces", "--webhook", f"hooks.example/{SECRET}"])
    assert "hidden" not in (error := capsys.readouterr().err)
    assert "accepts an http(s) URL" in error


def test_file_that_cannot_grow_is_refused(tmp_path, capsys):
    (path := tmp_path / "spans.parquet").touch()
    assert main(["watch", str(path)]) == 1
    assert "watch follows a directory" in capsys.readouterr().err
