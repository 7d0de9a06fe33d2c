"""Both sides of a test job: how a worker starts and ends, and what the test reads back."""

import json
import os
from pathlib import Path
from typing import NamedTuple

import torch
from torch.distributed import rpc

from tests.support.traces import Spans, read_directory

INTERNAL, SERVER, CLIENT = 1, 2, 3
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
HERE = Path(__file__).parent
EXAMPLES = HERE.parents[2] / "examples"


def rank():
    return int(os.environ["RANK"])


def join(threads=4):
    # The other transports take longer to set up than a test takes to run.
    options = rpc.TensorPipeRpcBackendOptions(
        num_worker_threads=threads, rpc_timeout=120, _transports=["uv"], _channels=["basic"]
    )
    rpc.init_rpc(
        f"w{rank()}", rank=rank(), world_size=int(os.environ["WORLD_SIZE"]), rpc_backend_options=options
    )


def leave(result=None):
    rpc.shutdown()
    print(json.dumps(result))


class Job(NamedTuple):
    results: list
    spans: Spans
    logs: list
    runs: list


def run_job(jobs, count, script, *arguments, env=None):
    directory = jobs.directory / "traces"
    env = {"OTEL_TORCH_DIRECTORY": directory, "OTEL_TORCH_PRINT_SUMMARY": "false", **(env or {})}
    workers = jobs.ranks(count, script, *arguments, env=env)
    logs = [worker.stderr for worker in workers]
    assert not [log for log in logs if "otel-torch failed" in log or " is off: " in log]
    return Job([w.result for w in workers], read_directory(directory), logs, list(directory.glob("*")))


def distributed_update(node):
    """The outline of a `DistributedOptimizer`'s step. Older versions of torch run it in TorchScript."""
    from torch.distributed.optim import optimizer

    scripted = hasattr(optimizer, "_script_local_optimizer_step")
    served = "" if scripted else f"(DistributedOptimizer.step@{node})"
    return f"optimizer(>DistributedOptimizer.step{served})"


def outline(span):
    """As `tree()`, but a client span is `>name`, a server span `name@node`, and a failed one ends in `!`."""
    label = {CLIENT: f">{span.name}", SERVER: f"{span.name}@{span['torch.node.id']}"}.get(
        span.span_kind, span.name
    )
    inner = ", ".join(outline(child) for child in span.children if child.kind not in ("pause", "setup"))
    return label + ("" if span.error is None else "!") + (f"({inner})" if inner else "")


def below(spans, name):
    """The outline of what lies under the one span of that name."""
    return outline(spans.one(name)).removeprefix(f"{name}(").removesuffix(")")


def descendants(span):
    return [found for child in span.children for found in (child, *descendants(child))]
