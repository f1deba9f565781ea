"""Five steps of resnet50 at batch size 32, on whichever device there is."""

import torch
import torchvision

device = "cuda" if torch.cuda.is_available() else "cpu"
model = torchvision.models.resnet50().to(device)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(5):
    model(torch.randn(32, 3, 224, 224, device=device)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
