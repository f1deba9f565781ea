"""Leaks on CUDA, and saves PyTorch's own records of that to the folder in its argument."""

import pickle
import sys
from pathlib import Path

import torch
from torch.cuda._memory_viz import trace_plot

torch.cuda.memory._record_memory_history(stacks="python")
model = torch.nn.Sequential(torch.nn.Linear(100, 300), torch.nn.Linear(300, 1024)).cuda()
outputs = []
for _ in range(30):
    output = model(torch.randn(256, 100, device="cuda"))
    output.sum().backward()
    outputs.append(output.detach())

folder, snapshot = Path(sys.argv[1]), torch.cuda.memory._snapshot()
(folder / "snapshot.pickle").write_bytes(pickle.dumps(snapshot))
(folder / "memory_viz.html").write_text(trace_plot(snapshot))
del snapshot["device_traces"][0][:-200]
(folder / "late.pickle").write_bytes(pickle.dumps(snapshot))
