"""How a case is declared, and the parts that many share."""

from dataclasses import dataclass

import torch
from torch import nn

ALL = {}
WIDTH = 160
"""A square float32 weight of this width is just large enough to be moved."""


@dataclass
class Case:
    function: object
    remedies: tuple
    expected: str
    """`acts` and `declines` mean the same results. `raises` means whyoom's own error."""


def case(*remedy_sets, expected="acts"):
    """Each of `remedy_sets` is the values for `--with`, with spaces between."""

    def declare(function):
        for remedies in remedy_sets:
            name = f"{function.__name__} with {remedies}"
            ALL[name] = Case(function, tuple(remedies.split()), expected)
        return function

    return declare


def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


def rows(*shape):
    return torch.randn(*shape or (4, WIDTH)).to(device())


class Block(nn.Module):
    """`work` gets the block and its input, and takes the place of the usual forward pass."""

    def __init__(self, work=None):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.work = work

    def usual(self, x):
        return x + self.down(self.up(x).tanh())

    def forward(self, x):
        return self.work(self, x) if self.work else self.usual(x)


def blocks(work=None):
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), Block(work), Block(work), Block(work))


def train(model, inputs=rows, steps=3, loss=lambda result: result.square().mean()):
    """Returns the losses, the last gradients, the weights and buffers, and a further random number."""
    model.to(device())
    optimizer = torch.optim.SGD([one for one in model.parameters() if one.requires_grad], lr=0.05)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(loss(model(inputs())))
        losses[-1].backward()
        optimizer.step()
    gradients = [one.grad for one in model.parameters()]
    return losses, gradients, model.state_dict(), torch.rand(1, device=device())
