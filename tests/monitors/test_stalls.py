"""A stuck process says so while it is stuck; an idle one does not."""

import threading

import pytest
import torch

import otel_torch
from tests.support.processes import wait_until
from tests.support.traces import read_directory
from tests.support.training import Learner, loader


@pytest.fixture
def stalls(tmp_path, instrumented):
    Learner().train(1)  # the first of everything is slow
    directory = tmp_path / "stalls"
    otel_torch.configure(directory=directory, stall_timeout=1, sample_every=100, print_summary=False)
    return lambda: read_directory(directory)


def test_stall_that_recovers(stalls, caplog):
    learner, fetches = Learner(), iter(range(3))

    def stuck_reading(rows):
        if next(fetches) == 1:
            with otel_torch.span("download"):
                wait_until(lambda: len(stalls().of_kind("stall")) == 2)
        return torch.stack(rows)

    for batch in loader(3, collate_fn=stuck_reading):
        learner.learn(batch)
    assert otel_torch.flush(60)

    first, second = stalls().of_kind("stall")[::-1]
    assert (first["torch.step"], first["torch.stall.open_spans"]) == (1, ["data", "download"])
    assert "in stuck_reading" in first["code.stacktrace"]
    assert (first.start, first.ms >= 1000, second.ms >= 2000) == (second.start, True, True)
    rank = first.parent.parent
    assert (rank["torch.kept"], [span.name for span in rank.children][-1]) == ("stalled", "optimizer")
    (warning,) = caplog.messages
    assert "rank 0 has made no progress" in warning
    assert "data > download" in warning


def test_stall_between_phases_is_not_hidden_by_a_heartbeat(stalls):
    learner, done = Learner(), threading.Event()

    def beat():
        while not done.wait(0.05):
            with otel_torch.span("heartbeat"):
                pass

    thread = threading.Thread(target=beat)
    thread.start()
    try:
        for batch in loader(1):
            learner.learn(batch)
            stall, *_ = wait_until(lambda: stalls().of_kind("stall"))
    finally:
        done.set()
        thread.join()
    assert stall["torch.step"] == 0


def test_idle_server_is_no_stall(stalls, caplog):
    learner = Learner()
    for index, batch in enumerate(loader(5)):
        if index == 2:
            break
        learner.learn(batch)
    with otel_torch.span("serve"):
        learner.evaluate([batch])
        threading.Event().wait(2)
    assert otel_torch.flush(60)
    assert not stalls().of_kind("stall")
    assert not caplog.messages


def test_crash_marks_its_step(jobs):
    script = """
        import otel_torch
        from tests.support.training import Learner, loader
        otel_torch.configure(directory="traces", sample_every=100)
        otel_torch.instrument(skip=["gc"])
        learner = Learner()
        for index, batch in enumerate(loader(5)):
            learner.backward(batch)
            assert index < 2, "loss is NaN"
            learner.optimizer.step()
    """
    jobs.run(script, expect=1)
    step = read_directory(jobs.directory / "traces").of_kind("step")[-1]
    assert (step["torch.step"], step.error) == (2, "AssertionError: loss is NaN")
    assert step.tree() == "step(rank 0(data, forward, backward))"


@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
def test_stall_names_the_line_of_the_loader_worker_that_is_stuck(jobs, start_method):
    script = f"""
        import os, time, torch, otel_torch
        from tests.support.processes import wait_until

        def unpack():
            time.sleep(0.8)

        def download():
            wait_until(lambda: os.path.exists("go"))

        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 6

            def __getitem__(self, index):
                # The first worker is slow for a while, and then idle. The second is stuck.
                {{2: unpack, 3: download}}.get(index, int)()
                return torch.ones(4)

        if __name__ == "__main__":
            otel_torch.configure(directory="traces", stall_timeout=2)
            otel_torch.instrument()
            model = torch.nn.Linear(4, 1)
            optimizer = torch.optim.SGD(model.parameters(), 0.01)
            loader = torch.utils.data.DataLoader(
                Data(), num_workers=2, multiprocessing_context={start_method!r}
            )
            for batch in loader:
                model(batch).sum().backward()
                optimizer.step()
    """
    process = jobs.start(script)
    traces = jobs.directory / "traces"
    wait_until(lambda: 3 in [s.attributes.get("torch.step") for s in read_directory(traces).of_kind("stall")])

    hang = otel_torch.load(traces).report["findings"][0]
    (jobs.directory / "go").touch()
    process.wait(expect=0)
    assert (hang["kind"], hang["phase"]) == ("hang", "data")
    assert "download __getitem__ <module>" in " ".join(place["function"] for place in hang["code"])
