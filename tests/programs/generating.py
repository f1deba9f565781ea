"""Generates in several ways: `generating.py TOKENS [WAY...]`. It prints what each way took."""

import json
import sys

import torch
import transformers

SIZES = {
    "vocab_size": 2000,
    "hidden_size": 512,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "max_position_embeddings": 1 << 16,
}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))


def mistral():
    return transformers.MistralForCausalLM(transformers.MistralConfig(**SIZES, sliding_window=48))


def t5():
    config = transformers.T5Config(vocab_size=2000, num_layers=2, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


WAYS = {
    "greedy": (llama, {}),
    "sampled": (llama, {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.1}),
    "uncached": (llama, {"use_cache": False}),
    "window": (mistral, {}),
    "encoded": (t5, {}),
    "beams": (llama, {"num_beams": 2}),
    "guided": (
        llama,
        {"guidance_scale": 1.5, "negative_prompt_ids": torch.ones(4, 2).long().cuda()},
    ),
    "own_criterion": (llama, {"stopping_criteria": [lambda ids, *_, **__: ids.shape[-1] >= 70]}),
    "scores": (llama, {"return_dict_in_generate": True, "output_scores": True}),
}


def measure(build, options, tokens):
    model, calls = build().cuda().eval(), []
    model.register_forward_hook(lambda *_: calls.append(None))
    prompt = torch.full((4, 20), 5).cuda()
    torch.cuda.reset_peak_memory_stats()
    result = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=tokens,
        pad_token_id=0,
        **options,
    )
    shape = getattr(result, "sequences", result).shape
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    return {"shape": shape, "peak": peak, "calls": len(calls)}


tokens, *names = sys.argv[1:]
print(json.dumps({name: measure(*WAYS[name], int(tokens)) for name in names or WAYS}))
