"""Twenty calls of `generate` on a tiny model with random weights. The report gives their latency and speed.

otel-torch run -- python examples/generate.py
otel-torch report traces
"""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

config = LlamaConfig(
    vocab_size=256, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
)
model = LlamaForCausalLM(config).eval()

for _ in range(20):
    prompts = torch.randint(3, 256, (2, 8))
    model.generate(prompts, min_new_tokens=16, max_new_tokens=16, do_sample=True, pad_token_id=0)
