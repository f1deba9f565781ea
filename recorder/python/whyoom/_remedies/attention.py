"""`fused-attention`: attention runs in a kernel that makes no matrix of scores.

PyTorch falls back to plain matrix products if no fused kernel takes the inputs as they are. Often
one takes the same numbers in another form.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend

from whyoom._patching import replace
from whyoom._remedies import calls, notes

_HEAD_MULTIPLE = 8


def falls_back(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **more: Any) -> bool:
    if not all(type(one) is Tensor and not one.is_nested for one in (query, key, value)):
        return False
    if torch.is_autocast_enabled(kind := query.device.type):
        dtype = torch.get_autocast_dtype(kind)
        query, key, value = (_like(one, dtype) for one in (query, key, value))
        mask = _like(mask, dtype) if mask is not None and mask.is_floating_point() else mask
    return bool(torch._fused_sdp_choice(query, key, value, mask, **more) == SDPBackend.MATH.value)


def _like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A stand-in for the tensor after autocast, with the memory of one row."""
    if tensor.dtype in (dtype, torch.float64):
        return tensor
    row = tensor.new_empty(tensor.shape[-1], dtype=dtype).requires_grad_(tensor.requires_grad)
    return row.expand(tensor.shape)


def _in_kernel_form(tensor: Tensor, leading: torch.Size, dtype: torch.dtype) -> Tensor:
    """With four dimensions, a key and a value for each head, and rows that the kernel can read."""
    tensor = tensor.to(dtype)
    if tensor.dim() > 2 and tensor.shape[-3] not in (1, leading[-1]):
        tensor = tensor.repeat_interleave(leading[-1] // tensor.shape[-3], dim=-3)
    if padding := -tensor.shape[-1] % _HEAD_MULTIPLE:
        tensor = nn.functional.pad(tensor, (0, padding))
    tensor = tensor if tensor.stride(-1) == 1 else tensor.contiguous()
    return _four_dimensions(tensor.expand(*leading, *tensor.shape[-2:]))


def _four_dimensions(tensor: Tensor) -> Tensor:
    return tensor[(None,) * (4 - tensor.dim())] if tensor.dim() <= 4 else tensor.flatten(0, -4)


def _attend(
    original: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    options: dict[str, Any] = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale}
    given = query, key, value, attn_mask
    if falls_back(*given, **options, enable_gqa=enable_gqa) and query.numel() and key.numel():
        if dropout_p:
            notes.declined("fused-attention", "another kernel would drop other scores out")
        elif (result := _attend_fused(original, *given, is_causal, scale)) is not None:
            notes.acted("fused-attention")
            return result
    return original(*given, **options, enable_gqa=enable_gqa)


def _is_within(shape: torch.Size, other: torch.Size) -> bool:
    return len(shape) == len(other) and all(map(int.__le__, shape, other))


def _attend_fused(
    original: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> Tensor | None:
    kind, leading = query.device.type, query.shape[:-2] or torch.Size([1])
    if not all(_is_within(one.shape[:-2], query.shape[:-2]) for one in (key, value)):
        return None
    dtype = inner = calls.product_dtype(query)
    if dtype == torch.bfloat16 and query.is_cuda and calls.lacks_bfloat16(query.device):
        inner = torch.float32  # The fallback computes in that too.
    inputs = [_in_kernel_form(one.to(dtype), leading, inner) for one in (query, key, value)]
    if mask is not None:
        mask = mask.to(dtype).to(inner) if mask.is_floating_point() else mask
        mask = mask if mask.stride(-1) == 1 else mask.contiguous()
        mask = mask.expand(*leading, *mask.shape[-2:]) if query.dim() > 4 else mask
        mask = _four_dimensions(mask)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    with torch.autocast(kind, enabled=False):
        if falls_back(*inputs, mask, is_causal=is_causal):  # type: ignore[call-arg]
            notes.declined("fused-attention", "this card has no fused kernel for the inputs")
            return None
        result = original(*inputs, mask, is_causal=is_causal, scale=scale)
    return result[..., : value.shape[-1]].reshape(*query.shape[:-1], -1).to(dtype)


def _hides_first_tokens(mask: Any) -> bool:
    """A token that may attend to nothing gets other results from a fused kernel."""
    is_plain = isinstance(mask, Tensor) and mask.dim() == 2
    return mask is not None and not (is_plain and mask[:, 0].all())


def _has_programs_hooks(model: nn.Module) -> bool:
    hooks = (hook for one in model.modules() for hook in one._forward_hooks.values())
    return any(not str(getattr(it, "__module__", "")).startswith("transformers.") for it in hooks)


def _obstacle_to_switching(model: Any, arguments: Any, keywords: dict[str, Any]) -> str | None:
    """Why a model of transformers has to keep its eager attention for this call."""
    configs = [model.config, model.config.get_text_config()]
    settings = {name: value for config in configs for name, value in vars(config).items()}
    if not model._supports_sdpa:
        return "the model has no fused attention"
    if keywords.get("output_attentions") or any(one.output_attentions for one in configs):
        return "the program asks for the attention's weights"
    if keywords.get("head_mask") is not None or settings.get("attn_logit_softcapping"):
        return "the model changes its scores in a way that no fused kernel does"
    if _has_programs_hooks(model):
        return "the program's hooks may read the attention's weights"
    mask = keywords.get("attention_mask", arguments[1] if len(arguments) > 1 else None)
    if keywords.get("logits_to_keep") != 1 and _hides_first_tokens(mask):
        return "a batch is padded on the left"
    dropouts = (value for name, value in settings.items() if "att" in name and "drop" in name)
    if model.training and any(dropouts):
        return "another kernel would drop other scores out"
    return None


def is_eager_model(module: nn.Module) -> bool:
    is_model = hasattr(type(module), "set_attn_implementation")
    return is_model and module.config._attn_implementation == "eager"  # type: ignore[union-attr]


def _call(original: Any, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Uses transformers' own switch. A model that has been switched is looked at in each call."""
    is_switched = vars(module).get("_whyoom_was_eager", False)
    if is_switched or is_eager_model(module):
        obstacle = _obstacle_to_switching(module, arguments, keywords)
        notes.declined("fused-attention", obstacle) if obstacle else notes.acted("fused-attention")
        if is_switched == bool(obstacle):
            module.set_attn_implementation("eager" if obstacle else "sdpa")
            module._whyoom_was_eager = not obstacle
    return original(module, *arguments, **keywords)


def install() -> None:
    replace(nn.functional, "scaled_dot_product_attention", _attend)
    calls.wrap(_call)
