"""Diverts the savers that write from C++ or Rust, where the overlay does not see them."""

from collections.abc import Callable
from typing import Any

from whyoom._virtual import overlay
from whyoom._virtual.imports import changing, replace, when_imported


def _serialize(
    original: Callable[..., Any], data: Any, filename: Any, *rest: Any, **more: Any
) -> Any:
    return original(data, overlay.for_saving(filename), *rest, **more)


def _open(original: Callable[..., Any], filename: Any, *rest: Any, **more: Any) -> Any:
    return original(overlay.for_reading(filename), *rest, **more)


def _save_script(original: Callable[..., Any], module: Any, f: Any, **more: Any) -> Any:
    return original(module, overlay.for_saving(f), **more)


def _refuse_upload(*_: Any, **__: Any) -> None:
    raise RuntimeError("whyoom: a rehearsal uploads nothing to the Hub; switch `push_to_hub` off")


def install() -> None:
    for name in ("torch.serialization", "torch.export"):

        @when_imported(name)
        def _(module: Any) -> None:
            replace(module, "save", changing("f", overlay.for_saving))

    @when_imported("torch.jit._script")
    def _(module: Any) -> None:
        replace(module.RecursiveScriptModule, "save", _save_script)
        replace(module.ScriptModule, "save", _save_script)

    @when_imported("safetensors")
    def _(module: Any) -> None:
        replace(module, "serialize_file", _serialize)
        replace(module, "safe_open", _open)

    @when_imported("huggingface_hub.hf_api")
    def _(module: Any) -> None:
        # Every change to a repository goes through one of these.
        for name in ("create_repo", "create_commit", "preupload_lfs_files", "upload_large_folder"):
            for owner in (module.HfApi, module):
                replace(owner, name, _refuse_upload)
