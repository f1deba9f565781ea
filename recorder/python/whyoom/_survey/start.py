"""Sets the survey up, and writes it as the recording stops."""

import contextlib
import dataclasses
import json
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from whyoom._import_hook import when_imported
from whyoom._patching import replace
from whyoom._record.session import Session
from whyoom._remedies import accumulate, autoencoders, notes, trainers
from whyoom._survey import options
from whyoom._survey.work import Meter
from whyoom._virtual import operators


def _watch_libraries(found: dict[str, Any]) -> None:
    """Notes the settings that remedies could change, as the remedies in use have left them."""

    def most(name: str, number: int) -> None:
        found[name] = max(found.get(name, 0), number)

    def in_trainer(given: dict[str, Any]) -> None:
        found["trainer_batch"] = given["args"].per_device_train_batch_size
        found["evaluation_batch"] = given["args"].per_device_eval_batch_size

    def in_lightning(trainer: Any, loader: Any) -> None:
        with contextlib.suppress(notes.Declined, TypeError):
            found["trainer_batch"] = accumulate.lightning_batch(trainer, loader)

    def in_autoencoder(_: Any, *given: Any) -> None:
        most("autoencoder_rows", next((len(one) for one in given if torch.is_tensor(one)), 0))

    def in_generate(original: Callable[..., Any], *given: Any, **more: Any) -> Any:
        result = original(*given, **more)
        most("prompt_tokens", result[0].shape[1] if result[0].dim() == 2 else 0)
        found["prompts"] = found.get("prompts", 0) + len(result[0])
        return result

    def after_pipeline(original: Callable[..., Any], *given: Any) -> Any:
        found["pipeline_calls"] = found.get("pipeline_calls", 0) + 1
        return original(*given)

    trainers.before_trainer(in_trainer)
    trainers.after_lightning_loader(in_lightning)
    autoencoders.before_coding(in_autoencoder)
    when_imported("transformers.generation.utils")(
        lambda module: replace(module.GenerationMixin, "_prepare_model_inputs", in_generate)
    )
    when_imported("diffusers.pipelines.pipeline_utils")(
        lambda module: replace(module.DiffusionPipeline, "maybe_free_model_hooks", after_pipeline)
    )


def _describe(error: BaseException | None) -> str:
    """Its type, and where it was raised."""
    if error is None:
        return ""
    places = [f"{one.filename}:{one.lineno}" for one in traceback.extract_tb(error.__traceback__)]
    return " at ".join([type(error).__name__, *places[-1:]])


def install(folder: Path) -> None:
    if (session := Session.current) is None:
        return
    meter, libraries, arguments = Meter(), dict[str, Any](), sys.argv[1:]
    operators.watchers.append(meter.operator)
    replace(torch.autograd, "backward", meter.backward)
    register_optimizer_step_post_hook(meter.after_update)
    replace(torch.optim.lr_scheduler.LRScheduler, "__init__", meter.new_schedule)
    _watch_libraries(libraries)

    def write(_is_early: bool) -> None:
        survey = dataclasses.asdict(meter.found) | libraries | {"options": options.found(arguments)}
        survey["error"] = _describe(session.fatal_error())
        with (folder / "observations").open("a") as file:
            file.write(json.dumps(survey) + "\n")

    session.before_stopping.append(write)
