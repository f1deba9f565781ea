"""`--with`: the same results on the CPU, and less memory on the virtual GPU."""

import json
import sys

import pytest
from harness import CPU, MIB, TESTS, ask, call, device, printed, rehearse, unwrapped, whyoom
from hub import save_llama

LLAMA = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 4}
LLAMA |= {"num_attention_heads": 8, "num_key_value_heads": 2, "max_position_embeddings": 32768}


@pytest.mark.parametrize("modules", ["weights activations pieces", "libraries"])
def test_programs_compute_the_same_or_are_refused(modules):
    env = CPU | {"USE_HUB_KERNELS": "0", "PYTHONPATH": str(TESTS)}
    done = call(sys.executable, "-m", "equality", *modules.split(), env=env)
    assert done.returncode == 0, done.stderr
    verdicts = json.loads(done.stdout)
    assert len(verdicts) > 10
    assert {name: it for name, it in verdicts.items() if it != "right"} == {}


def test_a_run_says_which_remedies_did_nothing_and_why(write, trace):
    script = write("""
        import os
        print(os.environ["PYTORCH_CUDA_ALLOC_CONF"])
        block = lambda: torch.nn.Sequential(torch.nn.ReLU(inplace=True), torch.nn.Linear(8, 8))
        torch.nn.Sequential(block(), block())(torch.ones(2, 8)).sum().backward()
    """)
    remedies = ["checkpoint", "tiling", "allocator=expandable_segments:True"]
    options = [word for remedy in remedies for word in ("--with", remedy)]
    env = CPU | {"PYTORCH_ALLOC_CONF": "max_split_size_mb:64"}
    done = whyoom("run", "-o", trace, *options, script, env=env)
    assert done.stdout == "max_split_size_mb:64,expandable_segments:True\n"
    said = unwrapped(done.stderr)
    assert "`checkpoint` changed nothing: a block changes its input in place." in said
    assert "`tiling` found nothing to change." in said
    assert [it["times"] for it in ask("report", trace)["with"]] == [0, 0, 1]


@pytest.mark.parametrize(
    ("remedy", "advice"),
    [
        ("offlod", "write one of"),
        ("split", "as in split=N"),
        ("stream=10", "with its unit"),
        ("offload=unet", "give it no value"),
    ],
)
def test_a_wrong_remedy_is_refused_before_anything_runs(remedy, advice, write):
    done = whyoom("run", "--with", remedy, write("print('ran')"), status=2)
    assert advice in done.stderr and not done.stdout


@pytest.mark.cuda
def test_a_model_that_is_built_on_a_card_too_small_for_it_is_streamed(write, trace):
    script = write("""
        from torch import nn
        with torch.device("cuda"), torch.no_grad():
            model = nn.Sequential(*[nn.Sequential(nn.Linear(4096, 4096)) for _ in range(32)])
            for _ in range(8):
                model(torch.ones(2, 4096))
    """)
    rehearse(trace, "--capacity", "300MiB", "--context", 0, "--with", "stream", script, gpu="T4")
    report = ask("report", trace)
    assert device(report, "cuda:0")["peak_breakdown"]["parameters"] <= 129 * MIB
    assert report["findings"] == []


@pytest.mark.cuda
def test_a_long_prompt_on_a_t4_with_the_remedies_for_generation(write, trace, tmp_path):
    save_llama(tmp_path / "llama", **LLAMA)
    script = write(f"""
        import transformers
        load = transformers.AutoModelForCausalLM.from_pretrained
        model = load({str(tmp_path / "llama")!r}, dtype=torch.bfloat16, device_map="cuda")
        model.generate(torch.ones(1, 16000, dtype=torch.long, device="cuda"), max_new_tokens=3)
        print(torch.cuda.max_memory_allocated())
    """)
    remedies = ["stream", "fused-attention", "smaller-cache", "split=8"]
    options = [word for remedy in remedies for word in ("--with", remedy)]
    peak = printed(rehearse(trace, *options, script, gpu="T4"))
    one_heads_scores = 16000**2 * 4
    assert peak < one_heads_scores
    assert all(it["times"] for it in ask("report", trace)["with"])


@pytest.mark.cuda
def test_the_lossy_remedies_reach_the_trainer(write, trace, tmp_path):
    save_llama(tmp_path / "llama", **LLAMA)
    script = write(f"""
        import json, transformers
        model = transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path / "llama")!r})
        rows = [dict.fromkeys(["input_ids", "labels"], torch.ones(16, dtype=torch.long))] * 8
        settings = transformers.TrainingArguments("out", max_steps=1, save_strategy="no")
        trainer = transformers.Trainer(model, settings, train_dataset=rows)
        trainer.train()
        trained = {{name for name, one in model.named_parameters() if one.requires_grad}}
        only_adapters = all("lora_" in name for name in trained)
        bits = trainer.optimizer.optimizer.args.optim_bits
        print(json.dumps([model.is_loaded_in_4bit, only_adapters, settings.fp16, bits]))
    """)
    remedies = ["weights=nf4", "lora=8", "mixed-precision", "optimizer=adam8bit"]
    options = [word for remedy in remedies for word in ("--with", remedy)]
    assert printed(rehearse(trace, *options, script, gpu="T4")) == [True, True, True, 8]
