"""`slicing` and `tiling`: the switches of diffusers' autoencoders."""

import functools
from collections.abc import Callable
from typing import Any

from whyoom._import_hook import when_imported
from whyoom._patching import replace
from whyoom._remedies import notes


def before_coding(callback: Callable[..., None]) -> None:
    """Calls `callback(autoencoder, *arguments)` before each `encode` and `decode`, which all of
    diffusers' autoencoders mark with one decorator."""

    def decorate(original: Callable[[Any], Any], method: Callable[..., Any]) -> Any:
        @functools.wraps(method)
        def code(autoencoder: Any, *arguments: Any, **keywords: Any) -> Any:
            callback(autoencoder, *arguments, *keywords.values())
            return method(autoencoder, *arguments, **keywords)

        return original(code)

    when_imported("diffusers.utils.accelerate_utils")(
        lambda module: replace(module, "apply_forward_hook", decorate)
    )


def install(remedy: str) -> None:
    def switch_on(autoencoder: Any, *_: Any) -> None:
        if not hasattr(autoencoder, f"use_{remedy}"):
            return notes.declined(remedy, "this autoencoder has no such switch")
        if not getattr(autoencoder, f"use_{remedy}"):
            getattr(autoencoder, f"enable_{remedy}")()
        notes.acted(remedy)

    before_coding(switch_on)
