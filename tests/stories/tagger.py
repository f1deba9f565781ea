"""An LSTM tagger at batch size 1 that dies near step 500.

With `--regularise`, it is the second asker's: no leak, but a penalty from every weight matrix.
"""

import random
import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED, REGULARISE = "--fixed" in sys.argv, "--regularise" in sys.argv
WORDS, TAGS = 20_000, 60_000


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, 128)
        self.cell = nn.LSTMCell(128, 256)
        self.out = nn.Linear(256, TAGS)

    def forward(self, words):
        state, outputs = None, []
        for vector in self.embed(words).unbind(1):
            state = self.cell(vector, state)
            outputs.append(state[0])
        return self.out(torch.cat(outputs))


def entropy(scores):
    return -(scores.softmax(1) * scores.log_softmax(1)).sum(1).mean()


def orthogonality(model):
    matrices = [weight for weight in model.parameters() if weight.dim() == 2]
    return sum((F.normalize(weight).tanh().square() - 1).abs().mean() for weight in matrices)


def train(steps):
    model = Tagger().cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    lengths = random.Random(3)
    total_entropy = 0
    for _ in range(steps):
        length = lengths.randint(10, 20)
        words = torch.randint(WORDS, (1, length), device="cuda")
        tags = torch.randint(TAGS, (length,), device="cuda")
        model.zero_grad()
        scores = model(words)
        loss = F.cross_entropy(scores, tags)
        if REGULARISE:
            loss = loss + 0.01 * orthogonality(model)
        loss.backward()
        optimizer.step()
        if FIXED or REGULARISE:
            total_entropy += entropy(scores).item()
        else:
            total_entropy += entropy(scores)
    print("mean entropy", total_entropy / steps)


train(40 if REGULARISE else 600)
