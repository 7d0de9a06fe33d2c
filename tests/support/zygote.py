"""Imports torch once, then forks a process for each script, which spares each test seconds of imports.

A child runs its script as `__main__` and leaves through the interpreter's normal exit.
"""

import faulthandler
import gc
import json
import os
import runpy
import sys

import torch._dynamo  # every optimizer imports it


def serve():
    """Answer requests until stdin closes. Returns only in a child, with its job."""
    for line in sys.stdin:
        request = json.loads(line)
        if "poll" in request:
            pid, status = os.waitpid(request["poll"], os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if pid else None
        elif (answer := os.fork()) == 0:
            return request
        print(json.dumps(answer), flush=True)
    os._exit(0)


def become(job):
    os.setsid()
    for descriptor, path in enumerate([os.devnull, job["stdout"], job["stderr"]]):
        os.dup2(os.open(path, os.O_RDWR | os.O_APPEND), descriptor)
    faulthandler.enable()
    os.chdir(job["cwd"])
    os.environ.clear()
    os.environ.update(job["env"])
    sys.argv = job["argv"]
    sys.path[0] = os.path.dirname(sys.argv[0])
    torch.default_generator.seed()
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    gc.freeze()
    become(serve())
