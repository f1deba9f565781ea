"""A hook on a tensor refers to the object that keeps the tensor."""

import sys
import weakref

import torch


class Probe:
    def watch(self, tensor):
        self.watched = tensor  # cause
        owner = weakref.proxy(self) if "--fixed" in sys.argv else self
        tensor.grad_fn.register_hook(lambda *_: owner)


model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Tanh(), torch.nn.Linear(256, 1))
for _ in range(30):
    score = model(torch.randn(512, 256)).mean()
    Probe().watch(score.exp() * model(torch.randn(512, 256)).mean())
    score.backward()
