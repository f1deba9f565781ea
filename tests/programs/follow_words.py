"""Runs the code in the remedies' words, checks its effect, and prints the pieces that it ran."""

import functools
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import accelerate
import bitsandbytes
import diffusers
import lightning
import peft
import torch
import torch.distributed as dist
import torchmetrics
import transformers
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.data import DataLoader

WORDS, RAN = json.loads(Path(sys.argv[1]).read_text()), set()
LIBRARIES = {one.__name__: one for one in (bitsandbytes, functools, peft, torch, transformers)}
IDS = torch.ones(2, 16, dtype=torch.long)


def pieces(remedy, program):
    """A snapshot leaves out the programs that get the plain words."""
    codes = WORDS[remedy].get(program, WORDS[remedy]["plain"])
    RAN.update(codes)
    return codes


def value(code, **names):
    return eval(code, LIBRARIES | names)


def arguments(*codes):
    """Of the pieces that read `name=value`."""
    return value(f"dict({', '.join(code for code in codes if '=' in code)})")


def execute(code, **names):
    exec(code, names := LIBRARIES | names)
    return names


def llama(**options):
    if not Path("llama").exists():
        sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=99, num_hidden_layers=2, **sizes)
        transformers.LlamaForCausalLM(config).save_pretrained("llama")
    return transformers.AutoModelForCausalLM.from_pretrained("llama", device_map="cuda", **options)


def watch(module):
    """A list that gets the result of each call of the module."""
    results = []
    module.register_forward_hook(lambda _module, _inputs, result: results.append(result))
    return results


def plain():
    for card, dtype in [("plain", torch.bfloat16), ("on a T4", torch.float16)]:
        autocast, *scaler = pieces("mixed-precision", card)
        with value(autocast):
            result = nn.Linear(4, 4).cuda()(torch.ones(4, device="cuda"))
        assert result.dtype == dtype and all(value(code).is_enabled() for code in scaler)
        (conversion,) = pieces("weights=bf16", card)
        assert value(f"model{conversion}", model=nn.Linear(4, 4)).weight.dtype == dtype
    block = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    calls = watch(block[0])
    execute(*pieces("checkpoint", "plain"), block=block)
    block(torch.ones(4)).sum().backward()
    value(*pieces("chunked-loss", "plain"))(block[0], torch.ones(4), use_reentrant=False)
    assert len(calls) == 3
    heads = dict.fromkeys(["query", "key", "value"], torch.ones(1, 2, 8, 16, device="cuda"))
    assert value(*pieces("fused-attention", "plain"), **heads).shape == (1, 2, 8, 16)
    assert nn.ReLU(**arguments(*pieces("in-place", "plain"))).inplace
    for name in ("sgd", "adam8bit", "adafactor"):
        optimizer = value(*pieces(f"optimizer={name}", "plain"))(block.cuda().parameters())
        optimizer.step()
    (setting,) = pieces("allocator=expandable_segments:True", "plain")
    torch._C._accelerator_setAllocatorSettings(setting.removeprefix("PYTORCH_CUDA_ALLOC_CONF="))
    assert torch.cuda.memory._snapshot()["allocator_settings"]["expandable_segments"]


def with_transformers():
    ids, model = IDS.cuda(), llama(attn_implementation="eager")
    switch, attentions = pieces("fused-attention", "transformers")
    execute(switch, model=model)
    assert model.config._attn_implementation == "sdpa" and hasattr(model.config, attentions)
    less = ["compute-less", "no-cache", "no-layer-outputs"]
    output = model(ids, **arguments(*(code for it in less for code in pieces(it, "transformers"))))
    assert output.logits.shape[1] == 1 and output.past_key_values is output.hidden_states is None
    calls, long = watch(model.lm_head), torch.ones(1, 1100, dtype=torch.long, device="cuda")
    model.generate(long, max_new_tokens=1, **arguments(*pieces("chunked-prefill", "transformers")))
    assert len(calls) == 3
    options = {"max_new_tokens": 2, "return_dict_in_generate": True}
    output = model.generate(ids, **options, **arguments(*pieces("smaller-cache", "transformers")))
    assert output.past_key_values.offloading
    execute(*pieces("checkpoint", "transformers"), model=model)
    assert model.is_gradient_checkpointing
    for name, dtype in [("bf16", torch.bfloat16), ("int8", torch.int8), ("nf4", torch.uint8)]:
        model = llama(**arguments(*pieces(f"weights={name}", "transformers")))
        assert model.model.layers[0].mlp.up_proj.weight.dtype == dtype
        model = execute(*pieces("lora=16", "plain"), model=model)["model"]
        model(ids, labels=ids).loss.backward()
        assert all("lora" in it for it, one in model.named_parameters() if one.grad is not None)
    for card in ("plain", "on a T4"):
        assert arguments(*pieces("weights=nf4", card))["quantization_config"].load_in_4bit


def with_trainer():
    data = [{"input_ids": IDS[0], "labels": IDS[0]}] * 12
    remedies = ["accumulate", "checkpoint", "mixed-precision", "fewer-predictions"]
    codes = [code for remedy in remedies for code in pieces(remedy, "Trainer")]
    for name, kind in [("sgd", "SGD"), ("adam8bit", "AdamW"), ("adafactor", "Adafactor")]:
        options = arguments(*codes, *pieces(f"optimizer={name}", "Trainer"))
        options |= dict.fromkeys(pieces("evaluation-batch", "Trainer"), 4)
        settings = transformers.TrainingArguments("out", num_train_epochs=1, **options)
        reduction = {codes[-1]: lambda logits, _: logits[0].argmax(-1)}
        trainer = transformers.Trainer(llama(), settings, train_dataset=data, **reduction)
        calls = watch(trainer.model.lm_head)
        assert trainer.train().global_step == 2 and trainer.model.is_gradient_checkpointing
        assert [(len(it), it.dtype) for it in calls] == [(3, torch.bfloat16)] * 4
        assert type(trainer.optimizer.optimizer).__name__ == kind
    trainer.evaluate(data)
    assert len(calls[-1]) == 4


def with_lightning():
    log, *hooks = pieces("clear-results", "Lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4)

        def training_step(self, batch):
            loss = self.layer(batch).sum()
            value(f"self.{log.replace('(', '(name, loss, ')}", self=self, name="loss", loss=loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    batch, steps = pieces("accumulate", "Lightning")
    options = arguments(steps, *pieces("mixed-precision", "Lightning"))
    trainer, module = lightning.Trainer(max_epochs=1, logger=False, **options), Module()
    calls = watch(module.layer)
    trainer.fit(module, DataLoader(torch.ones(12, 4), **arguments(batch)))
    assert trainer.global_step == 2 and "loss_epoch" in trainer.callback_metrics
    assert [(len(it), it.dtype) for it in calls] == [(3, torch.bfloat16)] * 4
    assert all(hasattr(lightning.LightningModule, hook) for hook in hooks)


def with_accelerate():
    batch, creation, context, zero_grad, step = pieces("accumulate", "Accelerate")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = value(creation, Accelerator=accelerate.Accelerator)
    model, steps = nn.Linear(4, 4), []
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.register_step_post_hook(lambda *_: steps.append(None))
    loader = DataLoader(torch.ones(12, 4), **arguments(batch))
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    body = f"accelerator.backward(model(x).sum()); optimizer.{step}; optimizer.{zero_grad}"
    for x in loader:
        execute(f"{context} {body}", accelerator=accelerator, model=model, optimizer=optimizer, x=x)
    assert len(steps) == 2


def with_torchmetrics():
    reset, compute, option = pieces("clear-results", "torchmetrics")
    metric = torchmetrics.CatMetric(**arguments(option)).cuda()
    metric.update(torch.ones(4, device="cuda"))
    assert metric.value[0].is_cpu and len(value(f"metric.{compute}", metric=metric)) == 4
    value(f"metric.{reset}", metric=metric)
    assert metric.value == []
    pieces("fewer-predictions", "plain")
    assert hasattr(torch.Tensor, *WORDS["fewer-predictions"]["plain"])


def on_the_host_and_in_pieces():
    model, given = nn.Linear(4, 4).cuda(), torch.ones(4, device="cuda", requires_grad=True)
    (context,) = pieces("save-on-host", "plain")
    result = execute(f"{context} result = given.sin()", given=given)["result"]
    assert result.grad_fn._raw_saved_self.unpack_hook is not None
    assert value(*pieces("offload", "plain"), model=model).weight.is_cpu
    whole = torch.randn(20, 4, device="cuda")
    assert value(*pieces("split", "plain"), f=torch.relu, x=whole).shape == whole.shape
    for switch in ("slicing", "tiling"):
        for code in pieces(switch, "plain"):
            vae = diffusers.AutoencoderKL()
            execute(code, vae=vae, pipe=SimpleNamespace(vae=vae))
            assert getattr(vae, f"use_{switch}")


def sharded():
    dist.init_process_group("nccl", rank=0, world_size=8)
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)).cuda()
    name, option = pieces("smaller-units", "plain")
    assert value(*pieces("gpus=8", "plain")) is fully_shard and name == fully_shard.__name__
    for part in (*model, model):
        fully_shard(part, **arguments(option))
    model(torch.ones(64, device="cuda")).sum().backward()
    assert model[0].weight.to_local().shape == (8, 64)
    context, switch = pieces("sync-gradients", "plain")
    assert hasattr(FullyShardedDataParallel, context.removesuffix("()"))
    model.zero_grad()
    value(f"model.{switch}", model=model)
    model(torch.ones(64, device="cuda")).sum().backward()
    assert model[0].weight.grad is None  # FSDP keeps the whole gradient to itself.


def syncing_each_batch():
    options = arguments(*pieces("sync-gradients", "Trainer"))
    config = transformers.TrainingArguments("out", **options).accelerator_config
    assert config.gradient_accumulation_kwargs["sync_each_batch"]
    plugin, _ = pieces("sync-gradients", "Accelerate")
    names = {"N": 4, "GradientAccumulationPlugin": accelerate.utils.GradientAccumulationPlugin}
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = accelerate.Accelerator(**value(f"dict({plugin})", **names))
    assert accelerator.gradient_accumulation_steps == 4
    assert accelerator.gradient_state.plugin_kwargs["sync_each_batch"]


for follow in (with_transformers, with_trainer, with_lightning, with_accelerate, with_torchmetrics):
    follow()
syncing_each_batch()
sharded()
on_the_host_and_in_pieces()
plain()
print("\n" + json.dumps(sorted(RAN)))
