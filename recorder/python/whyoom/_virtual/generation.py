"""Takes transformers' `generate` to its limit of tokens, and skips those in the middle.

The first tokens are decoded as usual. The key-value cache, the ids and the masks then grow to
nearly their final length, and the last token is decoded beside them, which sets the peak.
"""

import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from whyoom._import_hook import when_imported
from whyoom._patching import replace
from whyoom._search import stack_frames
from whyoom._virtual import remarks, storages, values

FIRST_TOKENS = 6
"""The report needs five whole steps to tell a cache from a leak. A line's later calls decode one."""
LAST_TOKENS = 1
FEWEST_SKIPPED = 8
_GROWTH_DIVISOR = 32
"""The cache grows by this part of its length at a time, so that the allocator is left with much the
same blocks as if it had grown by tokens."""
_GROWING_LAYERS = {
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}
_FIXED_LAYERS = {"LinearAttentionLayer", "DummyLayer"}
"""With any other kind of layer, such as a static or a quantised one, every token is decoded."""
_IDS_AND_MASKS = 64
"""Beside the cache, a sequence may gain this many bytes with each token."""


def _never_ends(
    original: Callable[..., Tensor], criterion: Any, input_ids: Tensor, *rest: Any, **more: Any
) -> Tensor:
    """A made-up token ends a sequence only by chance, and a real one may not."""
    is_done = original(criterion, input_ids, *rest, **more)
    is_made_up = input_ids.is_cuda and values.is_made_up(input_ids)
    return torch.zeros_like(is_done) if is_made_up else is_done


def _loop_variables() -> dict[str, Any]:
    """The variables of the loop that samples or takes the likeliest token. Beam search has another."""
    frame: Any = sys._getframe(1)
    while frame and frame.f_globals.get("__name__") != "transformers.generation.utils":
        frame = frame.f_back
    return (
        dict(stack_frames.variables(frame)) if frame and frame.f_code.co_name == "_sample" else {}
    )


def _growing_layers(settings: dict[str, Any]) -> list[Any] | None:
    """None if it is not known how this cache grows."""
    caches = [value for value in settings.values() if hasattr(value, "get_seq_length")]
    if not caches:
        return [] if settings.get("use_cache") is False else None
    layers = getattr(getattr(caches[0], "self_attention_cache", caches[0]), "layers", None)
    kinds = {type(layer).__name__ for layer in layers or ()}
    if not kinds or not kinds <= _GROWING_LAYERS | _FIXED_LAYERS:
        return None
    growing = (layer for layer in layers or () if type(layer).__name__ in _GROWING_LAYERS)
    return [layer for layer in growing if layer.keys is not None and layer.keys.numel()]


def _grow_cache(layers: list[Any], length: int, tokens: int) -> None:
    while tokens > 0:
        step = min(max(length // _GROWTH_DIVISOR, FEWEST_SKIPPED), tokens)
        for layer in layers:
            _grow_layer(layer, step)
        length, tokens = length + step, tokens - step


def _grow_layer(layer: Any, tokens: int) -> None:
    """A layer with a sliding window stops growing once that is full, and then only counts."""
    stored = tokens
    if window := getattr(layer, "sliding_window", None):
        stored = min(tokens, max(window - layer.cumulative_length, 0))
        layer.cumulative_length += tokens - stored
    if stored:
        layer.update(_blank_tokens(layer.keys, stored), _blank_tokens(layer.values, stored))


def _blank_tokens(like: Tensor, tokens: int) -> Tensor:
    """One token's worth of memory, viewed as many."""
    *before, _, width = like.shape
    return like.new_empty(*before, 1, width).expand(*before, tokens, width)


def _lengthened(tensor: Tensor, tokens: int) -> Tensor:
    return torch.cat([tensor, tensor[..., -1:].expand(*tensor.shape[:-1], tokens)], dim=-1)


def _grow_masks(model: Any, outputs: Any, settings: dict[str, Any], tokens: int) -> None:
    """Some versions lengthen a mask by only one token, however many they are told of."""
    tensors = [
        name for name, value in settings.items() if isinstance(value, Tensor) and value.dim()
    ]
    lengths = {name: settings[name].shape[-1] for name in tensors}
    model._update_model_kwargs_for_generation(
        outputs, settings, model.config.is_encoder_decoder, num_new_tokens=tokens
    )
    for name, length in lengths.items():
        if length < settings[name].shape[-1] < length + tokens:
            settings[name] = _lengthened(settings[name], length + tokens - settings[name].shape[-1])


def _bytes_beside(layers: list[Any]) -> int:
    """What the GPUs hold beside the cache."""
    stats = map(torch.cuda.memory_stats, range(torch.cuda.device_count()))
    held: int = sum(one.get("requested_bytes.all.current", 0) for one in stats)
    return held - sum(storages.size(layer.keys) + storages.size(layer.values) for layer in layers)


def _is_understood(loop: dict[str, Any]) -> bool:
    """A model may lengthen masks of its own, and a program's own criterion may end the loop sooner."""
    updater = type(loop["self"])._update_model_kwargs_for_generation
    return updater.__module__ == "transformers.generation.utils" and all(
        type(one).__module__.startswith("transformers.") for one in loop["stopping_criteria"]
    )


class Line:
    """What the calls of `generate` on one line, with the same options, have shown."""

    def __init__(self) -> None:
        self._length = 0
        self._held: list[int] = []
        """The bytes beside the cache, after each token of the latest call."""
        self.may_skip: bool | None = None

    def watch(self, input_ids: Tensor, layers: list[Any]) -> None:
        """Tokens may be skipped if only the cache grows. Hooks, scores and guidance keep more."""
        sequences, length = input_ids.shape[0], input_ids.shape[-1]
        earlier = self._held if length == self._length + 1 else []
        self._length, self._held = length, [*earlier, _bytes_beside(layers)]
        if len(self._held) == FIRST_TOKENS:
            self.may_skip = self._held[-1] - self._held[-2] <= _IDS_AND_MASKS * sequences


_lines: defaultdict[str, Line] = defaultdict(Line)


def _check_length(
    original: Callable[..., Any], criterion: Any, input_ids: Tensor, *rest: Any, **more: Any
) -> Any:
    """Wraps the criterion that `generate` asks after each token whether the limit is reached."""
    tokens = criterion.max_length - input_ids.shape[-1] - LAST_TOKENS
    if tokens >= FEWEST_SKIPPED and input_ids.is_cuda and values.is_made_up(input_ids):
        _skip(input_ids, tokens)
    return original(criterion, input_ids, *rest, **more)


def _skip(input_ids: Tensor, tokens: int) -> None:
    loop = _loop_variables()
    if loop.get("input_ids") is not input_ids or "outputs" not in loop or not _is_understood(loop):
        return
    model, settings = loop["self"], loop["model_kwargs"]
    processors = [type(one) for one in loop["logits_processor"]]
    line = _lines[str((remarks.line_here(), processors, loop["return_dict_in_generate"]))]
    if (layers := _growing_layers(settings)) is None:
        return
    if line.may_skip is None:
        line.watch(input_ids, layers)
    if not line.may_skip:
        return
    remarks.tell_here("SkippedTokens")
    _grow_cache(layers, input_ids.shape[-1], tokens)
    _grow_masks(model, loop["outputs"], settings, tokens)
    if (streamer := loop.get("streamer")) is not None:
        for token in [input_ids[:, -1].cpu()] * tokens:
            streamer.put(token)
    input_ids.set_(_lengthened(input_ids, tokens))


def _note_generation(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    remarks.tell("Generated")
    return original(*arguments, **keywords)


def install(skips_tokens: bool) -> None:
    @when_imported("transformers.generation.stopping_criteria")
    def _(module: Any) -> None:
        replace(module.EosTokenCriteria, "__call__", _never_ends)
        replace(module.MaxLengthCriteria, "__init__", _note_generation)
        if skips_tokens:
            replace(module.MaxLengthCriteria, "__call__", _check_length)
