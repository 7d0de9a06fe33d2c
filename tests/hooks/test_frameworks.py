"""What holds whatever the frameworks' versions. tests/workloads has the real packages."""

import signal

import pytest

from tests.support.otlp_server import OtlpServer
from tests.support.traces import read_directory

# A DeepSpeed that has renamed most of what we look for, and whose own import is the first of torch.
ENGINE = """
import torch

class DeepSpeedEngine(torch.nn.Linear):
    def save_checkpoint(self, save_dir):
        pass
"""
SCRIPT = """
    import json, sys
    from deepspeed.runtime.engine import DeepSpeedEngine
    import ray.data.iterator
    import torch

    engine = DeepSpeedEngine(4, 1)
    optimizer = torch.optim.SGD(engine.parameters())
    for batch in torch.utils.data.DataLoader(torch.ones(2, 4)):
        engine(batch).sum().backward()
        optimizer.step()
        engine.save_checkpoint("here")
    print(json.dumps(sorted({"trl", "transformers", "torchdata", "ray.train"} & sys.modules.keys())))

    from ray.train.torch.config import _shutdown_torch
    _shutdown_torch()
"""
PACKAGES = {
    "deepspeed/runtime/engine.py": ENGINE,
    "ray/data/iterator.py": "",
    "ray/train/torch/config.py": "def _shutdown_torch(): pass",
}


def test_a_private_name_that_has_gone_gets_one_warning_and_the_rest_is_traced(jobs):
    for path, text in PACKAGES.items():
        (jobs.directory / path).parent.mkdir(parents=True)
        (jobs.directory / path).write_text(text)
    job = jobs.command("otel-torch", "run", "--skip", "gc,setup", "--", "python", jobs.write(SCRIPT))
    assert job.stderr.count("this version of deepspeed has no DeepSpeedEngine._take_model_step") == 1
    assert job.stderr.count("the hook in ray.data.iterator is off: it does not fit this ray") == 1
    assert job.stderr.count("this Ray Train has no ThreadRunner") == 1
    assert job.result == []
    step = "step(rank 0(data, forward, backward, optimizer, deepspeed.save_checkpoint))"
    assert read_directory(jobs.directory / "traces").trees() == [step] * 2


RUNNER = """
from concurrent.futures import ThreadPoolExecutor

class ThreadRunner:
    def run(self, target):
        ThreadPoolExecutor().submit(target).exception()
"""
WORKER = """
    import os, signal, torch, otel_torch
    from ray.train.v2._internal.execution.worker_group.thread_runner import ThreadRunner

    def train():
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters())
        for batch in torch.utils.data.DataLoader(torch.ones(3, 4)):
            model(batch).sum().backward()
            optimizer.step()
        {last_line}

    otel_torch.instrument()
    ThreadRunner().run(train)
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize(("last_line", "outcome"), [("pass", "finished"), ("1 / 0", "exception")])
def test_a_backend_hears_how_a_ray_worker_ended_before_it_is_killed(jobs, last_line, outcome):
    path = jobs.directory / "ray/train/v2/_internal/execution/worker_group/thread_runner.py"
    path.parent.mkdir(parents=True)
    path.write_text(RUNNER)
    with OtlpServer() as server:
        job = jobs.run(WORKER.format(last_line=last_line), env=server.env, expect=-signal.SIGKILL)
        spans = server.spans()
    assert spans.one("process")["torch.process.outcome"] == outcome
    assert len(spans.of_kind("step")) == 3
    assert "otel-torch, rank 0" in job.stderr
