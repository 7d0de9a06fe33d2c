"""Runs the examples of TRL and of generation, and their variants. Each is a run of its own."""

import json
import runpy
import sys
from pathlib import Path

# This is the first import of torch, so the hooks arrive while TRL's module is half imported.
from trl import SFTTrainer  # isort: skip

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import Trainer

import otel_torch
from examples.trl_trainers import count, make_trainer
from otel_torch.integrations.transformers import OtelTorchCallback

EXAMPLES = Path(__file__).parents[2] / "examples"


def begin(name):
    otel_torch.configure(run_id=name, print_summary=False)
    torch.manual_seed(0)


def lora():
    return LoraConfig(r=4, target_modules=["q_proj", "v_proj"])


def losses(trainer):
    trainer.train()
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


for method in ("sft", "dpo", "grpo"):
    begin(method)
    sys.argv[1:] = [method]
    runpy.run_path(str(EXAMPLES / "trl_trainers.py"), run_name="__main__")

begin("generate")
runpy.run_path(str(EXAMPLES / "generate.py"))

begin("sft-lora")
held_out = Dataset.from_list([{"text": count(n)} for n in range(16)])
trainer = make_trainer("sft", peft_config=lora(), eval_dataset=held_out, callbacks=[OtelTorchCallback()])
trainer.args.eval_strategy, trainer.args.eval_steps = "steps", 4
trainer.train()
trainer.save_model("final")
assert isinstance(trainer, SFTTrainer)

begin("plain")
data = [{"input_ids": x, "labels": x} for x in torch.randint(64, (8, 8))]
trainer.args.eval_strategy, trainer.args.max_steps = "no", 1
Trainer(trainer.model, trainer.args, train_dataset=data).train()

begin("dpo-lora")
make_trainer("dpo", peft_config=lora()).train()

begin("grpo-lora")
traced = losses(make_trainer("grpo", peft_config=lora()))
otel_torch.uninstrument()
torch.manual_seed(0)
print(json.dumps({"traced": traced, "untraced": losses(make_trainer("grpo", peft_config=lora()))}))
