"""Keys and values are kept in lists, by functions with no module around them."""

import torch

weight, keys, values = torch.randn(1024, 3072), [], []
token = torch.randn(16, 1, 1024)
for _ in range(60):
    query, key, value = (token @ weight).view(16, 1, 3, 8, 128).permute(2, 0, 3, 1, 4)
    keys.append(key)
    values.append(value)
    mixed = torch.nn.functional.scaled_dot_product_attention(
        query, torch.cat(keys, 2), torch.cat(values, 2)
    )
    token = mixed.transpose(1, 2).flatten(2).tanh()
