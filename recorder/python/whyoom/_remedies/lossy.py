"""The remedies that change a program's results: lower precision, and LoRA."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from whyoom._import_hook import when_imported
from whyoom._patching import replace
from whyoom._remedies import calls, notes, trainers
from whyoom._remedies.notes import Declined


def _half() -> torch.dtype:
    """The 16-bit type that suits the card."""
    return torch.float16 if calls.lacks_bfloat16() else torch.bfloat16


def _autocast(original: Any, module: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
    kind = "cuda" if torch.cuda.is_available() else "cpu"
    if not calls.is_outermost() or torch.is_autocast_enabled(kind):
        return original(module, *arguments, **keywords)
    if _half() == torch.float16 and torch.is_grad_enabled():
        notes.declined("mixed-precision", "training in float16 needs its loss to be scaled")
        return original(module, *arguments, **keywords)
    notes.acted("mixed-precision")
    with torch.autocast(kind, _half()):
        result = original(module, *arguments, **keywords)
    return tree_map_only(Tensor, lambda one: one.float() if one.dtype == _half() else one, result)


def install_mixed_precision() -> None:
    def in_trainer(original: Callable[..., None], settings: Any) -> None:
        if not (settings.fp16 or settings.bf16) and torch.cuda.is_available():
            setattr(settings, "fp16" if _half() == torch.float16 else "bf16", True)
            notes.acted("mixed-precision")
        original(settings)

    when_imported("transformers.training_args")(
        lambda module: replace(module.TrainingArguments, "__post_init__", in_trainer)
    )
    calls.wrap(_autocast)


def _replace_loader(owner: type, change: Callable[[dict[str, Any]], None]) -> None:
    original = vars(owner)["from_pretrained"].__func__

    def load(cls: type, /, *arguments: Any, **keywords: Any) -> Any:
        change(keywords)
        notes.acted("weights")
        return original(cls, *arguments, **keywords)

    owner.from_pretrained = classmethod(load)  # type: ignore[attr-defined]


def install_weights(kind: str) -> None:
    def in_transformers(keywords: dict[str, Any]) -> None:
        import transformers

        keywords.pop("torch_dtype", None)
        keywords["dtype"] = _half()
        if kind != "bf16" and not keywords.get("quantization_config"):
            keywords["quantization_config"] = transformers.BitsAndBytesConfig(  # type: ignore[no-untyped-call]
                load_in_8bit=kind == "int8",
                load_in_4bit=kind == "nf4",
                bnb_4bit_quant_type="nf4",
                bnb_4bit_compute_dtype=_half(),
            )

    def in_pipeline(keywords: dict[str, Any]) -> None:
        keywords["dtype" if "dtype" in keywords else "torch_dtype"] = _half()

    when_imported("transformers.modeling_utils")(
        lambda module: _replace_loader(module.PreTrainedModel, in_transformers)
    )
    when_imported("diffusers.pipelines.pipeline_utils")(
        lambda module: _replace_loader(module.DiffusionPipeline, in_pipeline)
    )


def install_lora(rank: int) -> None:
    def change(given: dict[str, Any]) -> None:
        with contextlib.suppress(ImportError):
            import peft

            if given.get("model") is None or isinstance(given["model"], peft.PeftModel):
                raise Declined("the model has adapters already, or is built later")
            task = _task_of(type(given["model"]).__name__)
            config = peft.LoraConfig(r=rank, target_modules="all-linear", task_type=task)
            given["model"] = peft.get_peft_model(given["model"], config)
            return
        raise Declined("peft is not installed")

    trainers.change_trainer("lora", change)


def _task_of(model_class: str) -> str | None:
    """With its task, peft also trains a classifier's new head."""
    tasks = {
        "ForCausalLM": "CAUSAL_LM",
        "LMHeadModel": "CAUSAL_LM",
        "ForSequenceClassification": "SEQ_CLS",
        "ForTokenClassification": "TOKEN_CLS",
        "ForQuestionAnswering": "QUESTION_ANS",
    }
    task = next((task for end, task in tasks.items() if model_class.endswith(end)), None)
    if task is None:
        raise Declined("it is not known which layers of this model are new")
    return task


def install_optimizer() -> None:
    def change(given: dict[str, Any]) -> None:
        from transformers.training_args import OptimizerNames

        if "adamw_torch" not in OptimizerNames(given["args"].optim).value:
            raise Declined("the optimizer is not AdamW")
        given["args"].optim = OptimizerNames("adamw_bnb_8bit")

    trainers.change_trainer("optimizer", change)
