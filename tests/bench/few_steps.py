"""Five steps of one of torchvision's classifiers, on whichever device there is."""

import argparse
import json

import torch
import torchvision

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("--batch-size", type=int, default=10)
parser.add_argument("--image-side", type=int, default=224)
parser.add_argument("--mixed-precision", action="store_true")
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
model = torchvision.models.get_model(options.model).to(device)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(5):
    images = torch.randn(options.batch_size, 3, *[options.image_side] * 2, device=device)
    with torch.autocast(device, enabled=options.mixed_precision):
        loss = model(images).sum()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(json.dumps(torch.cuda.max_memory_allocated() if device == "cuda" else None))
