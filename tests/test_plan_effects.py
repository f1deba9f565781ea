"""A plan must not harm the program that follows it, and says when results change."""

import pytest
from harness import CPU, ask, problems, run, whyoom
from projections import ROOMY

pytestmark = pytest.mark.cuda

LOOP = """
    from torch import nn
    model = nn.Sequential(*({block} for _ in range(6))).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    for x in torch.utils.data.DataLoader(torch.ones(6 * 96, 4, 64, 64), 96):
        out = model(x.cuda()).mean((2, 3))
        ({loss}).backward()
        optimizer.step()
        optimizer.zero_grad()
"""
BLOCK = "nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), {}, nn.ReLU())"
CONTRASTIVE = "nn.functional.cross_entropy(out @ out.T, torch.arange(len(out), device='cuda'))"
DICE = "1 - out.sigmoid().sum() / (out.pow(2).sum() + 1)"
TRAINER = """
    import sys, transformers
    hidden, batch, length = map(int, sys.argv[1:])
    config = transformers.LlamaConfig(
        hidden_size=hidden, intermediate_size=4 * hidden, num_hidden_layers=2,
        num_attention_heads=hidden // 64, vocab_size=8000, use_cache=False,
    )
    ids = torch.ones(length, dtype=torch.long)
    options = transformers.TrainingArguments("out", per_device_train_batch_size=batch, max_steps=5, save_strategy="no")
    data = [{"input_ids": ids, "labels": ids}] * 512
    transformers.Trainer(transformers.LlamaForCausalLM(config), options, train_dataset=data).train()
"""


def changes(trace, capacity):
    return {
        one["lever"]: one for one in ask("report", trace, "--capacity", capacity)["plan"]["changes"]
    }


@pytest.mark.parametrize(
    ("norm", "loss", "changing"),
    [
        ("nn.GroupNorm(2, 4)", "out.sum()", []),
        ("nn.BatchNorm2d(4)", "out.sum()", ["accumulate", "checkpoint"]),
        ("nn.GroupNorm(2, 4)", CONTRASTIVE, ["accumulate"]),
        ("nn.GroupNorm(2, 4)", DICE, ["accumulate"]),
        ("nn.GroupNorm(2, 4)", "out.pow(2).sum(1).topk(8).values.mean()", ["accumulate"]),
        ("nn.GroupNorm(2, 4)", "out[out[:, 0].argsort()[:8]].mean()", ["accumulate"]),
        ("nn.GroupNorm(2, 4)", "out[:, 0].logcumsumexp(0).mean()", ["accumulate"]),
        ("nn.GroupNorm(2, 4)", "(out.T @ out).pow(2).sum()", ["accumulate"]),
    ],
)
def test_results_change_where_samples_depend_on_each_other(norm, loss, changing, write, trace):
    run(write(LOOP.format(block=BLOCK.format(norm), loss=loss)), trace=trace, cuda=ROOMY)
    peak = ask("report", trace)["devices"][0]["peak_allocated"]
    found = {}
    for share in (0.95, 0.8, 0.6, 0.5):
        plan = changes(trace, f"{int(peak * share)}B")
        found |= {name: one["changes_results"] for name, one in plan.items()}
    assert "accumulate" in found
    assert sorted(name for name in found if found[name]) == changing


def test_a_card_without_bfloat16_is_not_told_to_use_it_or_to_train_half_weights(
    write, trace, tmp_path
):
    whyoom(
        "rehearse", "--gpu", "T4", "-o", trace, write(TRAINER), 1024, 1, 64, cwd=tmp_path, env=CPU
    )
    seen = set()
    for megabytes in range(400, 1300, 50):
        report = ask("report", trace, "--capacity", f"{megabytes}MiB")
        plan = report["plan"] or {"smallest_gpu": None, "changes": []}
        levers = {one["lever"] for one in plan["changes"]}
        said = [one["fix"] for one in report["findings"]] + [
            one["instruction"] for one in plan["changes"]
        ]
        assert plan["smallest_gpu"] or not any(
            "bf16" in text or "bfloat16" in text for text in said
        )
        assert "weights=bf16" not in levers or "lora=16" in levers
        seen |= levers
    assert "lora=16" in seen


def test_the_batch_for_each_device_keeps_the_effective_batch_under_data_parallel(
    write, trace, tmp_path
):
    card = "--gpu", "T4", "--gpus", 2
    whyoom("rehearse", *card, "-o", trace, write(TRAINER), 128, 16, 256, cwd=tmp_path, env=CPU)
    gpu = ask("report", trace)["devices"][0]
    plan = changes(trace, f"{gpu['outside'] + gpu['peak_allocated'] // 2}B")
    said = plan["accumulate"]["instruction"]
    batch, steps = (int(part.partition("`")[0]) for part in said.split("=")[1:3])
    assert batch * steps == 16


def test_the_fix_line_and_the_plan_name_the_same_changes(write, trace):
    run(
        write(LOOP.format(block=BLOCK.format("nn.Tanh()"), loss="out.sum()")),
        trace=trace,
        cuda=ROOMY,
    )
    peak = ask("report", trace)["devices"][0]["peak_allocated"]
    for share in (0.8, 0.3):
        report = ask("report", trace, "--capacity", f"{int(peak * share)}B")
        said = [one["instruction"] for one in report["plan"]["changes"]]
        assert said and all(one in problems(report)[0]["fix"] for one in said)


def test_a_setting_that_the_model_refuses_is_not_advised(write, trace, tmp_path):
    script = write("""
        import transformers as T
        sizes = dict(hidden_size=64, intermediate_size=64, pooler_hidden_size=64, num_attention_heads=4)
        text = T.DebertaV2Model(T.DebertaV2Config(num_hidden_layers=3, vocab_size=9, **sizes)).cuda()
        images = T.ResNetModel(T.ResNetConfig(hidden_sizes=[32] * 4, depths=[1] * 4)).cuda()
        for _ in range(5):
            ids, pixels = torch.ones(9, 512, dtype=torch.long).cuda(), torch.ones(9, 3, 64, 64).cuda()
            (text(ids).last_hidden_state.sum() + images(pixels).pooler_output.sum()).backward()
    """)
    whyoom("rehearse", "--gpu", "T4", "-o", trace, script, cwd=tmp_path, env=CPU)
    gpu = ask("report", trace)["devices"][0]
    text = whyoom(
        "report", trace, "--capacity", gpu["outside"] + gpu["peak_allocated"] * 7 // 10
    ).stdout
    assert "torch.utils.checkpoint" in text and "whole matrices" in text
    assert "sdpa" not in text and "gradient_checkpointing_enable" not in text
