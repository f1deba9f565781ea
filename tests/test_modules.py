"""Blocks whose module is not simply the one that was being called. The page's tests have a Llama."""

import pytest
from harness import MIB, device, run

pytestmark = pytest.mark.cuda


def by_module(script, trace, role):
    modules = device(run(script, trace=trace, cuda={}).report(), "cuda:0")["modules"]
    return {
        one["path"]: one["breakdown"][role] // MIB
        for one in modules
        if one["breakdown"][role] >= MIB
    }


def test_a_head_that_is_not_in_the_loss_gets_no_gradient(write, trace):
    script = write("""
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.unused = (torch.nn.Linear(1024, 1024, bias=False) for _ in range(2))
            def forward(self, x):
                hidden = self.body(x)
                return hidden, self.unused(hidden)
        net = Net().cuda()
        for step in range(30):
            net(torch.ones(8, 1024, device="cuda"))[0].sum().backward()
            torch.empty((1 << 40) if step == 29 else 1, device="cuda")
            net.zero_grad()
    """)
    assert by_module(script, trace, "gradients") == {"net.body": 4}


def test_buffers_belong_to_their_modules(write, trace):
    script = write("""
        class Masked(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("mask", torch.ones(1 << 20))
        net = torch.nn.ModuleDict({"own": Masked(), "norm": torch.nn.BatchNorm1d(1 << 18)}).cuda()
    """)
    assert by_module(script, trace, "parameters") == {"net.own": 4, "net.norm": 4}


def test_weights_that_a_hook_moves_in_are_parameters(write, trace):
    script = write("""
        net = torch.nn.Linear(2048, 2048).requires_grad_(False)
        net.register_forward_pre_hook(lambda *_: net.cuda() and None)
        net.register_forward_hook(lambda *_: net.cpu() and None)
        for _ in range(6):
            net(torch.ones(8, 2048, device="cuda"))
    """)
    assert by_module(script, trace, "parameters") == {"net": 16}


def test_each_model_has_one_name_of_its_own(write, trace):
    script = write("""
        class Net(torch.nn.Module):
            def __init__(self, width):
                super().__init__()
                self.first, self.last = (torch.nn.Linear(1024, width, bias=False) for _ in range(2))
            def forward(self, x):
                return self.first(x) + self.last(x)
        class Agent:
            def __init__(self):
                self.actor, self.critic = Net(2048).cuda(), Net(1024).cuda()
        agent, models = Agent(), [Net(1536).cuda(), Net(512).cuda()]
        ones = torch.ones(64, 1024, device="cuda")
        for layer in agent.actor.modules():
            pass
        for step in range(6):
            agent.actor(ones).sum().backward()
            agent.critic(ones).sum().backward()
            for model in models:
                model(ones).sum().backward()
    """)
    found = by_module(script, trace, "parameters")
    assert (found["actor"], found["critic"]) == (16, 8)
    assert sorted(found.values()) == [4, 8, 12, 16] and {"models", "models#2"} < found.keys()
