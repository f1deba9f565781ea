"""Has trainers validate and save after a short epoch. They count steps to know when, and a
rehearsal never gets that far."""

from collections.abc import Callable
from typing import Any

from whyoom._import_hook import when_imported
from whyoom._patching import replace
from whyoom._virtual import remarks


def install(take_epoch_is_ending: Callable[[], bool]) -> None:
    def on_epoch_end(
        original: Callable[..., Any],
        callback: Any,
        args: Any,
        state: Any,
        control: Any,
        **more: Any,
    ) -> Any:
        if take_epoch_is_ending():
            # A second epoch shows what validation has left behind. Any later one shows nothing new.
            is_first = not getattr(callback, "_whyoom_has_had_an_epoch", False)
            callback._whyoom_has_had_an_epoch = True
            control.should_evaluate |= is_first and args.eval_strategy == "steps"
            control.should_save |= is_first and args.save_strategy == "steps"
            if not is_first or args.eval_strategy == "no":
                remarks.tell("Settled")
                control.should_training_stop = True
        return original(callback, args, state, control, **more)

    def should_validate(original: Callable[..., bool], loop: Any, *arguments: Any) -> bool:
        is_ending = take_epoch_is_ending() and loop.trainer.enable_validation
        return is_ending or original(loop, *arguments)

    @when_imported("transformers.trainer_callback")
    def _(module: Any) -> None:
        replace(module.DefaultFlowCallback, "on_epoch_end", on_epoch_end)

    for package in ("lightning.pytorch", "pytorch_lightning"):

        @when_imported(f"{package}.loops.training_epoch_loop")
        def _(module: Any) -> None:
            replace(module._TrainingEpochLoop, "_should_check_val_fx", should_validate)
