"""A Hugging Face Trainer whose loss function keeps each step's logits."""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments


class Watchful(Trainer):
    def __init__(self, **options):
        super().__init__(**options)
        self.seen = []

    def compute_loss(self, model, inputs, **_):
        outputs = model(**inputs)
        self.seen.append(outputs.logits.detach())  # cause
        return outputs.loss


model = GPT2LMHeadModel(GPT2Config(vocab_size=2000, n_embd=32, n_layer=2, n_head=2))
data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(2000, (96, 24))]
arguments = TrainingArguments(
    sys.argv[1], num_train_epochs=2, per_device_train_batch_size=8, save_strategy="no", report_to=[]
)
Watchful(model=model, args=arguments, train_dataset=data).train()
