"""Keeps a rehearsal's losses out of experiment trackers."""

import os
import tempfile
from functools import partial
from typing import Any

from whyoom._virtual import remarks
from whyoom._virtual.imports import changing, replace, when_imported

_SWITCHES = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "COMET_MODE": "DISABLED",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
}
_WRITERS = {
    "tensorboard.summary.writer.event_file_writer": "TensorBoard",
    "tensorboardX.event_file_writer": "tensorboardX",
}


def _instead(tracker: str, value: str, _: object) -> str:
    remarks.tell("Silenced", tracker)
    return value


def _scratch(tracker: str, _: object) -> str:
    """`TMPDIR` is the rehearsal's own."""
    return _instead(tracker, tempfile.mkdtemp(), None)


def _silence_writer(tracker: str, module: Any) -> None:
    replace(module.EventFileWriter, "__init__", changing("logdir", partial(_scratch, tracker)))


def install() -> None:
    """A program's own arguments win over the variables, so the common ones are changed too."""
    os.environ.update(_SWITCHES)
    for name, tracker in _WRITERS.items():
        when_imported(name)(partial(_silence_writer, tracker))

    @when_imported("wandb")
    def _(module: Any) -> None:
        replace(module, "init", changing("mode", partial(_instead, "wandb", "disabled")))

    @when_imported("mlflow.tracking._tracking_service.utils")
    def _(module: Any) -> None:
        os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
        store = f"file://{tempfile.gettempdir()}/mlruns"
        replace(module, "_get_store", changing("store_uri", partial(_instead, "MLflow", store)))
