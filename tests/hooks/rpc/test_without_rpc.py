"""Where torch has no RPC, the rest works, and the manual's recipe gives the same nesting."""

from tests.support.processes import ROOT
from tests.support.traces import read_directory

REMOVE_RPC = """
import importlib.abc, sys, torch

GONE = ("torch.distributed.rpc", "torch.distributed.autograd")

class Gone(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name.startswith(GONE):
            raise ModuleNotFoundError(name)

for name in [name for name in sys.modules if name.startswith(GONE)]:
    del sys.modules[name]
del torch.distributed.rpc, torch.distributed.autograd
sys.meta_path.insert(0, Gone())
"""
TRAIN = """
import otel_torch
otel_torch.instrument(ops=True)
model = torch.nn.Linear(1, 1)
with otel_torch.step():
    model(torch.ones(1))
"""
QUIET = {"OTEL_TORCH_DIRECTORY": "traces", "OTEL_TORCH_PRINT_SUMMARY": "false"}


def test_the_rest_works_in_silence(jobs):
    for number, removal in enumerate([REMOVE_RPC, "import torch; del torch._C._rpc_init"]):
        job = jobs.run(removal + TRAIN, env={**QUIET, "OTEL_TORCH_RUN_ID": number})
        assert job.stderr == ""
        forward = read_directory(jobs.directory / "traces" / str(number)).one("forward")
        assert forward.tree() == "forward(aten::linear)"


def test_the_recipe_for_other_transports_nests_across_processes(jobs):
    recipe = (ROOT / "examples" / "other_transport.py").read_text()
    jobs.run(REMOVE_RPC + recipe, env=QUIET)
    spans = read_directory(jobs.directory / "traces")
    assert spans.trees() == ["call relay(serve relay(call add(serve add)))"]
    assert len({span.resource["process.pid"] for span in spans}) == 3
