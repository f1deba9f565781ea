"""`accumulate`: the Trainer and Lightning take smaller batches, and add more of them up."""

from collections.abc import Sized
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader

from whyoom._patching import replace
from whyoom._remedies import notes
from whyoom._remedies.notes import Declined
from whyoom._remedies.trainers import after_lightning_loader, change_trainer

_KEEPS_MORE_ROWS = "smaller batches would leave fewer of the last rows out"
_MARK = "_whyoom_accumulates"
"""One object of settings, or one loader, may be given to several trainers."""


class _Count(Tensor):
    """The number of labels in a step of the optimizer. It notes whether the loss computes with it."""

    was_used = False

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, given: Any = (), named: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        cls.was_used |= name not in ("to", "__get__")
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*given, **named or {})
            return result.as_subclass(cls) if name == "to" else result


def _keep_scale(trainer: Any, times: int, original: Any, *given: Any, **named: Any) -> Any:
    """Wraps `compute_loss`. The Trainer does not divide a loss that was given the count, although
    some models ignore that and take their batch's mean."""
    count, declared = (
        named.get("num_items_in_batch"),
        getattr(trainer, "loss_is_scaled_for_ga", None),
    )
    is_undivided = getattr(trainer, "model_accepts_loss_kwargs", False) or getattr(
        trainer, "compute_loss_func", None
    )
    if (
        type(count) is not Tensor
        or not is_undivided
        or declared is not None
        or "return_outputs" in named
    ):
        return original(*given, **named)
    _Count.was_used = False
    loss = original(*given, **named | {"num_items_in_batch": count.as_subclass(_Count)})
    batches = getattr(trainer, "current_gradient_accumulation_steps", times)
    return loss if _Count.was_used else loss * (-(-batches // times) / batches)


def _is_first_time(owner: Any) -> bool:
    was_marked, vars(owner)[_MARK] = _MARK in vars(owner), True
    return not was_marked


def _accumulate_in_trainer(given: dict[str, Any], times: int) -> None:
    settings = given["args"]
    if not vars(settings).get(_MARK):
        _divide_batch(given, times)
        vars(settings)[_MARK] = True
    replace(given["self"], "compute_loss", partial(_keep_scale, given["self"], times))


def _divide_batch(given: dict[str, Any], times: int) -> None:
    settings = given["args"]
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
    if _is_first_time(loader.batch_sampler):
        if batch % times:
            raise notes.Unsupported(f"a batch of {batch} cannot be cut into {times} equal parts")
        loader.batch_sampler.batch_size = vars(loader)["batch_size"] = batch // times
    if _is_first_time(trainer):
        trainer.accumulate_grad_batches *= times
        for name in ("limit_train_batches", "val_check_interval"):
            if type(count := getattr(trainer, name)) is int:
                setattr(trainer, name, count * times)


def install(times: int) -> None:
    change_trainer("accumulate", lambda given: _accumulate_in_trainer(given, times))
    after_lightning_loader(
        lambda trainer, loader: notes.attempt(
            "accumulate", _accumulate_in_lightning, trainer, loader, times
        )
    )
