"""`offload` and `stream`: the ways in which a program can read or write a weight."""

import copy
import io
import threading

import torch
from torch import nn

from equality.cases import WIDTH, Block, blocks, case, device, rows, train

BOTH = "offload", "stream"


def two_models():
    return blocks().to(device()), blocks().to(device())


def in_turn(*models):
    with torch.no_grad():
        return [model(rows()) for model in models * 2]


@case(*BOTH, "stream=1MiB")
def models_in_turn():
    return in_turn(*two_models())


@case(*BOTH)
def loaded_after_the_move():
    one, other = two_models()
    in_turn(one, other)
    one.load_state_dict(other.state_dict())
    return in_turn(one, other)


@case(*BOTH)
def written_in_every_way():
    one, other = two_models()
    in_turn(other, one)
    one[3].up.weight.data += 0.1
    one[1].up.weight.data.mul_(2)
    one[2].up.weight.data = torch.eye(WIDTH, device=device())
    with torch.no_grad():
        one[3].down.weight[0] = 1
        nn.init.zeros_(other[1].down.weight)
        other.state_dict()["2.up.weight"].mul_(3)
        torch._foreach_mul_([other[0].weight, one[0].weight], 0.5)
    return in_turn(other, one), one.state_dict()


@case(*BOTH)
def written_through_held_aliases():
    one, other = two_models()
    aliases = [one[1].up.weight.detach(), one[2].up.weight.data, one[3].up.weight.detach().t()]
    before = in_turn(one, other)
    for alias in aliases:
        alias.zero_()
    del aliases, alias
    return before, in_turn(other, one)


@case(*BOTH)
def converted_after_the_move():
    one, other = two_models()
    in_turn(one, other)
    with torch.no_grad():
        doubled = one.double()(rows().double())
        return doubled, other.cpu()(torch.ones(2, WIDTH)), one.half().float().state_dict()


@case(*BOTH)
def in_channels_last():
    model = nn.Sequential(*[nn.Sequential(nn.Conv2d(48, 48, 3)) for _ in range(3)])
    model.to(device(), memory_format=torch.channels_last)
    return model(rows(2, 48, 9, 9)), list(model[0][0].weight.stride())


@case(*BOTH)
def saved_and_copied():
    one, other = two_models()
    in_turn(one, other)
    files = io.BytesIO(), io.BytesIO()
    torch.save(one.state_dict(), files[0])
    torch.save(other, files[1])
    state, again = (torch.load(io.BytesIO(it.getvalue()), weights_only=False) for it in files)
    assert type(state["0.weight"]) is torch.Tensor
    return state, in_turn(copy.deepcopy(one), again, one)


@case(*BOTH)
def built_on_the_device():
    with torch.device(device()):
        one, other = blocks(), blocks()
    one.apply(lambda it: isinstance(it, nn.Linear) and nn.init.normal_(it.weight, std=0.05))
    return in_turn(one, other)


@case(*BOTH)
def tied_and_read_outside_forward():
    one, other = two_models()
    one[2].up.weight = one[1].up.weight
    other[1].up.weight = nn.Parameter(one[3].up.weight)
    with torch.no_grad():
        other[1].up.weight.mul_(2)
        return in_turn(one, other), rows() @ one[1].down.weight.T, other[2].up.weight.norm()


@case(*BOTH)
def in_inference_mode():
    with torch.inference_mode():
        one, other = two_models()
        one[1].up.weight.mul_(2)
        return in_turn(one, other)


@case(*BOTH)
def padded_by_the_encoders_fast_path():
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 256, batch_first=True)
    encoder, other = nn.TransformerEncoder(layer, 3).eval().to(device()), blocks().to(device())
    padding = (torch.arange(6) >= torch.tensor([[6], [3]])).to(device())
    in_turn(other)
    with torch.no_grad():
        return encoder(rows(2, 6, WIDTH), src_key_padding_mask=padding)


@case(*BOTH)
def recurrent():
    model, other = nn.LSTM(WIDTH, WIDTH, 2).to(device()), blocks().to(device())
    return in_turn(model, other)


@case(*BOTH)
def compiled():
    one, other = two_models()
    in_turn(one, other)
    with torch.no_grad():
        return in_turn(one, torch.compile(other, backend="eager"))


@case(*BOTH)
def on_two_threads():
    models, inputs, found = two_models(), rows(), [[], []]

    def work(index):
        with torch.no_grad():
            found[index] += [models[index](inputs) for _ in range(30)]

    threads = [threading.Thread(target=work, args=[index]) for index in (0, 1)]
    for method in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            method(thread)
    return found


@case(*BOTH)
def trained_beside_a_teacher():
    student, teacher = two_models()
    optimizer = torch.optim.Adam(student.parameters(), fused=True)
    for _ in range(3):
        inputs = rows()
        result = student(inputs)
        with torch.no_grad():
            target = teacher(inputs)
        (result - target).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            for average, weight in zip(teacher.parameters(), student.parameters(), strict=True):
                average.lerp_(weight, 0.1)
    return student.state_dict(), teacher.state_dict()


@case("stream checkpoint", "stream checkpoint save-on-host")
def frozen_but_for_its_biases():
    model = blocks()
    for name, weight in model.named_parameters():
        weight.requires_grad_(name.endswith("bias"))
    return train(model, lambda: rows(256, WIDTH))


@case(*BOTH, expected="raises")
def read_by_compiled_code():
    one, other = Block().to(device()), Block().to(device())
    in_turn(one, other)
    with torch._C.DisableTorchFunction():
        return one.up.weight.sum()


@case(*BOTH)
def restored_from_a_backup_after_new_data():
    one, other = two_models()
    in_turn(one, other)
    backup = one.state_dict()
    for weight in one.parameters():
        weight.data = torch.zeros(weight.shape, device=device())
    one.load_state_dict(backup)
    return in_turn(one, other)


@case(*BOTH)
def under_a_function_transform():
    one, other = two_models()
    in_turn(one, other)
    return torch.func.jvp(one, (rows(),), (rows(),))
