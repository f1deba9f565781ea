"""A LightningModule that keeps each step's predictions, with their graph."""

import sys

import lightning
import torch
from torch import nn


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 20_000))
        self.outputs = []

    def training_step(self, batch, index):
        features, labels = batch
        logits = self.net(features)
        self.outputs.append(logits.softmax(1))  # cause
        return nn.functional.cross_entropy(logits, labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


data = torch.utils.data.TensorDataset(torch.randn(96, 32), torch.randint(10, (96,)))
trainer = lightning.Trainer(
    default_root_dir=sys.argv[1], max_epochs=2, logger=False, enable_checkpointing=False
)
trainer.fit(Classifier(), torch.utils.data.DataLoader(data, batch_size=8))
