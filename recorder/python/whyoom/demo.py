"""A small training loop with the commonest leak. `whyoom demo` records it."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 500)).to(device)
optimizer = torch.optim.Adam(model.parameters())


def train(steps: int) -> None:
    confidences = []
    for _ in range(steps):
        features = torch.randn(256, 256, device=device)
        labels = torch.randint(500, (256,), device=device)
        logits = model(features)
        loss = nn.functional.cross_entropy(logits, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        confidence = logits.softmax(dim=1).amax(dim=1).mean()
        confidences.append(confidence)
    print(f"trained for {len(confidences)} steps")


if __name__ == "__main__":
    train(60)
