"""`chunked-prefill` and `smaller-cache`: settings of transformers' `generate`."""

from collections.abc import Callable
from typing import Any

import torch

from whyoom._import_hook import when_imported
from whyoom._patching import replace
from whyoom._remedies import notes
from whyoom._remedies.notes import Declined

_TEXT_INPUTS = {"input_ids", "attention_mask", "position_ids"}
_PLAIN_LAYERS = {"full_attention", "sliding_attention"}
_ROPES_BY_LENGTH = ("dynamic", "longrope")
"""These encode a position differently once the input is long."""


def _check_plain(model: Any, config: Any, inputs: dict[str, Any]) -> None:
    text = model.config.get_text_config()
    if config.use_cache is False or any(hasattr(one, "get_seq_length") for one in inputs.values()):
        raise Declined("the program has no cache, or one of its own")
    if model.config.is_encoder_decoder or getattr(model, "_is_stateful", False):
        raise Declined("the model is no plain decoder")
    if not set(getattr(text, "layer_types", None) or ()) <= _PLAIN_LAYERS:
        raise Declined("the model is no plain decoder")


def _chunk_prefill(model: Any, config: Any, inputs: dict[str, Any], tokens: int) -> None:
    _check_plain(model, config, inputs)
    text = model.config.get_text_config()
    rope = str(getattr(text, "rope_parameters", None) or getattr(text, "rope_scaling", None))
    if not hasattr(config, "prefill_chunk_size"):
        raise Declined("this version of transformers lacks the setting")
    if any(torch.is_tensor(value) and name not in _TEXT_INPUTS for name, value in inputs.items()):
        raise Declined("the prompt has more than tokens")
    if config.output_attentions or config.output_hidden_states:
        raise Declined("the program asks for the prompt's attentions or hidden states")
    if model.training or any(kind in rope for kind in _ROPES_BY_LENGTH):
        raise Declined("the model's results depend on the length of its input")
    config.prefill_chunk_size = tokens


def _offload_cache(model: Any, config: Any, inputs: dict[str, Any]) -> None:
    _check_plain(model, config, inputs)
    if config.cache_implementation not in (None, "dynamic"):
        raise Declined("the program has chosen a kind of cache")
    if model.device.type != "cuda":
        raise Declined("the model is on no GPU")
    config.cache_implementation = "offloaded"


def _install(remedy: str, change: Callable[..., None], *settings: int) -> None:
    def prepare(original: Callable[..., Any], model: Any, *rest: Any, **more: Any) -> Any:
        config, inputs = original(model, *rest, **more)
        notes.attempt(remedy, change, model, config, inputs, *settings)
        return config, inputs

    when_imported("transformers.generation.utils")(
        lambda module: replace(module.GenerationMixin, "_prepare_generation_config", prepare)
    )


def install_chunked_prefill(tokens: int) -> None:
    _install("chunked-prefill", _chunk_prefill, tokens)


def install_smaller_cache() -> None:
    _install("smaller-cache", _offload_cache)
