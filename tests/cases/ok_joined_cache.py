"""Keys and values are joined in each step, by functions with no module around them."""

import torch

weight, token = torch.randn(1024, 3072), torch.randn(32, 1, 1024)
keys = values = torch.empty(32, 8, 0, 128)
for _ in range(60):
    query, key, value = (token @ weight).view(32, 1, 3, 8, 128).permute(2, 0, 3, 1, 4)
    keys, values = torch.cat([keys, key], 2), torch.cat([values, value], 2)
    mixed = (query @ keys.mT).softmax(-1) @ values
    token = mixed.transpose(1, 2).flatten(2).tanh()
