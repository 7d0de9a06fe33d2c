"""A job for the Hugging Face `Trainer` that knows nothing of otel_torch."""

import torch
from torch import nn
from transformers import Trainer, TrainingArguments

from tests.integrations.data import Examples

LEARNING_RATE = 0.1


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Linear(4, 1)

    def forward(self, x, labels):
        predictions = self.net(x)
        return {"loss": nn.functional.mse_loss(predictions, labels), "predictions": predictions}


class Distiller(Trainer):
    """Its teacher runs without gradients in eval() mode, as an evaluation does."""

    teacher = nn.Linear(4, 1).eval()

    def compute_loss(self, model, inputs, *args, **kwargs):
        with torch.no_grad():
            labels = self.teacher(inputs["x"])
        return super().compute_loss(model, {**inputs, "labels": labels}, *args, **kwargs)


def trainer(directory, data, callbacks=(), model=None, kind=Trainer, **options):
    usual = {
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "num_train_epochs": 1,
        "learning_rate": LEARNING_RATE,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "use_cpu": True,
    }
    arguments = TrainingArguments(str(directory), **{**usual, **options})
    return kind(
        model or Regressor(),
        arguments,
        train_dataset=data,
        eval_dataset=Examples(4),
        callbacks=list(callbacks),
    )
