"""Two ranks train in each way that test_deepspeed.py looks at. Each way is a run of its own."""

import json
import os
import runpy
from pathlib import Path

import deepspeed
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import otel_torch
from examples.deepspeed_zero import make_engine, train
from otel_torch.integrations.transformers import OtelTorchCallback

EXAMPLES = Path(__file__).parents[2] / "examples"
# On CPUs, DeepSpeed would spend a minute compiling a faster all-reduce.
deepspeed.ops.__compatible_ops__ = {}
global_steps = {}


def begin(name):
    torch.distributed.barrier()
    otel_torch.configure(run_id=name, print_summary=False)


def under_trainer(stage, accumulation, callbacks):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    zero = {"stage": stage, "reduce_bucket_size": 1e5, "allgather_bucket_size": 1e5}
    batch = {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}
    arguments = TrainingArguments(
        "trainer",
        max_steps=3,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=accumulation,
        report_to=[],
        save_steps=3,
        disable_tqdm=True,
        ddp_backend="gloo",
        optim="adamw_torch",
        deepspeed={**batch, "zero_optimization": zero},
    )
    data = [{"input_ids": x, "labels": x} for x in torch.randint(64, (64, 8))]
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes))
    trainer = Trainer(model, arguments, train_dataset=data, callbacks=callbacks)
    trainer.train()
    return trainer.model_wrapped.global_steps


deepspeed.init_distributed("gloo")
for stage in (1, 2, 3):
    for accumulation in (1, 2):
        begin(name := f"zero-{stage}-{accumulation}")
        train(engine := make_engine(stage, accumulation), batches=6)
        global_steps[name] = engine.global_steps

begin("evaluation")
train(engine := make_engine(accumulation=1), batches=2)
engine.save_checkpoint("saved")
engine.eval()
with torch.no_grad():
    for batch in torch.utils.data.DataLoader(torch.ones(16, 64), batch_size=8):
        engine(batch)

begin("resumed")
engine = make_engine(accumulation=1)
engine.load_checkpoint("saved")
train(engine, batches=2)

begin("overflow")
engine = make_engine(accumulation=1, bf16={"enabled": True}, zero_optimization={"stage": 2})
engine.optimizer.check_grad_overflow = True
for scale in (1, float("inf"), 1):
    engine.backward(engine(torch.ones(8, 64, dtype=torch.bfloat16)).sum() * scale)
    engine.step()

begin("pipeline")
layers = deepspeed.PipelineModule([nn.Linear(4, 4), nn.Linear(4, 4)], num_stages=2, loss_fn=nn.MSELoss())
config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2}
engine = deepspeed.initialize(model=layers, optimizer=torch.optim.SGD(layers.parameters()), config=config)[0]
batches = iter(torch.utils.data.DataLoader([(torch.ones(4), torch.ones(4))] * 16, batch_size=2))
for _ in range(4):
    engine.train_batch(batches)
global_steps["pipeline"] = engine.global_steps
deepspeed.utils.groups.mpu = None  # or later engines would take the pipeline for theirs

for stage, accumulation, callbacks in ((1, 2, []), (2, 1, [OtelTorchCallback()]), (3, 2, [])):
    begin(name := f"trainer-{stage}-{accumulation}")
    global_steps[name] = under_trainer(stage, accumulation, callbacks)

begin("example")
global_steps["example"] = runpy.run_path(str(EXAMPLES / "deepspeed_zero.py"), run_name="__main__")[
    "engine"
].global_steps
if os.environ["RANK"] == "0":
    Path("global_steps.json").write_text(json.dumps(global_steps))
