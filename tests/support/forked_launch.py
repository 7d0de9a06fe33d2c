"""Runs `[otel-torch run FLAGS --] torchrun FLAGS SCRIPT` without importing torch in every process.

Start it with `jobs.start`. Both launchers are the real ones, and the workers are torchrun's own children.
Only the way that a child is made differs: it is forked beforehand, where `Popen` would run a new Python.
"""

import faulthandler
import json
import os
import runpy
import subprocess
import sys
import types


class Fork(subprocess.Popen):
    """A child that waits to be told its command. It is a real `Popen` from then on."""

    def __init__(self, pid, pipe):
        self._waiting = pid, pipe

    def start(self, command, env, stderr=None, own_session=False):
        self._job = {"command": list(command), "env": env, "stderr": stderr, "own_session": own_session}
        super().__init__(command)
        return self

    def _execute_child(self, *_):
        (self.pid, pipe), self._child_created = self._waiting, True
        with pipe:
            print(json.dumps(self._job), file=pipe)


def fork_ahead(count):
    """The forks and None in the parent; in a child, None and its job."""
    forks = []
    for _ in range(count):
        readable, writable = os.pipe()
        if (pid := os.fork()) == 0:
            os.close(writable)
            for fork in forks:
                fork._waiting[1].close()
            with open(readable) as pipe:
                return None, json.loads(pipe.readline() or os._exit(0))
        os.close(readable)
        forks.append(Fork(pid, open(writable, "w")))  # noqa: SIM115
    return forks, None


def become(job):
    if job["own_session"]:
        os.setsid()
    if job["stderr"]:
        os.dup2(os.open(job["stderr"], os.O_WRONLY | os.O_APPEND), 2)
    os.environ.clear()
    os.environ.update(job["env"])
    (faulthandler.enable if os.environ.get("PYTHONFAULTHANDLER") else faulthandler.disable)()
    return job["command"]


def run_sitecustomize():
    """As a new Python would. A launcher forks its children first, so that each runs it for itself."""
    first_folder = os.environ["PYTHONPATH"].split(os.pathsep)[0]
    if os.path.exists(os.path.join(first_folder, "sitecustomize.py")):
        sys.path.insert(0, first_folder)
        sys.modules.pop("sitecustomize", None)
        import sitecustomize  # noqa: F401


def otel_torch_run(command, forks):
    from otel_torch._cli import run
    from otel_torch._cli.main import main

    run.subprocess = types.SimpleNamespace(Popen=lambda command, env, **_: forks[0].start(command, env))
    return main(command[1:])


def torchrun(command, forks):
    from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler
    from torch.distributed.run import main

    def start(handler, command, env):
        return forks.pop().start(command, env, handler._stderr and handler._stderr.name, own_session=True)

    SubprocessHandler._popen = start
    return main(command[1:])


def workers_needed(command):
    flags = dict(
        word.split("=") for word in command if word.startswith(("--nproc-per-node=", "--max-restarts="))
    )
    return int(flags["--nproc-per-node"]) * (1 + int(flags.get("--max-restarts", 0)))


def launch(command):
    launchers = {"otel-torch": otel_torch_run, "torchrun": torchrun}
    while launcher := launchers.get(command[0]):
        forks, job = fork_ahead(workers_needed(command) if launcher is torchrun else 1)
        if job is None:
            run_sitecustomize()
            sys.exit(launcher(command, forks))
        command = become(job)
    _python, _unbuffered, *sys.argv = command
    run_sitecustomize()
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    launch(sys.argv[1:])
