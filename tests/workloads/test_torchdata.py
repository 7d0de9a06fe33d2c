import pytest
import torch

import otel_torch
from tests.support.training import Learner, numbers

pytestmark = pytest.mark.workloads


def test_a_stateful_loader_has_its_fetches_and_the_start_of_its_workers(exported):
    from torchdata.stateful_dataloader import StatefulDataLoader

    otel_torch.instrument()
    learner = Learner()
    loader = StatefulDataLoader(torch.ones(4, 4), batch_size=2, num_workers=1, persistent_workers=True)
    for _ in range(2):
        for batch in loader:
            learner.learn(batch)
    spans = exported()
    assert numbers(spans) == [0, 1, 2, 3]
    assert [span["torch.step"] for span in spans.named("data")] == [0, 1, 2, 3]
    assert [span["torch.pause.detail"] for span in spans.named("loader_start")] == [
        "1 worker",
        "1 persistent worker",
    ]
