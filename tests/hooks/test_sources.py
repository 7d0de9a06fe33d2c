"""`spans=` on functions that return sources of batches, and on names that are exported lazily."""

import dataclasses
import sys

import pytest
import torch
from torch.utils.data import DataLoader

import otel_torch
from tests.support.training import STEP, Learner

BATCH = torch.ones(2, 4)


class Loader:
    def __len__(self):
        return 3

    def __iter__(self):
        yield from [BATCH] * 3


class Cursor:
    __hash__ = None
    left = 3

    def __iter__(self):
        return self

    def __next__(self):
        self.left -= 1
        if self.left < 0:
            raise StopIteration
        return BATCH


class CursorLoader:
    def __iter__(self):
        return Cursor()


@dataclasses.dataclass
class Pair:
    inputs: torch.Tensor

    def __iter__(self):
        return iter([self.inputs, None])


@dataclasses.dataclass
class Shards:
    rows: torch.Tensor
    batch_size: int = 2

    def __iter__(self):
        return iter(self.rows.split(self.batch_size))


def given(value):
    return value


@pytest.fixture
def spans(exported):
    otel_torch.instrument(spans=[f"{__name__}:given=data"], skip=["gc"])
    return exported


SOURCES = {
    "generator": lambda: (BATCH for _ in range(3)),
    "built-in iterator": lambda: map(torch.clone, [BATCH] * 3),
    "iterable": Loader,
    "dataclass": lambda: Shards(torch.ones(6, 4)),
    "iterator": Cursor,
    "iterable of an iterator": CursorLoader,
    "DataLoader": lambda: DataLoader(torch.ones(6, 4), batch_size=2),
    "DataLoader's iterator": lambda: iter(DataLoader(torch.ones(6, 4), batch_size=2)),
}


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_each_next_is_a_fetch(spans, make):
    learner = Learner()
    for _ in range(2):
        for batch in given(make()):
            learner.learn(batch)
    assert spans().trees() == [STEP] * 6
    assert [span["torch.samples"] for span in spans().of_kind("rank")] == [2] * 6


@pytest.mark.parametrize("name", ["generator", "built-in iterator", "iterator"])
def test_one_iterator_may_be_returned_for_every_step(spans, name):
    learner, batches = Learner(), SOURCES[name]()
    for _ in range(3):
        learner.learn(next(given(batches)))
    assert spans().trees() == [STEP] * 3


def test_a_loader_stays_itself_and_others_of_its_class_are_left_alone(spans):
    original, loader = Loader.__iter__, Loader()
    assert given(loader) is loader
    assert len(list(Loader())) == 3
    assert spans() == []
    otel_torch.uninstrument()
    assert Loader.__iter__ is original


@pytest.mark.parametrize("batch", [(BATCH, None), [BATCH, None], Pair(BATCH), torch.stack([BATCH] * 2)])
def test_a_batch_that_can_be_unpacked_is_one_fetch(spans, batch):
    learner = Learner()
    for _ in range(2):
        inputs, _ = given(batch)
        learner.learn(inputs)
    assert spans().trees() == [STEP] * 2


LAZY = {
    "a module's __getattr__": """
def __getattr__(name):
    if name != "work":
        raise AttributeError(name)
    from .inner import work
    return work
""",
    "a module that replaces itself": """
import importlib, sys, types
class Lazy(types.ModuleType):
    def __getattr__(self, name):
        if name != "work":
            raise AttributeError(name)
        return importlib.import_module("lazily.inner").work
lazy = sys.modules[__name__] = Lazy(__name__)
lazy.__path__, lazy.__spec__ = __path__, __spec__
""",
}


@pytest.mark.parametrize("exporting", LAZY.values(), ids=LAZY)
@pytest.mark.parametrize("when", ["before", "during", "after"])
def test_a_name_that_is_exported_lazily(exported, tmp_path, monkeypatch, exporting, when):
    instrument = "import otel_torch; otel_torch.instrument(spans=['lazily:work'], skip=['gc'])\n"
    (tmp_path / "lazily").mkdir()
    (tmp_path / "lazily" / "__init__.py").write_text(instrument * (when == "during") + exporting)
    (tmp_path / "lazily" / "inner.py").write_text("def work(): return 7")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        exec(instrument * (when == "before") + "import lazily\n" + instrument * (when == "after"), {})
        assert sys.modules["lazily"].work() == sys.modules["lazily.inner"].work() == 7
    finally:
        del sys.modules["lazily"], sys.modules["lazily.inner"]
    assert exported().trees() == ["work", "work"]
