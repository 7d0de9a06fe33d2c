"""Fine-tunes distilgpt2 with LoRA for three steps of two batches."""

import json

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.integrations.trainer_job import trainer

MODEL = "distilbert/distilgpt2"


def fine_tune(directory, callbacks):
    """Gives the losses that the trainer logged."""
    torch.manual_seed(0)
    adapter = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), adapter)
    texts = [f"Step {number} waits for the slowest rank." for number in range(16)]
    examples = [
        {"input_ids": ids, "labels": ids} for ids in AutoTokenizer.from_pretrained(MODEL)(texts).input_ids
    ]
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "learning_rate": 1e-3}
    tuner = trainer(directory, examples, callbacks, model, max_steps=3, logging_steps=1, **options)
    tuner.train()
    return [entry["loss"] for entry in tuner.state.log_history if "loss" in entry]


if __name__ == "__main__":
    from otel_torch.integrations.transformers import OtelTorchCallback

    losses = fine_tune("output", [OtelTorchCallback()])
    if torch.distributed.get_rank() == 0:
        print(json.dumps(losses))
    torch.distributed.destroy_process_group()
