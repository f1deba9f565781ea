"""Transformers' models, with a flag for each change that `whyoom whatif` can project on them."""

import argparse
import json
import tempfile

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint

CONFIGS = {
    "llama": {"num_key_value_heads": 4, "intermediate_size": 2816, "vocab_size": 32000},
    "gpt_neox": {"intermediate_size": 4096, "vocab_size": 50304},
    "opt": {"ffn_dim": 4096, "vocab_size": 20272},
}
parser = argparse.ArgumentParser()
parser.add_argument("model", choices=CONFIGS)
for flag in (
    "infer",
    "eager",
    "fused-attention",
    "chunked-loss",
    "mixed-precision",
    "checkpoint",
    "accumulate",
):
    parser.add_argument(f"--{flag}", action="store_true")
for number, default in {"batch-size": 6, "seq-len": 700, "lora": 0, "gpus": 1, "zero": 3}.items():
    parser.add_argument(f"--{number}", type=int, default=default)
parser.add_argument("--weights", action="append", default=[])
parser.add_argument("--optimizer", default="adam")
options = parser.parse_args()


def build():
    sizes = {"hidden_size": 1024, "num_hidden_layers": 8, "num_attention_heads": 16}
    config = transformers.AutoConfig.for_model(
        options.model, max_position_embeddings=8192, **sizes, **CONFIGS[options.model]
    )
    attention = "eager" if options.eager and not options.fused_attention else "sdpa"
    dtype = torch.bfloat16 if "bf16" in options.weights else torch.float32
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation=attention, dtype=dtype
        )


def quantised(model):
    four_bits = {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_compute_dtype": model.dtype,
    }
    how = transformers.BitsAndBytesConfig(
        **(four_bits if "nf4" in options.weights else {"load_in_8bit": True})
    )
    folder = tempfile.mkdtemp()
    model.save_pretrained(folder)
    model.to("meta")
    return type(model).from_pretrained(folder, quantization_config=how, device_map="cuda")


def shard(model):
    from torch.distributed.fsdp import fully_shard

    for layer in [one for one in model.modules() if type(one).__name__.endswith("Layer")] + [model]:
        fully_shard(layer, reshard_after_forward=options.zero == 3 and layer is not model)


def optimizer_of(parameters):
    if options.gpus > 1 and options.zero == 1:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(parameters, torch.optim.AdamW)
    if options.optimizer == "adam8bit":
        import bitsandbytes

        return bitsandbytes.optim.AdamW8bit(parameters)
    classes = {"adafactor": torch.optim.Adafactor, "sgd": torch.optim.SGD}
    return classes.get(options.optimizer, torch.optim.AdamW)(parameters)


def chunked_loss(ids):
    def part(hidden, labels):
        return F.cross_entropy(model.get_output_embeddings()(hidden).float(), labels)

    hidden = model.get_decoder()(ids, use_cache=False).last_hidden_state.flatten(0, 1)
    chunks = zip(hidden.chunk(8), ids.flatten().chunk(8), strict=True)
    return sum(checkpoint(part, *chunk, use_reentrant=False) for chunk in chunks)


def loss_of(model, ids):
    return model(ids) if options.chunked_loss else model(ids, labels=ids, use_cache=False).loss


model = build()
if {"int8", "nf4"} & set(options.weights):
    model = quantised(model)
    torch.cuda.reset_peak_memory_stats()
if options.checkpoint:
    model.gradient_checkpointing_enable({"use_reentrant": False})
if options.lora:
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(r=options.lora, target_modules="all-linear"))
if options.chunked_loss:
    # FSDP gathers the last layer's weights only in a call of the whole model.
    model.forward = chunked_loss
if options.gpus > 1:
    dist.init_process_group("nccl", rank=0, world_size=options.gpus)
    if options.zero == 1:
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        shard(model)
model.train(not options.infer)
optimizer = options.infer or optimizer_of([one for one in model.parameters() if one.requires_grad])
for step in range(1 if options.infer else 4):
    ids = torch.full((options.batch_size, options.seq_len), 5, device="cuda")
    if options.infer:
        model.generate(ids, max_new_tokens=6, min_new_tokens=6, do_sample=False, pad_token_id=0)
        continue
    with torch.autocast("cuda", torch.bfloat16, enabled=options.mixed_precision):
        loss = loss_of(model, ids)
    loss.backward()
    if step % 2 or not options.accumulate:
        optimizer.step()
        optimizer.zero_grad()
print(json.dumps({"max_memory_allocated": torch.cuda.max_memory_allocated()}))
