"""TRL's SFT, DPO or GRPO trainer on a tiny model with random weights. It downloads nothing.

otel-torch run -- python examples/trl_trainers.py grpo
otel-torch report traces
"""

import sys
import time

import tokenizers
import trl
from datasets import Dataset
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

WORDS = ["<pad>", "<end>", *map(str, range(2046))]


def save_tiny_model(folder):
    vocabulary = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "<pad>")
    )
    vocabulary.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=vocabulary, pad_token="<pad>", eos_token="<end>")
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS), eos_token_id=1, **sizes)).save_pretrained(folder)
    return folder


def count(start, length=32):
    return "".join(f" {number}" for number in range(start, start + length))


def length_reward(completions, **kwargs):
    time.sleep(0.05)  # as if it asked a judge
    return [float(len(completion)) for completion in completions]


def make_trainer(method, **options):
    model = save_tiny_model("tiny-model")
    settings = {
        "output_dir": f"checkpoints/{method}",
        "max_steps": 8,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "logging_steps": 4,
        "save_steps": 4,
        "use_cpu": True,
        "bf16": False,
        "report_to": [],
        "disable_tqdm": True,
    }
    if method == "sft":
        data = Dataset.from_list([{"text": count(n, 128)} for n in range(64)])
        return trl.SFTTrainer(model, trl.SFTConfig(**settings), train_dataset=data, **options)
    if method == "dpo":
        pairs = [{"prompt": count(n), "chosen": count(n + 32), "rejected": count(999)} for n in range(64)]
        data = Dataset.from_list(pairs)
        return trl.DPOTrainer(model, args=trl.DPOConfig(**settings), train_dataset=data, **options)
    data = Dataset.from_list([{"prompt": count(n)} for n in range(64)])
    config = trl.GRPOConfig(num_generations=4, max_completion_length=16, beta=0.04, **settings)
    return trl.GRPOTrainer(model, length_reward, config, train_dataset=data, **options)


if __name__ == "__main__":
    make_trainer(sys.argv[1] if sys.argv[1:] else "grpo").train()
