import textwrap

from tests.integrations.support import needs, outline
from tests.support.otlp_server import HANG, OtlpServer
from tests.support.traces import read_directory

pytestmark = needs("IPython")

SHELL = """
import json, shutil, sys, time
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()

def cell(source, fails=False):
    assert shell.run_cell(source).success != fails

SET_UP = '''
import torch, otel_torch
otel_torch.configure(print_summary=False)
otel_torch.instrument(skip=["gc", "compile"])
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)

def train(batches, accumulate=1, interrupt=None):
    for index, batch in enumerate(torch.utils.data.DataLoader(torch.ones(batches + 1, 4)), 1):
        model(batch).sum().backward()
        if index == interrupt:
            raise KeyboardInterrupt
        if index % accumulate == 0:
            optimizer.step()
        if index == batches:
            break  # so that no fetch shows the last step to be over
'''
"""


def notebook(jobs, script, **env):
    env = {"IPYTHONDIR": jobs.directory / "ipython", "OTEL_TORCH_DIRECTORY": "traces", **env}
    return jobs.run(SHELL + textwrap.dedent(script), env=env)


def test_setting_up_twice_is_harmless_and_a_cells_end_sends_its_last_step(jobs):
    script = """
        from tests.support.processes import wait_until

        cell(SET_UP)
        callbacks = {event: len(known) for event, known in shell.events.callbacks.items()}
        cell("train(1)")
        cell(SET_UP)
        assert callbacks == {event: len(known) for event, known in shell.events.callbacks.items()}
        cell("train(2)")
        counts = lambda: sys.modules["otel_torch"].stats()["destinations"]["files"]
        wait_until(lambda: not counts()["waiting"])
        shutil.copytree("traces", "so far")
    """
    assert "otel-torch" not in notebook(jobs, script).stderr
    assert outline(read_directory(jobs.directory / "so far")) == [f"{number}: d F B O" for number in range(3)]


def test_the_time_between_cells_is_in_no_step(jobs):
    script = """
        cell(SET_UP)
        pauses = []
        for source in ("train(2)", "train(3, accumulate=2)", "train(2, interrupt=2)", "train(1)"):
            cell(source, fails="interrupt" in source)
            time.sleep(0.05)
            pauses.append(time.time_ns())
            time.sleep(0.05)
        print(json.dumps(pauses))
    """
    pauses = notebook(jobs, script).result
    spans = read_directory(jobs.directory / "traces")
    phases = [line.partition(": ")[2] for line in outline(spans)]
    assert phases == ["d F B O", "d F B O", "d F B d F B O", "d F B", "d F B O", "d F B", "d F B O"]
    assert not [span for span in spans for moment in pauses if span.start < moment < span.end]


def test_a_first_step_may_be_taken_a_cell_at_a_time(jobs):
    script = """
        for source in (SET_UP, "model(torch.ones(4)).sum().backward()", "optimizer.step()"):
            cell(source)
    """
    assert "otel-torch" not in notebook(jobs, script).stderr
    assert outline(read_directory(jobs.directory / "traces")) == ["0: F B O"]


def test_cells_that_trace_nothing_do_not_wait_for_a_backend_that_is_away(jobs):
    script = """
        cell(SET_UP)
        cell("train(1)")
        start = time.monotonic()
        for _ in range(100):
            cell("1 + 1;")
        print(time.monotonic() - start)
        sys.modules["otel_torch"].shutdown(0.5)
    """
    with OtlpServer() as server:
        server.default = HANG
        # Waiting would take 50 s.
        assert notebook(jobs, script, **server.env).result < 25


def test_an_idle_prompt_is_no_stall(jobs):
    script = """
        cell(SET_UP)
        cell("batches = iter(torch.utils.data.DataLoader(torch.ones(9, 4)))")
        cell("for _ in range(2): model(next(batches)).sum().backward(); optimizer.step()")
        cell("otel_torch.configure(print_summary=False, stall_timeout=1); batch = next(batches)")
        time.sleep(2)
    """
    assert "no progress" not in notebook(jobs, script).stderr
    assert not read_directory(jobs.directory / "traces").of_kind("stall")
