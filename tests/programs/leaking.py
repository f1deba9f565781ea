"""Trains as many steps as each line of its input says, and keeps each step's output."""

import sys
import time

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Linear(1024, 1024).to(device)
optimizer = torch.optim.Adam(model.parameters())
outputs = []
for line in sys.stdin:
    for _ in range(int(line)):
        output = model(torch.randn(1024, 1024, device=device))
        optimizer.zero_grad()
        output.sum().backward()
        optimizer.step()
        outputs.append(output.detach())  # cause
        time.sleep(0.01)
    print(len(outputs), flush=True)
