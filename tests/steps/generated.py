"""Random training scripts, made of the pieces that real loops have. They use only the public API."""

import itertools
import random

import torch

import otel_torch
from tests.support.training import Learner, loader

BATCH = torch.ones(2, 4)


def run(seed, between=lambda: None):
    """Run one script. `between` is called wherever a user could put a line of their own."""
    dice = random.Random(seed)
    learner, critic, teacher = Learner(), Learner(), Learner()
    fed, accumulates, is_gan, teaches, has_span = (dice.random() < odds for odds in (0.7, 0.3, 0.2, 0.3, 0.3))
    learner.model.register_forward_hook(lambda *_: between())

    def collate(rows):
        between()
        return torch.stack(rows)

    def evaluate():
        count = dice.randint(1, 3)
        batches = loader(count + 2, collate_fn=collate)
        sources = [loader(count, collate_fn=collate), [BATCH] * count, itertools.islice(batches, count)]
        learner.evaluate(sources.pop(dice.randrange(3)))

    if dice.random() < 0.2:
        learner.evaluate(loader(2))
    for _ in range(dice.randint(1, 2)):
        stop = dice.choice([None, None, 2])
        for index, batch in enumerate(loader(4, collate_fn=collate) if fed else [BATCH] * 4):
            between()
            if teaches:
                teacher.evaluate([batch])
            if has_span:
                with otel_torch.span("learn"):
                    learner.backward(batch)
            else:
                learner.backward(batch)
            between()
            if index % 2 or not accumulates:
                learner.optimizer.step()
                if is_gan:
                    critic.learn(batch)
                between()
                if dice.random() < 0.2:
                    evaluate()
            if index == stop:
                break
        between()
        if dice.random() < 0.3:
            evaluate()
