"""`chunked-loss`: a wide last layer and its cross entropy are computed a few tokens at a time.

The layer returns deferred logits, which remember how they are then reshaped. If they reach
`cross_entropy`, they never exist whole. Any other use computes them, as the program expects.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from whyoom._remedies import calls, notes, writes

_C: Any = torch._C
_APPLY: Any = vars(torch.autograd.Function)["apply"]
CHUNKS = 8
LEAST_WIDENING = 8
"""A layer with this many outputs for each input, or more, is taken for a head. A feed-forward
layer has about four."""
_RESHAPES = {"view", "reshape", "flatten", "contiguous", "squeeze", "unsqueeze", "float"}
_READS_NO_VALUES = {
    *("shape", "ndim", "dtype", "device", "requires_grad", "is_cuda", "layout"),
    *("size", "dim", "numel", "__len__", "__hash__", "is_floating_point"),
}


class _Head:
    """One call of the layer."""

    updates = 0
    """How many steps optimizers have taken. A fused one changes no weight's version."""

    def __init__(self, layer: nn.Linear, features: Tensor) -> None:
        self.weights = [one for one in (layer.weight, layer.bias) if one is not None]
        self._kind = features.device.type
        self._autocast = torch.get_autocast_dtype(self._kind), torch.is_autocast_enabled(self._kind)
        # The program may read the logits after the update, as for an accuracy.
        self._old = [one.detach().clone() if one.requires_grad else one for one in self.weights]
        self._updates, self._trained = _Head.updates, writes.Watch(self.weights)
        self._fixed = writes.Watch([features, *self._old])
        self.pending: list[weakref.ref[Deferred]] = []

    def logits(self, features: Tensor) -> Tensor:
        if self._fixed.have_changed():
            raise notes.Unsupported("`--with chunked-loss`: the last layer's input has changed")
        is_updated = self._updates != _Head.updates or self._trained.have_changed()
        with torch.autocast(self._kind, *self._autocast):
            return functional.linear(features, *(self._old if is_updated else self.weights))

    def compute_all(self) -> None:
        """In the program's order, since it may now change one of them in place."""
        pending, self.pending = self.pending, []
        with torch.enable_grad():
            for deferred in (reference() for reference in pending):
                if deferred is not None:
                    deferred.computed = deferred.replay()


class _Placeholder(torch.autograd.Function):
    """Has the logits' shape and no memory. Only code that bypasses `Deferred` can reach it."""

    @staticmethod
    def forward(_: Any, like: Tensor, features: Tensor, *weights: Tensor) -> Tensor:
        return features.new_full((), torch.nan, dtype=like.dtype).expand(like.shape).detach()

    @staticmethod
    def backward(*_: Any) -> Any:
        raise notes.Unsupported("`--with chunked-loss` cannot serve a loss with its own kernel")


class Deferred(Tensor):
    head: _Head
    features: Tensor
    """The layer's input, reshaped as these logits have been."""
    replay: Callable[[], Tensor]
    """Computes them as the program asked."""
    computed: Any = None

    @classmethod
    def __torch_function__(
        cls, function: Any, _: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords, name = keywords or {}, getattr(function, "__name__", "")
        name = getattr(function.__self__, "__name__", "") if name == "__get__" else name
        first = arguments[0] if arguments else None
        if type(first) is Deferred and first.computed is None:
            if name in _READS_NO_VALUES:
                with _C.DisableTorchFunctionSubclass():
                    return function(*arguments, **keywords)
            if (result := _without_logits(name, function, arguments, keywords)) is not None:
                return result
        arguments, keywords = tree_map_only(Deferred, _compute, (arguments, keywords))
        return function(*arguments, **keywords)


def _compute(deferred: Deferred) -> Tensor:
    deferred.head.compute_all()
    return deferred.computed  # type: ignore[no-any-return]


def _defer(head: _Head, like: Tensor, features: Tensor, replay: Callable[[], Tensor]) -> Tensor:
    deferred: Any = _Placeholder.apply(like, features, *head.weights)
    deferred.__class__ = Deferred
    deferred.head, deferred.features, deferred.replay = head, features, replay
    head.pending.append(weakref.ref(deferred))
    return deferred  # type: ignore[no-any-return]


def _without_logits(name: str, function: Any, arguments: Any, keywords: Any) -> Tensor | None:
    """The function's result, if it can do without the whole logits."""
    logits, *rest = arguments
    if not torch.is_grad_enabled():
        return None
    if name == "cross_entropy":
        return _loss_in_chunks(*arguments, **keywords)
    if name == "to" and rest == [logits.device] and not keywords:
        return logits  # type: ignore[no-any-return]
    is_cast = name == "to" and [type(one) for one in rest] == [torch.dtype] and not keywords
    index = rest[0] if name == "__getitem__" else None
    is_slicing = isinstance(index, tuple) and all(type(it) in (slice, type(...)) for it in index)
    if not (name in _RESHAPES or is_cast or is_slicing):
        return None
    like = function(torch.empty(logits.shape, dtype=logits.dtype, device="meta"), *rest, **keywords)
    if like.shape[-1:] != logits.shape[-1:] or like.dtype not in (logits.dtype, torch.float32):
        return None
    features = logits.features[index] if is_slicing else logits.features
    features = features.reshape(*like.shape[:-1], features.shape[-1])
    return _defer(logits.head, like, features, lambda: function(logits.computed, *rest, **keywords))


def _loss_in_chunks(
    logits: Deferred,
    target: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **others: Any,
) -> Tensor | None:
    is_plain = logits.dim() == 2 and target.shape == logits.shape[:1]
    if not is_plain or any(value is not None for value in others.values()):
        return None
    head, dtype = logits.head, logits.dtype
    options: dict[str, Any] = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}

    def losses(features: Tensor, labels: Tensor) -> Tensor:
        scores = head.logits(features).to(dtype)
        return functional.cross_entropy(scores, labels, reduction="none", **options)

    chunks = zip(logits.features.chunk(CHUNKS), target.chunk(CHUNKS), strict=True)
    each = torch.cat([checkpoint(losses, *chunk, use_reentrant=False) for chunk in chunks])
    notes.acted("chunked-loss")
    if reduction == "none":
        return each
    total = each.sum(dtype=torch.promote_types(each.dtype, torch.float32))
    return (total if reduction == "sum" else total / (target != ignore_index).sum()).to(each.dtype)


def _is_head(layer: nn.Module, arguments: Any) -> bool:
    if type(layer) is not nn.Linear or layer.out_features < LEAST_WIDENING * layer.in_features:
        return False
    has_hooks = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks
    is_managed = "forward" in vars(layer) or calls.is_sharded(layer)
    if has_hooks or is_managed or len(arguments) != 1 or not calls.is_plain(arguments[0]):
        return False
    return bool(arguments[0].requires_grad or layer.weight.requires_grad) and arguments[0].dim() > 1


def _call(original: Any, layer: Any, /, *arguments: Any, **keywords: Any) -> Any:
    if not torch.is_grad_enabled() or not _is_head(layer, arguments):
        return original(layer, *arguments, **keywords)
    features = arguments[0]
    head, dtype = _Head(layer, features), calls.product_dtype(features)
    like = torch.empty(*features.shape[:-1], layer.out_features, dtype=dtype, device="meta")
    return _defer(head, like, features, lambda: head.logits(features))


def _compute_arguments(cls: type, /, *arguments: Any, **keywords: Any) -> Any:
    """A custom function's arguments pass no `__torch_function__`."""
    computed = [_compute(one) if type(one) is Deferred else one for one in arguments]
    return _APPLY.__get__(None, cls)(*computed, **keywords)


def _count_update(*_: Any) -> None:
    _Head.updates += 1


def install() -> None:
    register_optimizer_step_post_hook(_count_update)
    torch.autograd.Function.apply = classmethod(_compute_arguments)
    calls.wrap(_call)
