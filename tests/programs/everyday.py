"""Everyday CUDA code, each piece checking its own shapes or values: `everyday.py [NAME...]`.

It prints what failed, as JSON.
"""

import json
import sys
import threading
import traceback

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

MIB = 1 << 20
CASES = {}


def case(function):
    CASES[function.__name__] = function


def randn(*shape, **options):
    return torch.randn(*shape, device="cuda", **options)


def growth(work):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


@case
def small_tensors_equal_the_cpus():
    def compute(device):
        ids = torch.arange(24, device=device).view(4, 6)
        ids[1] = 7
        ids[ids > 20] = -1
        scores = (ids % 5).float() / 2 + 0.25
        return [
            ids.cumsum(1),
            ids.t().contiguous(),
            ids.unique(),
            ids[ids > 6],
            ids.clamp(min=0).flatten().bincount(),
            F.one_hot(ids[0]),
            ids[0].repeat_interleave(ids[0]),
            torch.where(ids > 3, scores, 0.0).sum(0),
            scores.sort(stable=True).indices,
            F.pad(ids, (1, 2), value=9),
            torch.cat([ids, ids * 2]).masked_select(torch.cat([ids, ids]) == 7),
            ids.nonzero(),
            (2 ** ids.abs()) // 3,
        ]

    for ours, true in zip(compute("cuda"), compute("cpu"), strict=True):
        assert ours.tolist() == true.tolist()


@case
def a_mask_selects_from_a_large_tensor():
    mask = torch.arange(512)[None] < torch.tensor([10, 20, 30, 40])[:, None]
    hidden = randn(4, 512, 2048, requires_grad=True)
    chosen = hidden[mask.cuda()]
    chosen.sum().backward()
    assert chosen.shape == (100, 2048)


@case
def another_thread_has_values_too():
    seen = []
    thread = threading.Thread(target=lambda: seen.append(torch.arange(5).cuda().sum().item()))
    thread.start()
    thread.join()
    assert seen == [10]


@case
def the_programs_own_random_numbers_are_untouched():
    state = torch.get_rng_state()
    torch.randperm(10, device="cuda").tolist(), randn(1024, 1024).argmax(1).tolist()
    assert torch.equal(state, torch.get_rng_state())


@case
def made_up_values_are_harmless():
    nn.init.trunc_normal_(randn(1024, 1024), std=0.02, a=-0.04, b=0.04)
    logits = nn.Linear(512, 4000).cuda()(randn(2048, 512))
    loss = F.cross_entropy(logits, torch.zeros(2048, dtype=torch.long, device="cuda"))
    assert 0 < loss.item() < 100 and logits.isfinite().all() and not logits.isnan().any()
    assert torch.distributions.Categorical(logits=logits[:64]).sample().max() < 4000
    experts = randn(8192, 512).mm(randn(512, 16)).topk(2).indices.flatten().bincount()
    assert len(experts) == 16 and experts.min() > 0.8 * experts.max()


@case
def every_attention_backend():
    query = randn(2, 8, 2048, 64, dtype=torch.float16, requires_grad=True)
    matrix = 2 * 8 * 2048 * 2048 * 2

    def attend():
        F.scaled_dot_product_attention(query, query, query, is_causal=True).sum().backward()

    assert growth(attend) < matrix
    for name in ("FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"):
        with sdpa_kernel(getattr(SDPBackend, name)):
            assert (growth(attend) > matrix) == (name == "MATH"), name


@case
def convolutions():
    for benchmark in (False, True):
        torch.backends.cudnn.benchmark = benchmark
        layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ConvTranspose2d(8, 8, 3, groups=2)
        with torch.autocast("cuda", torch.bfloat16, enabled=benchmark):
            nn.Sequential(*layers).cuda()(randn(4, 3, 96, 96)).sum().backward()
    nn.Conv3d(2, 4, 3).cuda()(randn(1, 2, 16, 16, 16)).sum().backward()
    grid = F.affine_grid(randn(2, 2, 3, requires_grad=True), [2, 3, 64, 64], align_corners=True)
    F.grid_sample(randn(2, 3, 64, 64), grid, align_corners=True).sum().backward()


@case
def recurrent_layers():
    options = {"num_layers": 2, "bidirectional": True, "dropout": 0.1}
    for layer in (
        nn.LSTM(48, 256, proj_size=32, **options),
        nn.GRU(48, 256, **options),
        nn.RNN(48, 256, bias=False),
    ):
        layer.cuda()
        assert len({one.untyped_storage().data_ptr() for one in layer.parameters()}) == 1
        packed = nn.utils.rnn.pack_padded_sequence(randn(50, 4, 48), [50, 40, 9, 1])
        assert growth(lambda: layer(packed)[0].data.sum().backward()) < 100 * MIB  # noqa: B023


@case
def connectionist_loss():
    scores = randn(50, 16, 20, requires_grad=True).log_softmax(2)
    targets, lengths = torch.ones(16, 10, dtype=torch.long).cuda(), torch.full((16,), 10).cuda()
    F.ctc_loss(scores, targets, 5 * lengths, lengths).backward()


@case
def a_scaler_lets_each_optimizer_step():
    for options in ({}, {"fused": True}):
        model, scaler = nn.Linear(512, 512).cuda(), torch.amp.GradScaler()
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        with torch.autocast("cuda"):
            loss = model(randn(512, 512)).mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True)
        scaler.step(optimizer)
        scaler.update()
        assert len(optimizer.state) == 2 and scaler.get_scale() == 65536


@case
def linear_algebra_and_fft():
    for shape in ((300, 300), (40, 50, 50), (512, 16, 16)):
        matrix = randn(*shape)
        for name in ("qr", "svd", "eigh", "inv", "cholesky", "slogdet", "lu_factor", "pinv"):
            getattr(torch.linalg, name)(matrix)
        assert torch.linalg.solve(matrix, matrix).shape == shape
        assert torch.fft.irfft2(torch.fft.rfft2(matrix)).shape == shape
    assert (randn(8, 1, 1) @ randn(8, 1, 512)).shape == (8, 1, 512)
    assert torch.sparse.mm(torch.eye(300).to_sparse().cuda(), randn(300, 300)).shape == (300, 300)
    assert torch.special.erfcx(randn(4)).isfinite().all()


@case
def cuda_graphs():
    model = nn.Sequential(nn.Linear(512, 512), nn.ReLU()).cuda()
    graphed = torch.cuda.make_graphed_callables(model, (randn(8, 512),))
    graphed(randn(8, 512)).sum().backward()


@case
def inductor_makes_its_own_buffers():
    def chain(x):
        return (x.sin() + x.cos() * x.exp()).sum()

    x, compiled = randn(4096, 4096), torch.compile(chain)
    assert growth(lambda: compiled(x)) < x.nbytes < growth(lambda: chain(x))
    model = torch.compile(
        nn.Sequential(nn.Linear(64, 64), nn.GELU()).cuda(), mode="reduce-overhead"
    )
    for _ in range(3):
        model(randn(4, 64)).sum().backward()
        model.zero_grad()


@case
def generation_ends_at_its_length():
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {"hidden_size": 512, "intermediate_size": 512, "num_attention_heads": 8}
    with torch.device("cuda"):
        config = LlamaConfig(num_hidden_layers=2, **sizes)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    ids = torch.randint(10, 1000, (4, 300)).cuda()
    for options in ({"do_sample": True, "top_p": 0.9}, {}, {"num_beams": 2}):
        out = model.generate(ids, max_new_tokens=12, pad_token_id=0, **options)
        assert out.shape == (4, 312) and torch.equal(out[:, :300], ids)


@case
def collectives_take_the_ranks_to_be_alike():
    dist.init_process_group("nccl", init_method="tcp://localhost:1", rank=0, world_size=64)
    for group, device in ((None, "cuda"), (dist.new_group(backend="gloo"), "cpu")):
        total, names = torch.tensor([3, 4], device=device), [None] * 64
        dist.all_reduce(total, group=group)
        dist.all_gather_object(names, "same", group=group)
        dist.barrier(group)
        assert total.tolist() == [192, 256] and names == ["same"] * 64
    model = nn.parallel.DistributedDataParallel(
        nn.Linear(512, 512).cuda(), find_unused_parameters=True
    )
    for _ in range(3):
        model(randn(8, 512)).sum().backward()
    dist.destroy_process_group()


failures = {}
for name in sys.argv[1:] or CASES:
    try:
        CASES[name]()
    except Exception:
        failures[name] = traceback.format_exc()
print(json.dumps(failures))
