"""`checkpoint`, `save-on-host` and `chunked-loss`: blocks with state, and losses of every form."""

import collections
import random

import numpy
import torch
from torch import nn
from torch.nn import functional

from equality.cases import WIDTH, Block, blocks, case, device, rows, train

BOTH = "checkpoint", "save-on-host"
calls = 0
collected = []


def many_rows():
    return rows(256, WIDTH)


@case(*BOTH, "checkpoint save-on-host", "checkpoint=Sequential")
def with_batch_norm_and_dropout():
    def block():
        layers = nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.Dropout(0.3)
        return nn.Sequential(*layers, nn.ReLU(inplace=True))

    return train(nn.Sequential(block(), block(), block()), lambda: rows(4, 8, 32, 32))


@case("checkpoint")
def with_spectral_and_weight_norm():
    model = blocks()
    nn.utils.parametrizations.spectral_norm(model[1].up)
    nn.utils.spectral_norm(model[2].up)
    nn.utils.weight_norm(model[3].up)
    return train(model)


@case("checkpoint")
def with_generators_of_every_kind():
    own, numpys, pythons = (
        torch.Generator().manual_seed(1),
        numpy.random.default_rng(1),
        random.Random(1),
    )

    def work(block, x):
        numbers = random.random() + numpy.random.rand() + numpys.random() + pythons.random()
        return block.usual(x * torch.rand(x.shape, generator=own).to(x.device) * numbers / 4)

    return train(blocks(work)), torch.rand(1, generator=own), numpys.random(), random.random()


@case("checkpoint")
def with_counters_and_lists():
    def work(block, x):
        global calls
        calls += 1
        block.count = getattr(block, "count", 0) + 1
        block.average.lerp_(x.detach().mean(0), 0.1)
        collected.append(x.detach().mean())
        return block.usual(x * (1 + calls % 3) / block.count + block.average.clone())

    model = blocks(work)
    for block in model[1:]:
        block.register_buffer("average", torch.zeros(WIDTH))
    return train(model), calls, collected, model[1].count


@case(*BOTH)
def with_features_that_a_hook_collects():
    model, features = blocks(), []
    model[2].up.register_forward_hook(lambda _module, _inputs, result: features.append(result))
    return train(
        model, many_rows, loss=lambda it: it.square().mean() + features.pop(0).abs().mean()
    )


@case("checkpoint")
def switched_to_eval_before_backward():
    model = nn.Sequential(*[nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout()) for _ in range(2)])
    result = model.to(device())(rows())
    model.eval()
    result.square().sum().backward()
    return [one.grad for one in model.parameters()], model[0].training


@case(*BOTH)
def under_autocast():
    model = blocks().to(device())
    with torch.autocast(device(), torch.bfloat16):
        result = model(many_rows())
    result.float().square().mean().backward()
    return [one.grad for one in model.parameters()]


@case(*BOTH)
def with_a_gradient_penalty_and_a_kept_graph():
    model, inputs = blocks().to(device()), many_rows().requires_grad_()
    result = model(inputs)
    (slope,) = torch.autograd.grad(result.sum(), inputs, create_graph=True)
    slope.square().mean().backward(retain_graph=True)
    result.mean().backward()
    return inputs.grad, [one.grad for one in model.parameters()]


@case(*BOTH)
def with_attention_on_views():
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 256, batch_first=True)
    return train(nn.TransformerEncoder(layer, 2), lambda: rows(4, 64, WIDTH))


@case("checkpoint")
def called_one_by_one():
    model, x = nn.ModuleList([Block(), Block()]).to(device()), rows()
    for block in [*model, *model]:
        x = block(x)
    x.square().mean().backward()
    return [one.grad for one in model.parameters()]


@case("checkpoint", expected="declines")
def changing_its_input_in_place():
    return train(blocks(lambda block, x: block.usual(functional.leaky_relu(x, 0.2, inplace=True))))


@case("checkpoint", expected="declines")
def changing_a_large_buffer():
    def work(block, x):
        block.queue.add_(x.detach().mean())
        return block.usual(x + block.queue[0].clone())

    model = blocks(work)
    for block in model[1:]:
        block.register_buffer("queue", torch.zeros(1000, WIDTH))
    return train(model)


@case("checkpoint", expected="declines")
def checkpointed_by_the_program():
    model = blocks().to(device())
    result = torch.utils.checkpoint.checkpoint(model, rows(), use_reentrant=False)
    result.square().mean().backward()
    return [one.grad for one in model.parameters()]


@case("checkpoint", expected="raises")
def with_state_that_cannot_be_seen():
    numbers = iter(range(1, 100))
    return train(blocks(lambda block, x: block.usual(x * next(numbers) / 10)))


@case("checkpoint", expected="declines")
def changing_a_large_buffer_through_its_data():
    def work(block, x):
        block.codebook.data.mul_(0.999)
        return block.usual(x + block.codebook[0].clone())

    model = blocks(work)
    for block in model[1:]:
        block.register_buffer("codebook", torch.ones(1000, WIDTH))
    return train(model)


@case("checkpoint")
def with_a_counter_an_array_and_a_lazy_layer():
    counter, array = collections.Counter(), numpy.zeros(2)

    def work(block, x):
        counter["calls"] += 1
        array[0] += 1
        return block.usual(x)

    model = blocks(work)
    model[1].up = nn.LazyLinear(WIDTH)
    return train(model), counter["calls"], array


@case("checkpoint")
def frozen_for_its_call_and_thawed_before_backward():
    model, inputs = blocks().to(device()).requires_grad_(False), rows().requires_grad_()
    result = model(inputs)
    model.requires_grad_(True)
    result.square().mean().backward()
    return inputs.grad


@case(*BOTH, expected="declines")
def in_a_jacobian():
    return torch.func.jacrev(blocks().to(device()))(rows(1, WIDTH))


@case("save-on-host")
def with_gates_that_share_their_memory():
    return train(nn.GRUCell(WIDTH, WIDTH), many_rows)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = (
            nn.Embedding(300, 16),
            nn.Linear(16, 16),
            nn.Linear(16, 300),
        )
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.mix(self.embed(tokens)).tanh())


def language(loss):
    tokens = torch.randint(300, (3, 21)).to(device())
    labels = tokens.masked_fill(tokens < 60, -100)
    return train(LanguageModel(), lambda: tokens, loss=lambda logits: loss(logits, labels))


@case("chunked-loss")
def shifted_masked_and_smoothed():
    def loss(logits, labels):
        shifted = logits[..., :-1, :].contiguous().float().view(-1, logits.size(-1))
        return nn.CrossEntropyLoss(label_smoothing=0.1)(shifted, labels[:, 1:].flatten())

    return language(loss)


@case("chunked-loss")
def summed_by_the_program_and_read_later():
    def loss(logits, labels):
        each = functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        return each.square().mean() + logits.logsumexp(-1).mean() / 10

    return language(loss)


@case("chunked-loss")
def logits_under_autocast():
    model, tokens = LanguageModel().to(device()), torch.randint(300, (3, 21)).to(device())
    with torch.autocast(device(), torch.bfloat16):
        loss = functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
    loss.backward()
    return loss, [one.grad for one in model.parameters()]


@case("chunked-loss", expected="declines")
def scaled_in_place_after_a_view():
    def loss(logits, labels):
        flat = logits.view(-1, 300)
        logits /= 2
        return functional.cross_entropy(flat, labels.flatten())

    return language(loss)


@case("chunked-loss", expected="declines")
def with_class_weights_or_part_of_the_vocabulary():
    def loss(logits, labels):
        part = functional.cross_entropy(logits[..., :200].flatten(0, 1), labels.flatten() % 200)
        weights = torch.linspace(1, 2, 300, device=device())
        return part + functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), weights)

    return language(loss)


@case("chunked-loss")
def logits_read_after_the_update():
    kept = collections.deque()
    language(
        lambda it, labels: (
            kept.append(it) or functional.cross_entropy(it.view(-1, 300), labels.view(-1))
        )
    )
    return kept[0] + 0


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(_, given):
        return given / 2

    @staticmethod
    def backward(_, gradient):
        return gradient / 2


@case("chunked-loss", expected="declines")
def logits_in_a_custom_function():
    return language(lambda logits, _: Halved.apply(logits).logsumexp(-1).mean())
