"""Trains a Llama of six layers, and prints what torch says that each of its modules has.

It is counted halfway through the last backward pass, where it also asks for more than there is.
"""

import collections
import json
import re

import torch
from transformers import LlamaConfig, LlamaForCausalLM

config = LlamaConfig(
    hidden_size=256, intermediate_size=512, num_hidden_layers=6, num_attention_heads=4
)
with torch.device("cuda"):
    model = LlamaForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters())


def count_and_run_out(_):
    sums = collections.defaultdict(collections.Counter)
    for name, weight in model.named_parameters(prefix="model"):
        state = sum(one.nbytes for one in optimizer.state[weight].values() if one.is_cuda)
        parts = re.sub(r"\d+", "*", name).split(".")
        for depth in range(1, len(parts)):
            sums[".".join(parts[:depth])].update(
                parameters=weight.nbytes,
                gradients=0 if weight.grad is None else weight.grad.nbytes,
                optimizer_state=state,
            )
    print(json.dumps(sums), flush=True)
    torch.empty(1 << 40, device="cuda")


for step in range(6):
    if step == 5:
        model.model.layers[3].self_attn.o_proj.weight.register_post_accumulate_grad_hook(
            count_and_run_out
        )
    ids = torch.randint(config.vocab_size, (4, 512), device="cuda")
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
