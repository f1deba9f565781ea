"""Changes the settings of Hugging Face's Trainer, and so TRL's, and of Lightning's."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from whyoom._import_hook import when_imported
from whyoom._patching import replace
from whyoom._remedies import notes

_LIGHTNINGS = ("lightning.pytorch", "pytorch_lightning")


def before_trainer(callback: Callable[[dict[str, Any]], None]) -> None:
    """The callback gets the arguments of each new Trainer by name, and may change them."""

    def construct(original: Callable[..., None], /, *arguments: Any, **keywords: Any) -> None:
        bound = inspect.signature(original).bind(*arguments, **keywords)
        if bound.arguments.get("args") is not None:
            callback(bound.arguments)
        original(*bound.args, **bound.kwargs)

    when_imported("transformers.trainer")(lambda it: replace(it.Trainer, "__init__", construct))


def change_trainer(remedy: str, change: Callable[[dict[str, Any]], None]) -> None:
    before_trainer(lambda given: notes.attempt(remedy, change, given))


def after_lightning_loader(callback: Callable[[Any, Any], None]) -> None:
    """The callback gets Lightning's trainer and each DataLoader that it is about to train on."""

    def process(original: Callable[..., Any], trainer: Any, *rest: Any, **more: Any) -> Any:
        callback(trainer, loader := original(trainer, *rest, **more))
        return loader

    for package in _LIGHTNINGS:
        when_imported(f"{package}.loops.fit_loop")(
            lambda module: replace(module, "_process_dataloader", process)
        )


def install_evaluation_batch(size: int) -> None:
    def change(given: dict[str, Any]) -> None:
        settings = given["args"]
        settings.per_device_eval_batch_size = min(settings.per_device_eval_batch_size, size)

    change_trainer("evaluation-batch", change)


def install_checkpoint() -> None:
    """The library's own checkpointing knows to leave the key-value cache out. It would update batch
    norm's statistics twice, so such a model is left to `checkpoint.py`."""

    def change(given: dict[str, Any]) -> None:
        model, settings = given.get("model"), given["args"]
        if model is None or not getattr(model, "supports_gradient_checkpointing", False):
            return
        if any(isinstance(one, nn.modules.batchnorm._NormBase) for one in model.modules()):
            return
        is_renamed = hasattr(settings, "activation_checkpointing")
        name = "activation_checkpointing" if is_renamed else "gradient_checkpointing"
        if not getattr(settings, name) and not getattr(settings, "fsdp", None):
            setattr(settings, name, True)
            setattr(settings, f"{name}_kwargs", {"use_reentrant": False})
            notes.acted("checkpoint")

    before_trainer(change)
