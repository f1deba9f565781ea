"""Under a rehearsal, the Hub's checkpoints are sparse files. `whyoom estimate` rests on that."""

import json
import random

import hub
import pytest
import torch
from harness import CPU, MIB, ask, device, printed, rehearse, unwrapped, whyoom
from safetensors.torch import save_file
from whyoom._virtual import downloads

pytestmark = pytest.mark.cuda

SMALL = {
    "vocab_size": 8000,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
}
LARGE = {
    "hidden_size": 8192,
    "intermediate_size": 65536,
    "num_hidden_layers": 12,
    "num_attention_heads": 64,
}


@pytest.fixture
def server(tmp_path):
    with hub.serving(tmp_path / "hub") as serving:
        yield serving


def test_models_of_any_size_load_for_a_few_megabytes_and_leave_no_cache(
    server, write, trace, tmp_path
):
    import transformers

    large = hub.save_llama(server.root / "gated-large", shards=9, **LARGE)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL))
    model.config.save_pretrained(server.root / "pickled")
    torch.save(model.state_dict(), server.root / "pickled/pytorch_model.bin")
    (server.root / "settings").mkdir()
    tensors = {"weight": torch.ones(4 << 20), "state": torch.arange(9, dtype=torch.uint8)}
    save_file(tensors, server.root / "settings/model.safetensors")
    script = write(f"""
        import json, resource
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file
        from transformers import AutoModelForCausalLM

        def load(name, **options):
            try:
                model = AutoModelForCausalLM.from_pretrained(name, device_map="cuda", **options)
            except OSError as error:
                return str(error)
            return sum(one.nbytes for one in model.parameters())

        state = load_file(hf_hub_download("me/settings", "model.safetensors"))["state"].tolist()
        results = [load("me/gated-large"), load("me/gated-large", token="{hub.TOKEN}"), load("me/pickled"), load("me/missing")]
        print(json.dumps([*results, state, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10]))
    """)
    refused, gated, pickled, missing, state, resident = printed(
        rehearse(trace, script, env=server.variables)
    )
    assert "gated repo" in refused and "not a valid model identifier" in missing
    assert gated == large > 40_000 * MIB and pickled == sum(
        one.nbytes for one in model.parameters()
    )
    assert state == list(range(9)) and resident < 3000 * MIB and server.sent < 2 * MIB
    assert not (tmp_path / "hf").exists() and ask("report", trace)["rehearsal"]["not_downloaded"]


@pytest.mark.parametrize(("name", "options"), [("whole-net", []), ("net", ["--no-sandbox"])])
def test_a_file_is_whole_without_ranges_or_where_it_would_be_kept(
    name, options, server, write, trace
):
    (server.root / name).mkdir(parents=True)
    save_file({"weight": torch.ones(4 << 20)}, server.root / name / "model.safetensors")
    script = write(f"""
        from huggingface_hub import hf_hub_download
        print(open(hf_hub_download("me/{name}", "model.safetensors"), "rb").read().count(63))
    """)
    assert printed(rehearse(trace, *options, script, env=server.variables)) == 4 << 20


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_damaged_checkpoint_is_fetched_right_or_left_to_the_client(
    name, server, tmp_path, monkeypatch
):
    monkeypatch.setattr(downloads, "SMALLEST_SPARSE", 0)
    file, target = server.root / "net" / name, tmp_path / "target"
    file.parent.mkdir(parents=True)
    tensors = {"weight": torch.ones(20_000), "state": torch.ones(9)}
    (torch.save if name.endswith("bin") else save_file)(tensors, file)
    intact, chance, sparse = file.read_bytes(), random.Random(0), 0
    url = f"{server.variables['HF_ENDPOINT']}/me/net/resolve/main/{name}"
    for _ in range(100):
        damaged = bytearray(intact)
        for _ in range(chance.randrange(1, 4)):
            damaged[chance.randrange(-400, 150)] = chance.choice(b'-.09"[{\0\xff')
        file.write_bytes(damaged)
        with target.open("wb") as opened:
            downloads._get(lambda *_, **__: None, url, opened, expected_size=len(damaged))
        if fetched := target.read_bytes():
            sparse += 1
            assert all(got in (0, real) for got, real in zip(fetched, damaged, strict=True))
    assert 0 < sparse < 100


def estimate(model, *options, status=0, env=None):
    return whyoom("estimate", model, *options, status=status, env=CPU | (env or {}))


def test_an_estimate_has_the_whole_demand_other_sizes_and_the_cards_that_would_do(server):
    weights = hub.save_llama(server.root / "large", shards=9, **LARGE)
    options = "--gpu", "T4", "--seq-len", 512, "--format", "json"
    report = json.loads(estimate("me/large", *options, env=server.variables).stdout)
    gpu, (asked, *others) = device(report, "cuda:0"), report["estimate"]["table"]
    assert weights < gpu["demand"] == asked["peak_allocated"] < 1.05 * weights
    assert report["ending"] == "out-of-memory" and {one["fits"] for one in others} == {False}
    assert (
        "A100-80GB" in report["estimate"]["gpus"] and "A100-40GB" not in report["estimate"]["gpus"]
    )


def test_a_cell_of_the_table_is_what_the_script_takes_at_that_size(tmp_path):
    hub.save_llama(tmp_path / "small", **SMALL)
    done = estimate(tmp_path / "small", "--gpu", "H100", "--task", "qlora", "--seq-len", 256)
    assert "LoRA of rank 16" in unwrapped(done.stdout) and "Cards that would do" in done.stdout
    (row,) = (line.split() for line in done.stdout.splitlines() if line.startswith("  16  "))
    script = done.stderr.partition("the script was ")[2].partition(", and")[0]
    options = f"--model={tmp_path / 'small'}", "--task=qlora", "--batch-size=16", "--seq-len=512"
    rehearse(tmp_path / "at.whyoom", script, *options)
    peak = device(ask("report", tmp_path / "at.whyoom"), "cuda:0")["peak_allocated"]
    assert row[-1] == "MiB" and float(row[-2]) == pytest.approx(peak / MIB, rel=0.02)


def test_a_models_own_code_runs_only_if_asked_for(tmp_path):
    settings = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    (tmp_path / "mine.py").write_text("raise OSError('its own code ran')")
    said = estimate(tmp_path, "--gpu", "T4", status=2).stderr
    assert "add --trust-remote-code" in said and "code ran" not in said
    assert "code ran" in estimate(tmp_path, "--gpu", "T4", "--trust-remote-code", status=2).stderr


def test_code_that_a_library_imports_without_asking_is_refused_too(write, tmp_path):
    (tmp_path / "mine.py").write_text("print('its own code ran')")
    script = write(f"""
        from transformers.dynamic_module_utils import get_class_from_dynamic_module
        from whyoom._estimate.own_code import forbid_own_code
        forbid_own_code()
        get_class_from_dynamic_module("mine.generate", "{tmp_path}")
    """)
    said = rehearse(tmp_path / "run.whyoom", script, status=2).stdout
    assert "add --trust-remote-code" in said and "code ran" not in said


def test_an_image_pipeline_is_known_and_measured_in_pixels(tmp_path):
    import diffusers
    import transformers

    hub.save_tokenizer(tmp_path / "words", model_max_length=8)
    one_block = {"block_out_channels": [32], "sample_size": 64}
    text = transformers.CLIPTextConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=1)
    diffusers.StableDiffusionPipeline(
        diffusers.AutoencoderKL(**one_block),
        transformers.CLIPTextModel(text),
        transformers.AutoTokenizer.from_pretrained(tmp_path / "words"),
        diffusers.UNet2DConditionModel(
            down_block_types=["CrossAttnDownBlock2D"],
            up_block_types=["CrossAttnUpBlock2D"],
            cross_attention_dim=32,
            **one_block,
        ),
        diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
    ).save_pretrained(tmp_path / "pipeline")
    done = estimate(tmp_path / "pipeline", "--gpu", "T4", "--format", "json")
    found = json.loads(done.stdout)["estimate"]
    peaks = {(one["batch_size"], one["length"]): one["peak_allocated"] for one in found["table"]}
    assert (found["task"], found["unit"]) == ("image", "pixels")
    assert peaks[1, 64] < peaks[1, 128] < peaks[4, 128]
