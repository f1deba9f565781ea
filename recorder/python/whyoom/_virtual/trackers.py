"""Switches experiment trackers off, so that they do not wait for a server that the sandbox hides."""

import os
import tempfile
from functools import partial
from typing import Any

from whyoom._virtual import remarks
from whyoom._virtual.imports import changing, replace, when_imported

_SWITCHES = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "offline",
    "COMET_AUTO_LOG_DISABLE": "1",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
}


def _instead(tracker: str, value: str | None, _: object) -> str | None:
    remarks.tell("Silenced", tracker)
    return value


def _use_local_store(module: Any) -> None:
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    store = f"file://{tempfile.gettempdir()}/mlruns"
    replace(module, "_get_store", changing("store_uri", partial(_instead, "MLflow", store)))


def install() -> None:
    """A program's own arguments win over the variables, so the common ones are changed too."""
    os.environ.update(_SWITCHES)
    when_imported("mlflow.tracking._tracking_service.utils")(_use_local_store)
    when_imported("mlflow.tracking._model_registry.utils")(_use_local_store)

    @when_imported("wandb")
    def _(module: Any) -> None:
        replace(module, "init", changing("mode", partial(_instead, "wandb", "disabled")))

    @when_imported("trackio")
    def _(module: Any) -> None:
        replace(module, "init", changing("space_id", partial(_instead, "trackio", None)))
