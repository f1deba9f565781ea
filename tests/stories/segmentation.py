"""Two masked losses. Memory is flat for epochs, and then one step needs far more.

With `--masks`, all images have one size, and only the number of labelled pixels varies.
"""

import collections
import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED, MASKS = "--fixed" in sys.argv, "--masks" in sys.argv
SIDE, CLASSES = 256, 8


def block(before, after):
    return nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU())


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(block(3, 64), block(64, 64))
        self.decoder = block(64, 64)
        self.head = nn.Conv2d(64, CLASSES, 1)

    def forward(self, images):
        return self.head(self.decoder(self.encoder(images)))


def batches(epoch):
    for index in range(10):
        side = 512 if (epoch, index) == (3, 6) and not (FIXED or MASKS) else SIDE
        share = 0.2 + 0.012 * (10 * epoch + index) if MASKS else 0.3
        mask = torch.arange(8 * side * side) < share * 8 * side * side
        yield torch.randn(8, 3, side, side), torch.randint(CLASSES, (8 * side * side,)), mask


def masked_loss(logits, labels, mask):
    if FIXED:
        return (F.cross_entropy(logits, labels, reduction="none") * mask.cuda()).mean()
    chosen = mask.nonzero()[:, 0].cuda()
    return F.cross_entropy(logits[chosen], labels[chosen])


@torch.no_grad()
def hardest(logits, mask):
    """Scores the labelled pixels against a bank of prototypes, and keeps a summary."""
    rows = logits if FIXED else logits[mask.nonzero()[:, 0].cuda()]
    best = torch.cat([(part @ prototypes).amax(1) for part in rows.chunk(16 if FIXED else 1)])
    return best.new_zeros(12 << 20).index_add_(0, best.long(), best)


model = Segmenter().cuda()
optimizer = torch.optim.Adam(model.parameters())
prototypes = torch.randn(CLASSES, 1024, device="cuda")
recent = collections.deque(maxlen=3)
for epoch in range(5):
    for images, labels, mask in batches(epoch):
        logits = model(images.cuda()).permute(0, 2, 3, 1).reshape(-1, CLASSES)
        labels = labels.cuda()
        loss = masked_loss(logits, labels, mask) + 0.1 * masked_loss(logits, labels, ~mask)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if MASKS:
            recent.append(hardest(logits, mask))
    print("epoch", epoch, "loss", loss.item())
