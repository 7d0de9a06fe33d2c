import itertools
import re

from tests.support.manual import example
from tests.support.processes import ROOT

PAGE = "guides/existing-stack.md"


def test_the_metrics_example_gives_every_metric_in_the_table(jobs):
    training = """
import time, torch
torch.distributed.init_process_group("gloo")
model = torch.nn.Linear(4, 1)
for batch in torch.utils.data.DataLoader(torch.ones(1, 4)):
    model(batch).backward()
    torch.distributed.all_reduce(model.weight.grad)
    torch.optim.SGD(model.parameters()).step()
    otel_torch.record({"tokens": 4, "flops": 8, "peak_flops": 10**6})
    while not otel_torch._runtime._run.tracer.latest_readings:
        time.sleep(0.01)
for batch in torch.utils.data.DataLoader(torch.ones(1, 4)):
    with torch.no_grad():
        model.eval()(batch)
"""
    (process,) = jobs.ranks(1, example(PAGE, "Metrics") + training, env={"OTEL_TRACES_SAMPLER": "always_off"})
    printed = re.findall(r'"name": "(.*)",\s*"description": ".*",\s*"unit": "(.*)"', process.stdout)
    rows = re.findall(
        r"^\| (`.+?`) \| [\w -]+ \| (`.+?`) \|",
        (ROOT / "docs/reference/spans.md").read_text().partition("## Metrics")[2],
        re.MULTILINE,
    )
    cells = [[re.findall(r"`(.+?)`", cell) for cell in row] for row in rows]
    listed = [pair for names, units in cells for pair in zip(names, itertools.cycle(units))]
    assert len(listed) == 16
    assert set(printed) == set(listed)


def test_the_logging_example(jobs):
    assert re.search(
        r"\[rank 0 step 7 trace [0-9a-f]{32}\] loss spiked", jobs.run(example(PAGE, "Logs")).stderr
    )


def test_the_profiler_example(jobs):
    assert {"project", "forward"} <= set(jobs.run(example(PAGE, "`torch.profiler`")).stdout.split())


def test_a_callback_without_its_framework_says_what_to_install(jobs):
    script = """
        import importlib, sys

        sys.modules.update(lightning=None, pytorch_lightning=None, transformers=None)
        for name in ("lightning", "transformers"):
            try:
                importlib.import_module(f"otel_torch.integrations.{name}")
            except ModuleNotFoundError as error:
                print(str(error).partition(": ")[2])
    """
    assert jobs.run(script).stdout.splitlines() == [
        "pip install 'otel-torch[lightning]'",
        "pip install 'otel-torch[transformers]'",
    ]
