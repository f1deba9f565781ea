"""Changes the settings of Hugging Face's Trainer, and so TRL's, and of Lightning's."""

import inspect
from collections.abc import Callable, Sized
from typing import Any

from torch import nn
from torch.utils.data import BatchSampler, DataLoader

from whyoom._import_hook import when_imported
from whyoom._patching import replace
from whyoom._remedies import notes
from whyoom._remedies.notes import Declined

_KEEPS_MORE_ROWS = "smaller batches would leave fewer of the last rows out"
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
    before_trainer(lambda given: _attempt(remedy, change, given))


def _attempt(remedy: str, change: Callable[..., None], *given: Any) -> None:
    try:
        change(*given)
        notes.acted(remedy)
    except Declined as reason:
        notes.declined(remedy, reason)


def after_lightning_loader(callback: Callable[[Any, Any], None]) -> None:
    """The callback gets Lightning's trainer and each DataLoader that it is about to train on."""

    def process(original: Callable[..., Any], trainer: Any, *rest: Any, **more: Any) -> Any:
        callback(trainer, loader := original(trainer, *rest, **more))
        return loader

    for package in _LIGHTNINGS:
        when_imported(f"{package}.loops.fit_loop")(
            lambda module: replace(module, "_process_dataloader", process)
        )


def _is_first_time(owner: Any, remedy: str) -> bool:
    """One object of settings may be given to several trainers."""
    done = vars(owner).setdefault("_whyoom_remedies", [])
    done.append(remedy)
    return bool(done.count(remedy) == 1)


def _accumulate_in_trainer(given: dict[str, Any], times: int) -> None:
    settings = given["args"]
    if not _is_first_time(settings, "accumulate"):
        return
    if settings.per_device_train_batch_size % times:
        raise Declined("the batch size is no multiple of that number")
    rows, batch = given.get("train_dataset"), settings.per_device_train_batch_size
    if settings.dataloader_drop_last and (not isinstance(rows, Sized) or len(rows) % batch):
        raise Declined(_KEEPS_MORE_ROWS)
    settings.per_device_train_batch_size //= times
    settings.gradient_accumulation_steps *= times
    if getattr(settings, "steps_per_generation", None):  # TRL's GRPO counts this in batches.
        settings.steps_per_generation *= times


def lightning_batch(trainer: Any, loader: Any) -> int:
    """The batch size, if Lightning can accumulate smaller batches of this loader."""
    if not trainer.lightning_module.automatic_optimization:
        raise Declined("the module steps its optimizers itself")
    if not isinstance(loader, DataLoader) or type(loader.batch_sampler) is not BatchSampler:
        raise Declined("the program makes its batches itself")
    if any(type(one).__name__ == "GradientAccumulationScheduler" for one in trainer.callbacks):
        raise Declined("a callback sets the accumulation")
    if loader.drop_last and len(loader.sampler) % loader.batch_sampler.batch_size:  # type: ignore[arg-type]
        raise Declined(_KEEPS_MORE_ROWS)
    return loader.batch_sampler.batch_size


def _accumulate_in_lightning(trainer: Any, loader: Any, times: int) -> None:
    batch = lightning_batch(trainer, loader)
    if _is_first_time(loader.batch_sampler, "accumulate"):
        if batch % times:
            raise notes.Unsupported(f"a batch of {batch} cannot be cut into {times} equal parts")
        loader.batch_sampler.batch_size = vars(loader)["batch_size"] = batch // times
    if _is_first_time(trainer, "accumulate"):
        trainer.accumulate_grad_batches *= times
        for name in ("limit_train_batches", "val_check_interval"):
            if type(count := getattr(trainer, name)) is int:
                setattr(trainer, name, count * times)


def install_accumulate(times: int) -> None:
    change_trainer("accumulate", lambda given: _accumulate_in_trainer(given, times))
    after_lightning_loader(
        lambda trainer, loader: _attempt(
            "accumulate", _accumulate_in_lightning, trainer, loader, times
        )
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
