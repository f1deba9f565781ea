"""An episode's log-probabilities keep their graphs until its one backward call."""

import torch
from torch import nn

policy = nn.Sequential(nn.Linear(8, 2048), nn.Tanh(), nn.Linear(2048, 4))
optimizer = torch.optim.Adam(policy.parameters())
for episode in range(10):
    log_probabilities = []
    for _ in range(20 + episode):
        choices = torch.distributions.Categorical(logits=policy(torch.randn(8, 8)))
        log_probabilities.append(choices.log_prob(choices.sample()))
    optimizer.zero_grad()
    torch.stack(log_probabilities).mean().backward()
    optimizer.step()
