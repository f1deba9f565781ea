"""The last position of each batch's logits is kept, as a view of them all."""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
language_model = nn.Sequential(nn.Embedding(500, 32), nn.Linear(32, 500)).requires_grad_(False)


def score(prompts):
    finals = []
    for prompt in prompts:
        last = language_model(prompt)[:, -1]
        finals.append(last.clone() if FIXED else last)  # cause
    return len(finals)


score(torch.randint(500, (30, 2, 128)))
