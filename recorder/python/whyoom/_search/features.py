"""What a model's class and settings declare, which decides the advice that it would accept."""

import types
from collections.abc import Iterator
from typing import Any

from whyoom._search.tensor_info import class_attribute

_SWITCHES = {
    "supports_gradient_checkpointing": ("CanCheckpoint", "CannotCheckpoint"),
    "_supports_sdpa": ("CanFuseAttention", "CannotFuseAttention"),
}
"""The class attributes of transformers' models, with the feature for true and for false."""
_ARGUMENTS = {"logits_to_keep": "TakesLogitsToKeep", "use_cache": "TakesUseCache"}
_MOST_DECORATORS = 8


def of_module(kind: type, attributes: dict[str, Any]) -> Iterator[str]:
    """The names of `whyoom_trace::Feature`s."""
    for name, (if_true, if_false) in _SWITCHES.items():
        if (value := class_attribute(kind, name)) is not None:
            yield if_true if value is True else if_false
    if (automatic := attributes.get("_automatic_optimization")) is not None:
        yield "AutomaticOptimization" if automatic is True else "ManualOptimization"
    if type(attributes.get("use_slicing")) is bool:
        yield "CanSlice"
    forward = class_attribute(kind, "forward")
    for _ in range(_MOST_DECORATORS):
        if type(forward) is not types.FunctionType:
            break
        code = forward.__code__
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        yield from (feature for name, feature in _ARGUMENTS.items() if name in names)
        forward = forward.__dict__.get("__wrapped__")
