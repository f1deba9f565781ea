"""Switches experiment trackers off, so that they do not wait for a server that the sandbox hides."""

import os
import tempfile
from functools import partial
from typing import Any
from urllib.parse import urlparse

from whyoom._import_hook import when_imported
from whyoom._patching import changing, replace
from whyoom._virtual import remarks

_SWITCHES = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "offline",
    "COMET_AUTO_LOG_DISABLE": "1",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
}


def _instead(tracker: str, value: str | None, _: object) -> str | None:
    """Notes that a tracker was switched off, and returns the value to use in place of the
    program's."""
    remarks.tell("Silenced", tracker)
    return value


def _use_local_store(resolver: str, module: Any) -> None:
    """Replaces MLflow's server with a temporary folder. A store that is a file already is left to
    the sandbox, so that the program can read its earlier models."""

    def choose(given: str | None) -> str | None:
        if urlparse(str(getattr(module, resolver)(given))).scheme in ("", "file", "sqlite"):
            return given
        os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
        return _instead("MLflow", f"file://{tempfile.gettempdir()}/mlruns", given)

    replace(module, "_get_store", changing("store_uri", choose))


def install() -> None:
    """Sets each tracker's variable. An argument would win over it, so common ones are replaced
    too."""
    os.environ.update(_SWITCHES)
    when_imported("mlflow.tracking._tracking_service.utils")(
        partial(_use_local_store, "_resolve_tracking_uri")
    )
    when_imported("mlflow.tracking._model_registry.utils")(
        partial(_use_local_store, "_resolve_registry_uri")
    )

    @when_imported("wandb")
    def _(module: Any) -> None:
        replace(module, "init", changing("mode", partial(_instead, "wandb", "disabled")))

    @when_imported("trackio")
    def _(module: Any) -> None:
        replace(module, "init", changing("space_id", partial(_instead, "trackio", None)))
