"""Runs scripts in real processes: one alone, or several as the ranks of a job."""

import contextlib
import functools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Generous, because only a failing test waits this long.
PATIENCE = 180
_LEAK_REPORT = re.compile(r"(nanobind: | - leaked | - \.\.\. skipped ).*\n|See https://nanobind\S*?\.html\n?")


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_until(condition, timeout=PATIENCE):
    """Poll until `condition()` is true, and return what it gave."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        time.sleep(0.02)
    return result


def environment(**extra):
    """This process's environment for a child: loopback only, one thread, this environment's commands."""
    return {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "TP_SOCKET_IFNAME": "lo",
        **{name: str(value) for name, value in extra.items()},
    }


class Zygote:
    def __init__(self, preload):
        self.process = subprocess.Popen(
            [sys.executable, str(Path(__file__).with_name("zygote.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment(LD_PRELOAD=preload, PYTHONUNBUFFERED=1),
        )

    def ask(self, **request):
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


_zygote = functools.cache(Zygote)


class Process:
    def __init__(self, argv, env, cwd, logs, fresh):
        self._stdout, self._stderr = logs.with_suffix(".out"), logs.with_suffix(".err")
        self.returncode = None
        with self._stdout.open("a") as stdout, self._stderr.open("a") as stderr:
            if fresh:
                streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
                child = subprocess.Popen(argv, env=env, cwd=cwd, start_new_session=True, **streams)
                self.pid, self._poll = child.pid, child.poll
            else:
                zygote = _zygote(env.get("LD_PRELOAD", ""))
                self.pid = zygote.ask(
                    argv=argv, env=env, cwd=str(cwd), stdout=stdout.name, stderr=stderr.name
                )
                self._poll = lambda: zygote.ask(poll=self.pid)

    @property
    def stdout(self):
        return self._stdout.read_text()

    @property
    def stderr(self):
        """Less the report of leaks that Triton makes of the objects that the zygote froze."""
        return _LEAK_REPORT.sub("", self._stderr.read_text())

    @property
    def result(self):
        """The last line of stdout, as JSON."""
        return json.loads(self.stdout.splitlines()[-1])

    def exited(self):
        if self.returncode is None:
            self.returncode = self._poll()
        return self.returncode is not None

    def wait(self, expect=0, timeout=PATIENCE):
        """Wait for the exit. `expect=None` takes any exit code."""
        try:
            wait_until(self.exited, timeout)
        except AssertionError:
            self.kill(signal.SIGABRT)  # which prints every thread's stack
            wait_until(self.exited)
            raise AssertionError(f"still running after {timeout} s\n{self.stdout}\n{self.stderr}") from None
        assert expect in (None, self.returncode), f"exit code {self.returncode}\n{self.stdout}\n{self.stderr}"
        return self

    def kill(self, number=signal.SIGKILL):
        """Signal the process and what it started."""
        if not self.exited():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, number)


class Jobs:
    """Starts processes in a test's own directory, and ends those left over.

    A script is source text or a `Path`. It runs in a fork of a process that has imported torch, and not
    otel_torch; `fresh=True` starts a new interpreter, for tests of start-up and imports.
    """

    def __init__(self, directory):
        self.directory = directory
        self._processes = []

    def write(self, script, name=None):
        if isinstance(script, Path):
            return script
        path = self.directory / (name or f"script{len(self._processes)}.py")
        path.write_text(textwrap.dedent(script))
        return path

    def start_command(self, *argv, env=None, fresh=True):
        logs = self.directory / f"process{len(self._processes)}"
        process = Process([str(word) for word in argv], environment(**env or {}), self.directory, logs, fresh)
        self._processes.append(process)
        return process

    def command(self, *argv, env=None, expect=0):
        return self.start_command(*argv, env=env).wait(expect)

    def start(self, script, *arguments, env=None, fresh=False):
        interpreter = [sys.executable] if fresh else []
        return self.start_command(*interpreter, self.write(script), *arguments, env=env, fresh=fresh)

    def run(self, script, *arguments, env=None, fresh=False, expect=0):
        return self.start(script, *arguments, env=env, fresh=fresh).wait(expect)

    def start_ranks(self, count, script, *arguments, env=None, fresh=False):
        """Start `count` processes with the variables that torchrun would give them."""
        path = self.write(script)
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": count, "GROUP_RANK": 0}
        return [
            self.start(path, *arguments, env={**job, "RANK": r, "LOCAL_RANK": r, **(env or {})}, fresh=fresh)
            for r in range(count)
        ]

    def ranks(self, count, script, *arguments, env=None, fresh=False, expect=0):
        started = self.start_ranks(count, script, *arguments, env=env, fresh=fresh)
        return [process.wait(expect) for process in started]

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait(expect=None)
