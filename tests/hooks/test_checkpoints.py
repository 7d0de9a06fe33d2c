import functools
import io
import pickle
import threading
import warnings

import pytest
import torch
from torch import nn
from torch import save as save_by_name
from torch.utils.data import DataLoader

import otel_torch
from tests.hooks.training import instrument, loader, train

STEP = "data, forward, backward, optimizer"


def test_saving_and_loading_are_pauses_in_their_step(exported, tmp_path):
    instrument()
    model, path = nn.Linear(4, 2), tmp_path / "run@1.pt"
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in loader(1):
        model(batch).sum().backward()
        optimizer.step()
        save_by_name(model.state_dict(), path)
        with path.open("rb") as file:
            torch.load(file)

    spans = exported()
    assert spans.trees() == [f"step(rank 0({STEP}, torch.save, torch.load))"]
    for span in spans.of_kind("pause"):
        assert (span["torch.pause.cause"], span["torch.pause.detail"]) == ("checkpoint", str(path))
    assert len(spans.of_kind("pause")) == 2


def test_a_checkpoint_between_epochs_is_in_the_trace_whose_time_it_takes(exported):
    instrument()
    model = nn.Linear(4, 2)
    train(model, loader(1))
    torch.save(model, io.BytesIO())
    train(model, loader(1))
    torch.save(model, io.BytesIO())
    with torch.no_grad():
        for batch in loader(1):
            model.eval()(batch)
    torch.save(model, io.BytesIO())
    train(model.train(), loader(1))
    torch.save(model, io.BytesIO())

    spans = exported()
    assert spans.trees() == [
        f"step(rank 0({STEP}))",
        f"step(rank 0(torch.save, {STEP}))",
        "eval(rank 0(torch.save, data, forward, torch.save))",
        f"step(rank 0({STEP}))",
        "torch.save",
    ]
    for span in spans.named("torch.save")[:-1]:
        assert span.parent.start <= span.start < span.end <= span.parent.end


@pytest.mark.parametrize("zipped", [True, False])
def test_the_bytes_are_the_same(exported, zipped):
    model = nn.Linear(4, 2)

    def saved():
        buffer = io.BytesIO()
        torch.save(model, buffer, _use_new_zipfile_serialization=zipped)
        return buffer.getvalue()

    plain = saved()
    instrument(depth=2)
    assert saved() == plain
    assert exported().trees() == ["torch.save"]


def test_references_still_pickle_and_weights_only_still_refuses(exported, tmp_path):
    held = functools.partial(torch.load, weights_only=True)
    instrument()
    assert pickle.loads(pickle.dumps(held)).func is torch.load
    torch.save(nn.Linear(1, 1), tmp_path / "whole.pt")
    with pytest.raises(pickle.UnpicklingError, match="Weights only load failed"):
        held(tmp_path / "whole.pt")
    with pytest.raises(FileNotFoundError):
        torch.load(tmp_path / "absent.pt")

    errors = [span["error.type"] for span in exported().named("torch.load")]
    assert errors == ["_pickle.UnpicklingError", "FileNotFoundError"]


def test_what_is_no_checkpoint_has_no_span(exported, tmp_path):
    path = tmp_path / "sample.pt"
    torch.save(torch.ones(4), path)
    instrument()
    pickle.loads(pickle.dumps(torch.ones(2)))
    background = threading.Thread(target=torch.save, args=(torch.ones(2), io.BytesIO()))
    background.start()
    background.join()
    train(nn.Linear(4, 2), DataLoader([path], collate_fn=lambda paths: torch.load(paths[0])))
    assert exported().trees() == [f"step(rank 0({STEP}))"]


def test_skipping_and_undoing(exported):
    opener = torch.serialization._open_file_like
    instrument(skip=["checkpoint"])
    torch.save(1, io.BytesIO())
    instrument()
    otel_torch.uninstrument()
    torch.save(1, io.BytesIO())
    assert torch.serialization._open_file_like is opener
    assert not exported()


def test_saving_inside_a_compiled_function_leaves_its_graphs_alone(exported):
    def graphs():
        def work(x):
            y = x + 1
            torch.save(y, io.BytesIO())
            return y * 2

        seen = []
        torch.compiler.reset()
        with warnings.catch_warnings(record=True) as warned:
            torch.compile(work, backend=lambda graph, _: seen.append(graph.code) or graph)(torch.ones(2))
        return seen, len(warned)

    plain = graphs()
    instrument()
    assert graphs() == plain
    assert len(exported().named("torch.save")) == 1


def test_distributed_checkpoints(traced_job):
    script = """
        import torch, torch.distributed as dist
        from torch.distributed.checkpoint import async_save, load, save
        from tests.hooks.training import Transformer, instrument, loader

        dist.init_process_group("gloo")
        instrument(skip=["gc", "collectives"])
        model = Transformer()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for batch in loader(1):
            model(batch).sum().backward()
            optimizer.step()
            save(model.state_dict(), checkpoint_id="first")
            load(model.state_dict(), checkpoint_id="first")
            async_save(model.state_dict(), checkpoint_id="second").result()
        dist.destroy_process_group()
    """
    _, spans = traced_job(script, ranks=2)
    expected = [f"rank {rank}({STEP}, dcp.save, dcp.load, dcp.async_save)" for rank in range(2)]
    assert sorted(span.tree() for span in spans.of_kind("rank")) == expected
    details = sorted(span["torch.pause.detail"] for span in spans.of_kind("pause"))
    assert details == ["first"] * 4 + ["second"] * 2
