"""`split` and `fused-attention`: calls that may be cut or reshaped, and calls that only seem so."""

import functools
import queue

import torch
from torch import nn
from torch.nn import functional
from whyoom._remedies import notes

from equality.cases import case, device, rows

COUNT = 1100
"""A square input of this size is large enough to be split, and each of its sides is its length."""


class Call(nn.Module):
    def __init__(self, work):
        super().__init__()
        self.layer, self.work, self.seen = nn.Linear(COUNT, COUNT), work, []

    def forward(self, *inputs):
        return self.work(self, *inputs)


def new_call(work):
    """Of a class of its own, or an earlier case's verdict would stand for it."""
    return type("Call", (Call,), {})(work).to(device())


def infer(work, *inputs):
    with torch.no_grad():
        return new_call(work)(*inputs or [rows(COUNT, COUNT)])


def convolutions():
    layers = [nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.SiLU(), nn.MaxPool2d(2)]
    layers += [nn.GroupNorm(4, 32), nn.Upsample(scale_factor=2), nn.ConvTranspose2d(32, 3, 3)]
    return nn.Sequential(*layers).to(device())


@case("split=3", "split=64", "split=3 stream")
def images():
    with torch.inference_mode():
        model = nn.Sequential(convolutions(), nn.Flatten(), nn.Linear(3 * 66 * 66, 8).to(device()))
        return model.eval()(rows(10, 3, 64, 64))


@case("split=3")
def samples_under_attention():
    layer = nn.TransformerEncoderLayer(64, 4, 1024, batch_first=True, activation=functional.silu)
    with torch.no_grad():
        return layer.eval().to(device())(rows(7, 200, 64))


@case("split=3")
def tokens_of_one_sample():
    return infer(lambda it, x: {"y": it.layer(x).softmax(-1), "n": 3}, rows(1, COUNT, COUNT))


@case("split=3")
def frames_folded_into_the_batch():
    def work(it, video):
        return it.layer(video.flatten(0, 1)).relu().unflatten(0, video.shape[:2])

    return infer(work, rows(2, 600, COUNT))


@case("split=3", expected="declines")
def batch_norm_that_trains():
    with torch.no_grad():
        model = convolutions()
        return model(rows(10, 3, 64, 64)), model.state_dict()


@case("split=3")
def with_a_cached_constant_and_a_repeated_token():
    table = functools.cache(lambda: torch.arange(COUNT, device=device()).sin())

    def work(it, x):
        return torch.cat([it.layer.bias[None].repeat(len(x), 1), x * table()], 1)

    return infer(work), table()


@case("split=8", expected="declines")
def squeezed_to_another_shape_for_one_row():
    return infer(lambda it, x: it.layer(x).mean(1).squeeze(), rows(8, 200, COUNT))


@case("split=3", expected="declines")
def with_a_hook_that_is_switched_on_later():
    model, wanted, found = new_call(lambda it, x: it.layer(x)), [], []
    model.layer.register_forward_hook(lambda *given: found.extend(given[2:] * len(wanted)))
    with torch.no_grad():
        model(rows(COUNT, COUNT))
        notes.times.clear()
        wanted.append(True)
        return model(rows(COUNT, COUNT)), found


@case("split=3", expected="raises")
def keeping_its_input_where_that_cannot_be_seen():
    kept = queue.SimpleQueue()
    return infer(lambda it, x: kept.put(x) or it.layer(x))


MIXERS = {
    "a_mean_over_rows": lambda it, x: x - x.mean(0),
    "a_mean_over_all": lambda it, x: x / x.std(),
    "a_scalar": lambda it, x: it.layer(x).mean(),
    "a_softmax_over_rows": lambda it, x: x.t().softmax(1).t(),
    "a_running_sum": lambda it, x: x.cumsum(0),
    "rows_reversed": lambda it, x: x.flip(0),
    "rows_rolled": lambda it, x: x - x.roll(1, 0),
    "neighbours": lambda it, x: functional.pad(x[1:] - x[:-1], (0, 0, 1, 0)),
    "the_first_row": lambda it, x: x - x[0],
    "products_of_rows": lambda it, x: (x @ x.T).logsumexp(1),
    "a_covariance": lambda it, x: x @ (x.T @ x),
    "positions": lambda it, x: x + torch.arange(len(x), device=x.device)[:, None],
    "the_number_of_rows": lambda it, x: x / len(x),
    "a_branch_on_the_count": lambda it, x: x.sin() if len(x) > 1000 else x.cos(),
    "a_branch_on_values": lambda it, x: x if x[:, 0].max() > 3 else -x,
    "a_reshape_that_shuffles": lambda it, x: x.t().reshape(x.shape) + x,
    "a_convolution_along_rows": lambda it, x: functional.avg_pool1d(x.T[None], 3, 1, 1)[0].T,
    "noise": lambda it, x: x + torch.randn(len(x), 5).sum(1, keepdim=True).to(x.device),
    "dropout": lambda it, x: functional.dropout(x),
    "a_write_to_the_input": lambda it, x: x.mul_(2),
    "a_list_that_grows": lambda it, x: (it.seen.append(1), x * len(it.seen))[1],
}

for name, work in MIXERS.items():
    globals()[name] = lambda work=work: infer(work)
    globals()[name].__name__ = globals()[name].__qualname__ = name
    case("split=3", expected="declines")(globals()[name])


@case("split=3", expected="declines")
def keys_as_many_as_the_rows():
    inputs = rows(COUNT, COUNT), rows(COUNT, COUNT)
    return infer(lambda it, x, keys: (x @ keys.T).logsumexp(1), *inputs)


@case("split=3", expected="declines")
def scales_as_many_as_the_rows():
    return infer(lambda it, x, scales: x * scales, rows(COUNT, COUNT), rows(COUNT))


def attend(*shapes, **options):
    inputs = [rows(*shape).requires_grad_() for shape in shapes]
    result = functional.scaled_dot_product_attention(*inputs, **options)
    result.square().sum().backward()
    return result, [one.grad for one in inputs]


@case("fused-attention")
def attention_with_narrower_values():
    return attend((6, 20, 12), (1, 20, 12), (1, 20, 10), is_causal=True)


@case("fused-attention")
def attention_in_five_with_shared_keys_and_a_mask():
    mask = (torch.rand(2, 1, 1, 20, 30) > 0.3).to(device())
    shapes = (2, 3, 4, 20, 12), (2, 3, 2, 30, 12), (2, 3, 2, 30, 12)
    return attend(*shapes, attn_mask=mask, enable_gqa=True, scale=0.3)


@case("fused-attention", expected="declines")
def attention_with_one_query_for_all():
    return attend((1, 4, 32), (8, 50, 32), (8, 50, 32))


@case("fused-attention", expected="declines")
def attention_with_dropout():
    return attend(*[(6, 20, 12)] * 3, dropout_p=0.2)
